"""Writes the random models of commands.py into the working folder: a policy, a caller of tools, and a reward model."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from grpo_cli.doctor.random_model import TINY, write_model

TEMPLATE = (
    "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|endoftext|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}<|endoftext|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CALL = '<tool_call>\n{"name": "multiply", "arguments": {"a": 6, "b": 7}}\n</tool_call>'

write_model(Path("model"), TINY, torch.device("cpu"))
tokenizer = AutoTokenizer.from_pretrained("model", chat_template=TEMPLATE)
tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>"]})
tokenizer.save_pretrained("model")
AutoModelForSequenceClassification.from_pretrained("model", num_labels=1).save_pretrained("classifier")
tokenizer.save_pretrained("classifier")

# A whole call is one token. It and the end of a turn are far likelier than any other.
tokenizer.add_tokens([CALL])
caller = AutoModelForCausalLM.from_pretrained("model")
caller.get_input_embeddings().weight.data[:, 0] = 0.1
caller.lm_head.weight.data[[tokenizer.convert_tokens_to_ids(CALL), tokenizer.eos_token_id], 0] = 2.5
caller.save_pretrained("caller")
tokenizer.save_pretrained("caller")
