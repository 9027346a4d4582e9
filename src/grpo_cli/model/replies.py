"""How a family lays out a reply: what stands around its reasoning and its answer, and which token ends it.

The chat template is asked, by having it write a reply. gpt-oss's gives

    <|channel|>analysis<|message|> REASONING <|end|><|start|>assistant<|channel|>final<|message|> ANSWER <|return|>
    ---------- opening -----------           ----------------------- between -------------------        - ending -

of which a reward gets `<think>REASONING</think>ANSWER`.
"""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from grpo_cli.model.tokens import rendered
from grpo_cli.reasoning import CLOSING, OPENING

QUESTION, REASONING, ANSWER = "grpo-question", "grpo-reasoning", "grpo-answer"
ASKED = {"role": "user", "content": QUESTION}
REASONED = dict.fromkeys(("reasoning_content", "thinking", "reasoning"), REASONING)  # templates differ in the key
THINKS = {"enable_thinking": True, "thinking": True}
_BRACKETED = r"<[^<>\s]+>|\[[A-Z/_ ]+\]"
_OF_THOUGHT = re.compile("think|thought|reason", re.I)


def mark_pattern(tokens: Collection[str]) -> str:
    """A regular expression for one of these added tokens, or for anything else that looks like a tag."""
    own = (token for token in tokens if re.search(r"[^\w\s]", token) and not re.fullmatch(_BRACKETED, token))
    return "(?:" + "|".join([*map(re.escape, sorted(own, key=len, reverse=True)), _BRACKETED]) + ")"


def after_shared_start(text: str, other: str, mark: str) -> str:
    """The text from where it parts from the other, which is never in the middle of a mark."""
    place = len(os.path.commonprefix([text, other]))  # noqa: RUF071
    return text[next((each.start() for each in re.finditer(mark, text) if each.start() < place < each.end()), place) :]


@dataclass(frozen=True)
class ReplyForm:
    opening: str = "<think>"
    between: str = "</think>"
    ending: str = ""
    mark: str = f"(?:{_BRACKETED})"

    @classmethod
    def of(cls, tokenizer: Any) -> Self:
        """Many templates write no earlier reasoning. Then the tokenizer's added tokens tell the form."""
        added = {token.content: token.special for token in tokenizer.added_tokens_decoder.values()}
        mark, prompt = mark_pattern(added), rendered(tokenizer, [ASKED], True, **THINKS).partition(QUESTION)[2]
        reply = rendered(tokenizer, [ASKED, {"role": "assistant", "content": ANSWER, **REASONED}], False, **THINKS)
        whole, _, ending = reply.partition(QUESTION)[2].partition(ANSWER)
        before, is_shown, between = whole.partition(REASONING)
        if is_shown:
            # A prompt may open the reasoning itself, with its last mark or else its last line.
            last = re.search(rf"{mark}(?:\w+{mark}?)?\Z", before.rstrip())
            opening = after_shared_start(before, prompt, mark).strip()
            opening = opening or (last[0] if last else before.rstrip().rpartition("\n")[2])
            return cls(opening, between.strip(), ending, mark)
        known = (each for each in KNOWN_FORMS if each.marks <= added.keys())
        form = next(known, None) or _paired(added, str(tokenizer.chat_template)) or cls()
        return cls(form.opening, form.between, ending, mark)

    @cached_property
    def closing(self) -> str:
        """What ends the reasoning, whether an answer or a call follows."""
        first = re.match(rf"{self.mark}(?:\w+{self.mark})?", self.between)
        return first[0] if first else self.between

    @cached_property
    def marks(self) -> frozenset[str]:
        """Those inside a reply. None of them may stop the sampling."""
        return frozenset(re.findall(self.mark, self.opening + self.between))

    @cached_property
    def _is_tagged(self) -> bool:
        return bool(OPENING.fullmatch(self.opening) and CLOSING.fullmatch(self.closing))

    @cached_property
    def header_end(self) -> str | None:
        """Where a reply has several parts, each with a header: the mark after which a part's text begins."""
        marks = re.findall(self.mark, self.between)
        return marks[-1] if len(marks) > 1 else None

    def with_think_tags(self, text: str) -> str:
        """The text with its reasoning between tags that `reasoning` knows."""
        if self._is_tagged or not (self.opening and self.closing):
            return text
        thought = f"{re.escape(self.opening)}(.*?)({re.escape(self.closing)}|\\Z)"
        text = re.sub(thought, lambda found: f"<think>{found[1]}{found[2] and '</think>'}", text, flags=re.DOTALL)
        closes_only_thoughts = not self.header_end or _OF_THOUGHT.search(self.closing)
        return text.replace(self.closing, "</think>") if closes_only_thoughts else text

    def without_headers(self, text: str) -> str:
        """Of several parts only the last is the answer. The earlier ones count as reasoning."""
        if not self.header_end:
            return text
        starts, end = "|".join(map(re.escape, sorted(self.marks - {self.header_end}))), re.escape(self.header_end)
        parts = re.split(rf"(?:{starts})[^\n]*?(?:{end}|\Z)|\A[^\n<]*{end}|{end}", text)
        *earlier, last = [part for part in parts if part.strip()] or [""]
        return "".join(part if CLOSING.search(part) else f"<think>{part}</think>" for part in earlier) + last

    def as_opened(self, prompt: str) -> str:
        """The prompt, ending in a tag that `reasoning` knows if it opens the reasoning."""
        bare = prompt.rstrip()
        is_own = not self._is_tagged and self.opening and bare.endswith(self.opening)
        return bare.removesuffix(self.opening) + "<think>" + prompt[len(bare) :] if is_own else prompt


KNOWN_FORMS = (
    ReplyForm("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),  # gpt-oss
    ReplyForm("<|channel>thought", "<channel|>"),  # Gemma 4
    ReplyForm("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
)


def as_decoded(text: str) -> str:
    """A response that another program has sampled, as rewards would get it, where its marks show its family."""
    if not (form := next((each for each in KNOWN_FORMS if each.opening in text), None)):
        return text
    return form.without_headers(form.with_think_tags(re.sub(r"(?:<\|return\|>|<turn\|>)\s*\Z", "", text)))


def _paired(added: dict[str, bool], template: str) -> ReplyForm | None:
    """Two tokens such as <|begin_of_thought|> and <|end_of_thought|>. A tag of a user's own format stays text."""
    tags = dict.fromkeys([*(token for token in added if added[token]), *re.findall(_BRACKETED, template)])
    named = [tag for tag in tags if _OF_THOUGHT.search(tag)]
    for opening in named:
        others = (re.sub(old, new, opening, count=1) for old, new in _TO_CLOSING)
        if closing := next((other for other in others if other != opening and other in {*tags, *added}), None):
            return ReplyForm(opening, closing)
    return None


_TO_CLOSING = (r"^(\W)", r"\1/"), (r"^(\W\|)", r"\1/"), ("start|begin", "end"), ("START|BEGIN", "END")
