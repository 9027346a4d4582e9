"""A tokenizer's control tokens: which give a conversation its structure, and how data is kept from forging them.

A question that holds "<|im_end|>" would otherwise end its turn, and could open a system turn.
"""

import contextlib
import itertools
import json
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from jinja2 import TemplateError

from grpo_cli.errors import UsageError
from grpo_cli.reasoning import CLOSING, OPENING
from grpo_cli.records import Messages, TokenIds

_QUESTION, _REPLY, _SYSTEM = "grpo-question", "grpo-reply", "grpo-system"
_BRACKETED = re.compile(r"[<\[].+[>\]]")
_THINKING = re.compile(r"[<\[]/?(?:\w+:)?(?:think|thinking|thought|reasoning|answer)[>\]]", re.I)
# Random, so that no data holds them. They never reach a prompt or a token.
_BREAK, _RENAMED = secrets.token_hex(12), secrets.token_hex(12)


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
            if not _is_of_thought(token)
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
    return partner in added or _is_of_thought(token)


def _is_of_thought(token: str) -> bool:
    return any(tag.fullmatch(token) for tag in (_THINKING, OPENING, CLOSING))


def in_template(tokenizer: Any, turns: Messages, **keywords: Any) -> str:
    """The turns in the chat template, which may want a call's message in another of its usual forms."""
    first_error = None
    if any("function" not in tool for tool in keywords.get("tools") or ()):  # as ShareGPT's rows list them
        wrapped = [tool if "function" in tool else {"type": "function", "function": tool} for tool in keywords["tools"]]
        with contextlib.suppress(TemplateError, ValueError, TypeError):
            return tokenizer.apply_chat_template(turns, tokenize=False, **keywords)
        keywords["tools"] = wrapped
    for wish in (lambda turns: turns, _with_text, _with_call_ids, _with_arguments_as_text):
        try:
            return tokenizer.apply_chat_template(turns := wish(turns), tokenize=False, **keywords)
        except (TemplateError, ValueError, TypeError) as error:
            first_error = first_error or error
    raise TemplateError(str(first_error))


def call_id(number: int) -> str:
    """Mistral's templates take only nine letters and digits."""
    return f"call{number:05d}"


def _with_text(turns: Messages) -> Messages:
    return [{"reasoning_content": ""} | turn | {"content": turn.get("content") or ""} for turn in turns]


def _with_call_ids(turns: Messages) -> Messages:
    """Numbers the calls, and the results in the same order."""
    calls, results = map(call_id, itertools.count(1)), map(call_id, itertools.count(1))
    turns = [turn | {"tool_call_id": next(results)} if turn["role"] == "tool" else turn for turn in turns]
    return _with_calls(turns, lambda call: call | {"id": next(calls)})


def _with_arguments_as_text(turns: Messages) -> Messages:
    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        function = call.get("function", call)
        return call | {"function": function | {"arguments": json.dumps(function.get("arguments"), ensure_ascii=False)}}

    return _with_calls(turns, as_text)


def _with_calls(turns: Messages, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Messages:
    return [
        turn | {"tool_calls": [*map(change, turn["tool_calls"])]} if turn.get("tool_calls") else turn for turn in turns
    ]


def rendered(tokenizer: Any, turns: Messages, opens_reply: bool, **keywords: Any) -> str:
    """Nothing where there is no template, or where it refuses these turns, as some do a system turn."""
    try:
        return in_template(tokenizer, turns, add_generation_prompt=opens_reply, **keywords)
    except TemplateError:
        return ""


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
