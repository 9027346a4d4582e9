# @package _global_
model: {name: Qwen/Qwen3-1.7B}
# Its thinking is longer than the default length limit.
data: {chat_template_kwargs: {enable_thinking: false}}
