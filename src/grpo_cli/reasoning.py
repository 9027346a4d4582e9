"""Tells what a model says from what it thinks.

Reasoning stands between <think> and </think>, or a family's own spelling of these, such as [THINK] or <seed:think>.
Any other form, such as a channel, has been rewritten to these tags where the tokens were decoded.
"""

import re

OPENING = re.compile(r"<(?:\w+[:|])?think(?::\w+)?>|\[THINK\]|◁think▷")
CLOSING = re.compile(r"</(?:\w+[:|])?think(?::\w+)?>|\[/THINK\]|◁/think▷")
THOUGHT = re.compile(rf"(?:{OPENING.pattern}).*?(?:{CLOSING.pattern}|\Z)", re.DOTALL)


def after_reasoning(text: str) -> str:
    """What follows the thinking. The opening tag may have been the template's."""
    if "think" not in text and "THINK" not in text:  # which is far quicker to see
        return text
    return OPENING.split(CLOSING.split(text)[-1], maxsplit=1)[0]


def without_reasoning(text: str) -> str:
    """All that is said, before the thinking too."""
    said = CLOSING.split(THOUGHT.sub("", text))[-1]
    return said if said == text else said.lstrip()


def ends_in_thought(rendered: str, prefill: str = "") -> bool:
    """Whether what follows this prompt is reasoning, which the template or a prefilled turn has opened."""
    if not (prefill or rendered.rstrip().endswith((">", "]", "▷"))):
        return False
    after = OPENING.split(rendered[-100:].rstrip())[1:]
    return after[-1:] == [""] or bool(OPENING.search(CLOSING.split(prefill)[-1]))
