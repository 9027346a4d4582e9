# @package _global_
model: {name: HuggingFaceTB/SmolLM3-3B}
# Its thinking is longer than the default length limit.
data: {chat_template_kwargs: {enable_thinking: false}}
