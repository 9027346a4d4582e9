"""Reads a model's sampled tokens as text, and proves at the start that its family's replies are read rightly."""

import itertools
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from grpo_cli.errors import UsageError
from grpo_cli.model.replies import ANSWER, ASKED, QUESTION, REASONED, REASONING, THINKS, ReplyForm, after_shared_start
from grpo_cli.model.tokens import Markers, rendered
from grpo_cli.reasoning import after_reasoning, ends_in_thought
from grpo_cli.records import TokenIds


class Reader:
    def __init__(self, tokenizer: Any, markers: Markers, stop_ids: Collection[int], uses_template: bool) -> None:
        self.tokenizer, self.stop_ids = tokenizer, {*stop_ids}
        self.form, self._ids = ReplyForm.of(tokenizer), tokenizer.get_added_vocab()
        self.uses_template = uses_template and bool(tokenizer.chat_template)
        ends = tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id
        self.without_text = {*stop_ids, *ends, *(self._ids[token] for token in markers.turns)}
        self.stops = "|".join(re.escape(token) for token in self._ids if self._ids[token] in self.stop_ids) or "(?!)"
        dropped = self.without_text - {None, *(self._ids.get(mark) for mark in self.form.marks)}
        # By id. An output layer may be wider than its tokenizer: the last entry is for such ids, which have no text.
        every = np.arange(len(tokenizer) + 1)
        self._has_text, self._is_written = every < every[-1], ~np.isin(every, [*dropped, every[-1]])

    def decode_all(self, ids: Sequence[int]) -> str:
        return self._text(ids, self._has_text)

    def written(self, ids: Sequence[int]) -> str:
        """A message without stop tokens, padding and turn markers, but with the headers that address a call."""
        return self.form.with_think_tags(self._text(ids, self._is_written))

    def _text(self, ids: Sequence[int], is_shown: np.ndarray) -> str:
        tokens = np.asarray(ids, np.int32)
        return self.tokenizer.decode(tokens[is_shown.take(tokens, mode="clip")], skip_special_tokens=False)

    def decode(self, ids: Sequence[int]) -> str:
        """A message as rewards read it. Tags such as <think> stay."""
        return self.form.without_headers(self.written(ids))

    def sampled(self, message: dict[str, Any], **keywords: Any) -> tuple[str, TokenIds]:
        """What the prompt opens, and the tokens that a model samples to write this message as its template does."""
        prompt, reply = (
            rendered(self.tokenizer, [ASKED, *own], not own, **keywords).partition(QUESTION)[2]
            for own in ([], [message])
        )
        text = after_shared_start(reply, prompt, self.form.mark)
        shared = self.form.as_opened(reply.removesuffix(text))
        ids = self.tokenizer.encode(text, add_special_tokens=False)
        opened = "<think>" if ends_in_thought(shared) and (REASONING in text or "</think>" in self.written(ids)) else ""
        return opened, tuple(itertools.takewhile(lambda token: token not in self.stop_ids, ids))

    def check(self) -> None:
        """Refuses a family whose answer we would not tell from its reasoning."""
        message = {"role": "assistant", "content": ANSWER, **REASONED}
        reply = rendered(self.tokenizer, [ASKED, message], False, **THINKS).partition(QUESTION)[2]
        if not self.uses_template or REASONING not in reply or ANSWER not in reply:
            return
        opened, ids = self.sampled(message, **THINKS)
        text = opened + self.decode(ids)
        if REASONING not in text or after_reasoning(text).strip() != ANSWER:
            stops = [mark for mark in sorted(self.form.marks) if self._ids.get(mark) in self.stop_ids]
            way_out = "Mend its chat_template.jinja, so that tags such as <think> enclose the reasoning"
            if stops:
                way_out = f"Replace {stops[0]} among its stop tokens by one that only ends an answer"
            raise UsageError(
                f"The model's answer cannot be told from its reasoning. Its chat template writes {reply!r}, which "
                f"would be read as {text!r}.\n{way_out}, or set data.chat_template=false."
            )

    def after_own_end(self, text: str) -> str:
        """The template's text after a message, without its end of the turn. The policy has written one of its own."""
        wrapping = re.split(self.stops, self.form.ending)[0].strip()  # as Cohere's <|END_TEXT|>
        ends = f"{self.stops}|{re.escape(self.form.closing)}" if self.form.header_end else self.stops
        return re.sub(rf"\A\s*(?:{re.escape(wrapping)})?\s*(?:{ends})", "", text)
