"""Between text and tokens: renders prompts and observations with the model's chat template, and decodes turns."""

from typing import Any

from jinja2 import TemplateError

from grpo_cli.config.schema import Data
from grpo_cli.errors import UsageError
from grpo_cli.records import Messages, Problem, TokenIds

_REPLY = "grpo-reply"  # stands for the policy's message, to find what the template puts after it


class Chat:
    """One task's way of prompting, which is the same in train, rollout and eval."""

    def __init__(self, tokenizer: Any, settings: Data) -> None:
        self.tokenizer, self.settings = tokenizer, settings
        self._vocabulary = len(tokenizer)
        template = str(tokenizer.chat_template or "")
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._chat_markers = tuple(token for token in special if token in template or token == tokenizer.bos_token)
        self._overheads: dict[tuple[str, ...], int] = {}

    def render(self, problem: Problem) -> tuple[str, bool]:
        """The prompt's text, and whether it already holds the model's special tokens."""
        prompt = problem.prompt
        if isinstance(prompt, str) and prompt.startswith(self._chat_markers):
            return prompt, True
        turns = self._turns(problem)
        if isinstance(prompt, str) and not self.settings.chat_template:
            return "\n\n".join(turn["content"] for turn in turns), False
        return self._render_turns(turns, problem.place)

    def _render_turns(self, turns: Messages, place: str) -> tuple[str, bool]:
        prefilled = turns[-1]["role"] == "assistant"
        if not self.tokenizer.chat_template:
            lines = [f"{turn['role'].capitalize()}: {turn['content']}" for turn in turns]
            return "\n\n".join(lines if prefilled else [*lines, "Assistant:"]), False
        try:
            text = self.tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=not prefilled, continue_final_message=prefilled
            )
        except (TemplateError, ValueError) as error:
            raise UsageError(f"{place} does not fit the model's chat template: {error}") from None
        return text, True

    def _turns(self, problem: Problem) -> Messages:
        """The prompt as messages, with the task's instruction and system prompt."""
        prompt, settings = problem.prompt, self.settings
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [dict(turn) for turn in prompt]
        question = next((turn for turn in reversed(turns) if turn["role"] == "user"), None)
        if settings.instruction and question:
            question["content"] += f"\n\n{settings.instruction}"
        if settings.system_prompt and turns[0]["role"] != "system":
            turns.insert(0, {"role": "system", "content": settings.system_prompt})
        return turns

    def ids(self, problem: Problem) -> TokenIds:
        """The prompt's tokens. The template or the tokenizer adds the BOS token, never both."""
        text, has_special_tokens = self.render(problem)
        return tuple(self.tokenizer.encode(text, add_special_tokens=not has_special_tokens, verbose=False))

    def observation_ids(self, observation: Messages, stop_id: int) -> TokenIds:
        """The tokens from the end of a policy's turn, which ended with `stop_id`, to the start of its next.

        They are rendered after a stand-in for that turn, since the real one must not be tokenised again.
        """
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _REPLY}, *observation]
        text = self._render_turns(turns, "An observation")[0].partition(_REPLY)[2]
        text = text.removeprefix(self.tokenizer.decode([stop_id]))
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def longer_than(self, problem: Problem, limit: int) -> bool:
        """Whether the prompt has more tokens than this. A token is at least a byte, so few need tokenising."""
        prompt = problem.prompt
        roles: tuple[str, ...]
        if isinstance(prompt, str):
            roles, size = (), len(prompt.encode())
        else:
            roles, size = tuple(turn["role"] for turn in prompt), sum(len(turn["content"].encode()) for turn in prompt)
        if roles not in self._overheads:
            empty = [{"role": role, "content": "?"} for role in roles] or "?"
            self._overheads[roles] = (
                len(self.render(Problem(empty, None, {}, problem.file, problem.row))[0].encode()) + 4
            )
        return size + self._overheads[roles] > limit and len(self.ids(problem)) > limit

    def decode(self, ids: TokenIds, ends_with_stop: bool) -> str:
        """The text of sampled tokens, without the stop token."""
        ids = ids[:-1] if ends_with_stop else ids
        # An output layer may be wider than its tokenizer. Such ids are trained on, but have no text.
        return self.tokenizer.decode([token for token in ids if token < self._vocabulary], skip_special_tokens=True)
