"""The tokens between two of the policy's turns: the end of the one, an observation, and the opening of the next.

Rendering the whole chat again would tokenise sampled text anew, and many templates rewrite earlier turns, as Qwen3's
drops old reasoning. So the observation is rendered after a stand-in for the policy's message, and only what follows the
stand-in is appended.
"""

import re
from functools import partial

from grpo_cli.errors import UsageError
from grpo_cli.model.replies import ANSWER, ASKED, QUESTION
from grpo_cli.model.tokens import ControlTokens, visible
from grpo_cli.records import Messages, Problem, TokenIds, text_of
from grpo_cli.tasks.chat import Chat

_OBSERVED = "THE OBSERVATION"
_TAG = re.compile(r"[<\[].+[>\]]")
_CUT = " [...] "
_COMPARED = 8  # characters of the opening. Before those, the end of a tool's turn may differ from a user's
_LONGEST_TOKEN = 64  # characters, at which a huge text is cut before it is tokenised


class Dialogue:
    def __init__(self, chat: Chat, observation_tokens: int | None) -> None:
        self.chat, self.observation_tokens = chat, observation_tokens
        # A prompt's data may mean tags such as <think> or </tool_response>. A tool's output never does.
        tags = {token.content for token in chat.tokenizer.added_tokens_decoder.values()}
        tags = {*chat.markers.controls, *filter(_TAG.fullmatch, tags)}
        self.controls = ControlTokens(chat.tokenizer, tuple(sorted(tags, key=lambda tag: (-len(tag), tag))))

    def fitted(
        self, problem: Problem, observation: Messages, last_id: int, room: int
    ) -> tuple[Messages, TokenIds, bool]:
        """The observation as it is shown, the tokens that then follow the policy's turn, and whether it was cut.

        Without a limit of its own it is whole if it fits the room. Otherwise it leaves half of that to later turns.
        """
        whole = [each | {"content": text_of(each).encode(errors="replace").decode()} for each in observation]
        limits = [self.observation_tokens] if self.observation_tokens else [room * len(whole), room // 2]
        for limit in limits:
            shown = [each | {"content": self._within(text_of(each), max(limit // len(whole), 2))} for each in whole]
            if len(separator := self.separator(problem, shown, last_id)) <= room:
                break
        return shown, separator, shown != whole

    def _within(self, text: str, limit: int) -> str:
        """A long text loses its middle, and shows that it has."""
        if len(text.encode()) <= limit:  # a token is at least a byte
            return text
        reach = limit * _LONGEST_TOKEN
        near_ends = text if len(text) <= 2 * reach else text[:reach] + text[-reach:]
        if len(ids := self._encode(near_ends)) <= limit:
            return near_ends if near_ends == text else text[:reach] + _CUT + text[-reach:]
        half = max((limit - len(self._encode(_CUT))) // 2, 1)
        start, end = (self.chat.reader.decode_all(part) for part in (ids[:half], ids[-half:]))
        return start.rstrip("\ufffd") + _CUT + end.lstrip("\ufffd")  # a cut may fall inside a character

    def _encode(self, text: str) -> TokenIds:
        return self.controls.encode(self.controls.guarded(text), add_special_tokens=False)

    def separator(self, problem: Problem, observation: Messages, last_id: int) -> TokenIds:
        """The tokens that follow a turn of the policy's which ended with `last_id`."""
        text = self._after_reply(problem, observation)
        if last_id in (reader := self.chat.reader).without_text:  # the policy has ended its turn, with any stop token
            text = reader.after_own_end(text)
        return self.chat.checked(self.controls.encode(text, add_special_tokens=False), problem)

    def _after_reply(self, problem: Problem, observation: Messages) -> str:
        shown = self.chat.toolset.as_shown(self.controls.guarded(observation))
        if not self.chat.uses_template(problem):  # the model continues a text, and so does the environment
            return "".join(map(text_of, shown))
        if shown[0]["role"] == "tool":
            return self.chat.toolset.after_calls(partial(self._rendered, problem), shown)
        turns = [ASKED, {"role": "assistant", "content": ANSWER}, *shown]
        return self._rendered(problem, turns).partition(ANSWER)[2]

    def _rendered(self, problem: Problem, turns: Messages) -> str:
        return self.chat.render_turns(turns, self.chat.template_arguments(problem), "An observation")[0]

    def example(self, problem: Problem, role: str) -> str:
        """The text between two turns, around a stand-in for an observation."""
        return visible(self._after_reply(problem, [{"role": role, "name": "tool", "content": _OBSERVED}]))

    def check(self, problem: Problem, roles: list[str]) -> None:
        """Refuses a template that would lose an observation, or not open the model's next turn as it does the first."""
        if self.chat.was_templated(problem):
            raise UsageError(
                f"{problem.place} is already in the chat template, so no tool or observation can be added to it. "
                "Give the prompts as plain text or as messages."
            )
        if not self.chat.uses_template(problem):
            return
        opening = self._rendered(problem, [ASKED]).partition(QUESTION)[2]
        opening = opening.rstrip()[-_COMPARED:]
        for role in roles:
            text = self.example(problem, role)
            before, _, after = text.partition(_OBSERVED)
            # After a result, some families go on in the turn that has called.
            opens = after.rstrip().endswith(opening) or (role == "tool" and self.chat.toolset.is_native)
            if text.count(_OBSERVED) != 1 or not before or not opens:
                raise UsageError(
                    f"The chat template cannot add a {role}'s turn to a chat: after the model's it writes {text!r}.\n"
                    "Mend the model's chat_template.jinja, or set data.chat_template=false to continue plain text."
                )
