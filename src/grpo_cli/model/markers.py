"""Finds out which of a tokenizer's tokens give a conversation its structure, by rendering one."""

import re
from dataclasses import dataclass
from typing import Any, Self

from jinja2 import TemplateError

_QUESTION, _REPLY, _SYSTEM = "grpo-question", "grpo-reply", "grpo-system"
_BRACKETED = re.compile(r"[<\[].+[>\]]")
_THINKING = re.compile(r"[<\[]/?(?:\w+:)?(?:think|thinking|thought|reasoning|answer)[>\]]", re.I)


@dataclass(frozen=True)
class Markers:
    turns: tuple[str, ...] = ()  # the tokens that the template puts around messages
    controls: tuple[str, ...] = ()  # those and the other special tokens, but for tags such as <think>, which are text
    openings: tuple[str, ...] = ()  # what the template writes before a first message
    end_of_turn: str | None = None  # the token after the model's message
    opens_reply: bool = True  # whether a prompt ends where the model's message starts

    @classmethod
    def of(cls, tokenizer: Any) -> Self:
        added = {token.content: token.special for token in tokenizer.added_tokens_decoder.values()}
        question, reply = {"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _REPLY}
        exchange = rendered(tokenizer, [question, reply, question], True)
        with_system = rendered(tokenizer, [{"role": "system", "content": _SYSTEM}, question], True)
        turns = [
            token
            for token, is_special in added.items()
            if token in exchange + with_system and (is_special or _BRACKETED.fullmatch(token))
            if not _THINKING.fullmatch(token)
        ]
        ends = {tokenizer.bos_token, tokenizer.eos_token}
        others = [token for token in added if added[token] and (token in ends or not _is_tag(token, added))]
        before_reply, _, after_reply = exchange.partition(_REPLY)
        prompt, bare = (rendered(tokenizer, [question], opens) for opens in (True, False))
        openings = exchange.partition(_QUESTION)[0], with_system.partition(_SYSTEM)[0]
        return cls(
            turns=tuple(turns),
            controls=tuple(sorted({*turns, *others}, key=lambda token: (-len(token), token))),
            openings=tuple(opening for opening in openings if any(token in opening for token in turns)),
            end_of_turn=max(filter(after_reply.lstrip().startswith, turns), key=len, default=None),
            opens_reply=prompt != bare or not before_reply.removeprefix(prompt).strip() or prompt not in before_reply,
        )


def _is_tag(token: str, added: dict[str, bool]) -> bool:
    """Whether the token opens or closes a part of a message, as <answer> and </answer> do."""
    partner = token[0] + token[2:] if token[1:2] == "/" else f"{token[0]}/{token[1:]}"
    return partner in added or bool(_THINKING.fullmatch(token))


def rendered(tokenizer: Any, turns: list[dict[str, Any]], opens_reply: bool, **keywords: Any) -> str:
    """Nothing where there is no template, or where it refuses these turns, as some do a system turn."""
    try:
        return tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=opens_reply, **keywords)
    except (TemplateError, ValueError, TypeError):
        return ""
