"""A reward model, as a reward function in TRL's convention. One worker process on each rank loads it."""

import os

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from grpo_cli.config.schema import Data
from grpo_cli.errors import UsageError
from grpo_cli.messages import first_line
from grpo_cli.records import Messages, text_of
from grpo_cli.tasks.chat import Chat


class Classifier:
    def __init__(self, name: str, trust_remote_code: bool) -> None:
        on_gpu, trust = torch.cuda.is_available(), {"trust_remote_code": trust_remote_code}
        self.device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if on_gpu else torch.device("cpu")
        dtype = torch.bfloat16 if on_gpu and torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
        refusal = f"reward.model={name} is no reward model: a trained sequence classifier with one label."
        try:
            if AutoConfig.from_pretrained(name, **trust).num_labels != 1:
                raise UsageError(refusal)
            self.model, loading = AutoModelForSequenceClassification.from_pretrained(
                name, dtype=dtype, output_loading_info=True, **trust
            )
            self.tokenizer = AutoTokenizer.from_pretrained(name, **trust)
        except (OSError, ValueError) as error:
            raise UsageError(f"reward.model={name} could not be loaded: {first_line(error)}") from None
        if loading["missing_keys"]:  # they would be random
            raise UsageError(f"{refusal} It lacks {sorted(loading['missing_keys'])[0]}.")
        self.model.to(self.device).eval()
        self.controls = Chat(self.tokenizer, Data()).controls
        self.context = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)

    @torch.inference_mode()
    def __call__(self, prompts: list[Messages], completions: list[Messages]) -> list[float]:
        """One chat a pass, so that a score owes nothing to padding or to the other responses."""
        chats = (self._ids(prompt + completion) for prompt, completion in zip(prompts, completions, strict=True))
        return [float(self.model(input_ids=torch.tensor([ids], device=self.device)).logits[0, 0]) for ids in chats]

    def _ids(self, messages: Messages) -> tuple[int, ...]:
        messages, has_template = self.controls.guarded(messages), bool(self.tokenizer.chat_template)
        if has_template:
            text = self.tokenizer.apply_chat_template(messages, tokenize=False)
        else:
            text = "\n\n".join(map(text_of, messages))
        ids = self.controls.encode(text, add_special_tokens=not has_template)
        if self.context and len(ids) > self.context:
            raise UsageError(f"the chat has {len(ids)} tokens, and the reward model reads {self.context} at most")
        return ids
