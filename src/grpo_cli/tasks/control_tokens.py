"""Tokenises a prompt so that only the chat template's own control tokens become such tokens.

A question that holds "<|im_end|>" would otherwise end its turn, and could open a system turn.
"""

import json
import re
import secrets
from functools import cached_property
from typing import Any

from grpo_cli.errors import UsageError
from grpo_cli.records import TokenIds

# Random, so that no data holds them. They never reach a prompt or a token.
_BREAK, _RENAMED = secrets.token_hex(12), secrets.token_hex(12)


def visible(text: str) -> str:
    """A rendering of guarded values, as the model reads it."""
    return text.replace(_BREAK, "")


class ControlTokens:
    def __init__(self, tokenizer: Any, controls: tuple[str, ...]) -> None:
        self.tokenizer, self.controls = tokenizer, set(controls)
        self.pattern = re.compile("|".join(map(re.escape, controls)) or "(?!)")

    def guarded(self, value: Any) -> Any:
        """The value with a break in each control token that it spells out, at any depth."""
        if isinstance(value, dict):
            return {self.guarded(key): self.guarded(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.guarded(each) for each in value]
        if isinstance(value, str):
            return self.pattern.sub(lambda match: match[0][:1] + _BREAK + match[0][1:], value)
        return value

    def encode(self, text: str, add_special_tokens: bool) -> TokenIds:
        """The tokens of a rendering of guarded values."""
        if _BREAK not in text:
            return tuple(self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))
        renamed, own_ids = self._with_renamed_controls
        marked = visible(self.pattern.sub(lambda match: _RENAMED + match[0], text))
        ids = renamed.encode(marked, add_special_tokens=add_special_tokens).ids
        return tuple(own_ids.get(token, token) for token in ids)

    @cached_property
    def _with_renamed_controls(self) -> tuple[Any, dict[Any, int]]:
        """A copy of the tokenizer to which a control token's usual spelling is text, and its added tokens' true ids.

        Tokenising the prompt in pieces instead would change the tokens at the seams.
        """
        from tokenizers import Tokenizer

        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise UsageError(
                "The data spells out a control token, which this tokenizer cannot take as text. Remove it."
            )
        description = json.loads(self.tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        for token in description["added_tokens"]:
            if token["content"] in self.controls:
                token["content"] = _RENAMED + token["content"]
        renamed = Tokenizer.from_str(json.dumps(description))
        return renamed, {renamed.token_to_id(token["content"]): token["id"] for token in description["added_tokens"]}
