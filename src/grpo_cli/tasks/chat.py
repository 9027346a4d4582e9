"""From text to tokens: renders prompts with the model's chat template.

What the model sees is what transformers' `apply_chat_template` gives for a row, with all of its fields.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from jinja2 import TemplateError

from grpo_cli.data.columns import field_names, fill
from grpo_cli.data.settings import DataSettings
from grpo_cli.errors import UsageError
from grpo_cli.model.tokens import ControlTokens, Markers, in_template, visible
from grpo_cli.records import Messages, Problem, TokenIds, text_of
from grpo_cli.tasks.reading import Reader
from grpo_cli.tasks.toolset import Toolset


class Chat:
    """One task's way of prompting, which is the same in train, rollout and eval."""

    def __init__(
        self,
        tokenizer: Any,
        settings: DataSettings,
        stop_ids: Collection[int] = (),
        tools: Sequence[dict[str, Any]] = (),
        embeddings: int | None = None,
    ) -> None:
        self.tokenizer, self.settings, self.markers = tokenizer, settings, Markers.of(tokenizer)
        self.controls = ControlTokens(tokenizer, self.markers.controls)
        self.reader = Reader(tokenizer, self.markers, stop_ids, bool(settings.chat_template))
        self.toolset = Toolset.of(self.reader, list(tools), settings.describe_tools)
        added = tokenizer.added_tokens_decoder
        self.without_embedding = {
            number: added[number].content for number in added if embeddings and number >= embeddings
        }
        self._overheads: dict[tuple[str, ...], int] = {}

    def text(self, problem: Problem) -> str:
        """The prompt as the model reads it."""
        return visible(self._render(problem)[0])

    def text_for_rewards(self, problem: Problem) -> str:
        """The prompt, from whose end a reward can tell whether the response starts with reasoning."""
        return self.reader.form.as_opened(self.text(problem))

    def ids(self, problem: Problem) -> TokenIds:
        """The prompt's tokens. The template or the tokenizer adds the BOS token, never both."""
        text, has_special_tokens = self._render(problem)
        return self.checked(self.controls.encode(text, add_special_tokens=not has_special_tokens), problem)

    def checked(self, ids: TokenIds, problem: Problem) -> TokenIds:
        """Refuses a token that was added to the tokenizer, and not to the model."""
        if self.without_embedding and (unknown := self.without_embedding.keys() & ids):
            raise UsageError(
                f"{problem.place}: the model is to read the token {self.without_embedding[min(unknown)]} (id "
                f"{min(unknown)}), for which it has no embedding.\n"
                "Save it again after resize_token_embeddings, or avoid that token."
            )
        return ids

    def was_templated(self, problem: Problem) -> bool:
        """Whether the prompt is text that starts as the template's own output does, not a question about a token."""
        if not isinstance(problem.prompt, str) or not self.controls.pattern.match(problem.prompt):
            return False
        text, bos = self._as_written(problem), self.tokenizer.bos_token or ""
        if text.startswith(self.markers.openings) or (bos and text.startswith(bos) and text[len(bos) :][:1].strip()):
            return True
        firsts = (self.controls.pattern.search(opening.removeprefix(bos)) for opening in self.markers.openings)
        starts = tuple(filter(None, [bos, *(first and first[0] for first in firsts)]))
        return text.startswith(starts) and len(self.controls.pattern.findall(text)) > 1

    def uses_template(self, problem: Problem) -> bool:
        return bool(self.settings.chat_template) and not self.was_templated(problem)

    def template_arguments(self, problem: Problem) -> dict[str, Any]:
        """The template's keywords. A row's own win over the settings'."""
        arguments = self._with_tools(problem)
        if self.describes_tools:
            del arguments["tools"]
        return arguments

    def _with_tools(self, problem: Problem) -> dict[str, Any]:
        tools = {"tools": self.toolset.schemas} if self.toolset.schemas else {}
        return tools | self.settings.chat_template_kwargs | (problem.template_arguments or {})

    @property
    def describes_tools(self) -> bool:
        """Whether the task has tools that the template would drop."""
        return bool(self.toolset.schemas) and not self.toolset.is_native

    def _render(self, problem: Problem) -> tuple[str, bool]:
        """The prompt with the data's control tokens guarded, and whether it holds the model's special tokens."""
        if self.was_templated(problem):
            return self._as_written(problem), True
        if not self.uses_template(problem):
            written = replace(problem, prompt=self._as_written(problem)) if isinstance(problem.prompt, str) else problem
            return "\n\n".join(map(text_of, self._turns(written))), False
        turns, arguments = self.controls.guarded([self._turns(problem), self.template_arguments(problem)])
        return self.render_turns(turns, arguments, problem.place)

    def _as_written(self, problem: Problem) -> str:
        """A prompt whose control tokens are meant as such, but for those in cells that data.prompt_template took."""
        template = self.settings.prompt_template
        if not template or not problem.inserted:
            return str(problem.prompt)
        cells = dict(zip(field_names(template), problem.inserted, strict=True))
        return fill(template, lambda name: self.controls.guarded(cells[name]))

    def render_turns(self, turns: Messages, arguments: dict[str, Any], place: str) -> tuple[str, bool]:
        """The messages in the template, and whether that has added the special tokens."""
        prefilled = turns[-1]["role"] == "assistant"
        if not self.tokenizer.chat_template:
            lines = [f"{turn['role'].capitalize()}: {text_of(turn)}" for turn in turns]
            return "\n\n".join(lines if prefilled else [*lines, "Assistant:"]), False
        try:
            ending = {"add_generation_prompt": not prefilled, "continue_final_message": prefilled}
            return in_template(self.tokenizer, turns, **ending, **arguments), True
        except TemplateError as error:
            raise UsageError(f"{place} does not fit the model's chat template: {error}") from None

    def _turns(self, problem: Problem) -> Messages:
        """The prompt as messages, with the task's instruction, and the row's system prompt or else the task's."""
        prompt, settings = problem.prompt, self.settings
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [dict(turn) for turn in prompt]
        question = next((turn for turn in reversed(turns) if turn["role"] == "user"), None)
        if settings.instruction and question:
            question["content"] = f"{text_of(question)}\n\n{settings.instruction}"
        if (system := problem.system or settings.system_prompt) and turns[0]["role"] != "system":
            turns.insert(0, {"role": "system", "content": system})
        if self.describes_tools:
            return self.toolset.in_prompt(turns, self.controls.guarded(self._with_tools(problem)["tools"]))
        return turns

    def opened(self, problem: Problem, opening: str) -> Problem:
        """The problem to render after an environment's reset, whose text can hold no control token."""
        if isinstance(problem.prompt, str) and not self.uses_template(problem):
            problem = replace(problem, prompt=self._as_written(problem), inserted=())
        return problem.opened_with(self.controls.guarded(opening.encode(errors="replace").decode()))

    def longer_than(self, problem: Problem, limit: int) -> bool:
        """Whether the prompt has more tokens than this. A token is at least a byte, so few need tokenising."""
        prompt = problem.prompt
        roles: tuple[str, ...]
        if problem.template_arguments or (isinstance(prompt, list) and any(len(turn) > 2 for turn in prompt)):
            return len(self.ids(problem)) > limit
        if isinstance(prompt, str):
            roles, size = (), len(prompt.encode())
        else:
            roles, size = tuple(turn["role"] for turn in prompt), sum(len(turn["content"].encode()) for turn in prompt)
        if problem.system:
            roles, size = (*roles, ""), size + len(problem.system.encode())
        if roles not in self._overheads:
            empty = [{"role": role, "content": "?"} for role in roles if role] or "?"
            stand_in = Problem(empty, None, {}, problem.file, problem.row, system=problem.system and "?")
            self._overheads[roles] = len(self.text(stand_in).encode()) + 4
        return size + self._overheads[roles] > limit and len(self.ids(problem)) > limit
