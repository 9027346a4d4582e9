# @package _global_
model: {name: Qwen/Qwen3.5-0.8B}
# Its thinking is longer than the default length limit.
data: {chat_template_kwargs: {enable_thinking: false}}
