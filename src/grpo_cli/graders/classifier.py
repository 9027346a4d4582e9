"""A reward model, as a reward function in TRL's convention. One worker process on each rank loads it."""

import itertools
import json
import logging
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from grpo_cli.errors import UsageError
from grpo_cli.memory.footprint import pass_numbers
from grpo_cli.messages import first_line
from grpo_cli.model.devices import to_device
from grpo_cli.model.facts import file_of
from grpo_cli.model.packing import by_length
from grpo_cli.model.tokens import ControlTokens, Markers
from grpo_cli.records import Messages, TokenIds, text_of

log = logging.getLogger(__name__)

_PASS_TOKENS = 8192  # with their padding
_PROBES = "Yes.", "No, that is not so.", "Two and two make four, and twice four makes eight.", "1, 2, 3, " * 9
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}  # of the spread between the probes' scores


def _base_of(name: str) -> str | None:
    """The model that a reward model is an adapter of, if it is one."""
    described = file_of(name, "adapter_config.json")
    return json.loads(described.read_bytes())["base_model_name_or_path"] if described else None


def _with_adapter(name: str, base: str, **options: Any) -> tuple[Any, list[str]]:
    """The base with a head of one label and the adapter merged in, and the tensors that neither of them has."""
    from peft import PeftModel, load_peft_weights

    model, loading = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1, **options)
    saved = {key.removeprefix("base_model.model."): each.shape for key, each in load_peft_weights(name, "cpu").items()}
    lacking = [key for key in loading["missing_keys"] if saved.get(key) != model.get_parameter(key).shape]
    return (model, lacking) if lacking else (PeftModel.from_pretrained(model, name).merge_and_unload(), [])


def footprint(name: str, trust_remote_code: bool, has_bfloat16: bool, longest_chat: int) -> tuple[int, int]:
    """The bytes of its weights on a GPU, and those of a pass."""
    config = AutoConfig.from_pretrained(_base_of(name) or name, trust_remote_code=trust_remote_code)
    with torch.device("meta"):
        model = AutoModelForSequenceClassification.from_config(config, trust_remote_code=trust_remote_code)
    linear = (max(each.weight.shape) for each in model.modules() if isinstance(each, torch.nn.Linear))
    hidden, tokens, width = config.get_text_config().hidden_size, max(_PASS_TOKENS, longest_chat), 4 - 2 * has_bfloat16
    return width * model.num_parameters(), width * tokens * pass_numbers(max(4 * hidden, *linear), hidden)


class Classifier:
    def __init__(self, name: str, trust_remote_code: bool) -> None:
        on_gpu, trust = torch.cuda.is_available(), {"trust_remote_code": trust_remote_code}
        self.device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if on_gpu else torch.device("cpu")
        dtype = torch.bfloat16 if on_gpu and torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
        refusal = f"reward.model={name} is no reward model: a trained sequence classifier with one label."
        try:
            options = {"dtype": dtype, "output_loading_info": True, **trust}
            if base := _base_of(name):
                self.model, lacking = _with_adapter(name, base, **options)
            elif AutoConfig.from_pretrained(name, **trust).num_labels == 1:
                self.model, loading = AutoModelForSequenceClassification.from_pretrained(name, **options)
                lacking = loading["missing_keys"]
            else:
                raise UsageError(refusal)
            has_tokenizer = not base or file_of(name, "tokenizer_config.json")
            self.tokenizer = AutoTokenizer.from_pretrained(name if has_tokenizer else base, **trust)
        except (OSError, ValueError) as error:
            raise UsageError(f"reward.model={name} could not be loaded: {first_line(error)}") from None
        if lacking:  # they would be random
            raise UsageError(f"{refusal} It lacks {min(lacking)}.")
        self.model.to(self.device).eval()
        self.controls = ControlTokens(self.tokenizer, Markers.of(self.tokenizer).controls)
        self.context = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        self.config = self.model.config.get_text_config()
        self.config.use_cache, self.own_pad_id = False, getattr(self.config, "pad_token_id", None)
        # On a CPU a pass costs what its tokens cost, so padding would only add to it.
        self.pass_tokens = _PASS_TOKENS if on_gpu and self._ignores_padding() else 0

    def __call__(self, prompts: list[Messages], completions: list[Messages]) -> list[float]:
        """Chats of similar length share a pass, and the scores are read from the device together."""
        chats = [self._ids(prompt + completion) for prompt, completion in zip(prompts, completions, strict=True)]
        batches = by_length(list(map(len, chats)), self.pass_tokens)
        scores = torch.cat([self._scores([chats[place] for place in batch]) for batch in batches]).tolist()
        return [score for _, score in sorted(zip(itertools.chain(*batches), scores, strict=True))]

    @torch.inference_mode()
    def _scores(self, chats: Sequence[TokenIds]) -> Tensor:
        """A decoder scores its last token that is no padding. If it names none, it gets an id that ends no chat."""
        pad, width = self.own_pad_id, max(map(len, chats))
        if pad is None or pad < 0:
            pad = self.config.pad_token_id = min(set(range(len(chats) + 1)) - {ids[-1] for ids in chats})
        inputs = {"input_ids": [[*ids, *[pad] * (width - len(ids))] for ids in chats]}
        if len(chats) > 1:
            inputs["attention_mask"] = [[1] * len(ids) + [0] * (width - len(ids)) for ids in chats]
        return self.model(**{name: to_device(rows, self.device) for name, rows in inputs.items()}).logits[:, 0].float()

    def _ignores_padding(self) -> bool:
        """Whether a score owes nothing to the other chats of its pass. A model's own code may score the padding."""
        chats = [
            self._ids([{"role": "user", "content": "Well?"}, {"role": "assistant", "content": t}]) for t in _PROBES
        ]
        alone = torch.cat([self._scores([ids]) for ids in chats])
        try:
            gap = float((self._scores(chats) - alone).abs().max())
        except Exception as error:
            fault = first_line(error)
        else:
            if gap <= _TOLERANCE[self.model.dtype] * float(alone.max() - alone.min()):
                return True
            fault = f"it moves a score by {gap:.2g}"
        log.warning("The reward model reads one chat at a time, since padding failed its check: %s", fault)
        return False

    def _ids(self, messages: Messages) -> TokenIds:
        messages, has_template = self.controls.guarded(messages), bool(self.tokenizer.chat_template)
        if has_template:
            text = self.tokenizer.apply_chat_template(messages, tokenize=False)
        else:
            text = "\n\n".join(map(text_of, messages))
        ids = self.controls.encode(text, add_special_tokens=not has_template)
        if self.context and len(ids) > self.context:
            raise UsageError(
                f"the chat has {len(ids)} tokens, and the reward model reads {self.context} at most. "
                "Lower rollout.max_new_tokens or data.max_prompt_tokens"
            )
        return ids
