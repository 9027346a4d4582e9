"""Calls a user's reward in the convention that it was written for: TRL's, verl's, verifiers' or OpenRLHF's.

This runs in the worker.
"""

import ast
import contextlib
import inspect
import math
import numbers
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal
from difflib import get_close_matches
from types import SimpleNamespace
from typing import Any, Literal, cast

from grpo_cli.blame import Failure
from grpo_cli.columns import plain_name, structured, value_at
from grpo_cli.errors import UsageError
from grpo_cli.graders.base import Response, Traits, Verdict
from grpo_cli.messages import shorten
from grpo_cli.records import IS_LIST, SOURCE_NAMES, Problem
from grpo_cli.redaction import scrubbed
from grpo_cli.rewards.workers import Call, UsersReward
from grpo_cli.system.plugins import from_snapshot, load_function, quoted_names, uses_name

Convention = Literal["trl", "verl", "verl_batch", "verifiers", "openrlhf"]
Logged = dict[str, list[Any]]  # what a reward logs through TRL's callbacks: by name, a value for each response
ENVIRONMENTS = "environments"
_ANSWER_KEYWORDS = ("answer", "solution", "ground_truth")
_RESPONSE_KEYWORDS = (
    "completions",
    "completion_ids",
    "prompts",
    "solution_str",
    "solution_strs",
    "completion",
    "queries",
    ENVIRONMENTS,
)
_ONE_AT_A_TIME = "verl", "verifiers"
_VERL_ANSWER = ("reward_model", "ground_truth")
# A group's variance squares its rewards. Far beyond this that overflows, and every advantage would be 0.
LARGEST_REWARD = 1e100


class Signature:
    """The keywords that a function takes."""

    def __init__(self, function: Callable[..., Any]) -> None:
        parameters = inspect.signature(function).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        self.named = [each.name for each in named]
        self.required = [each.name for each in named if each.default is each.empty]
        self.takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)


class LoadedFunction:
    """A user's reward, ready to call."""

    def __init__(self, reward: UsersReward) -> None:
        self.form, self.arguments = reward.completions, reward.arguments
        self.function = reward.sent.load() if reward.sent else load_function(reward.target)
        self.signature = Signature(self.function)
        self._check_arguments(reward.target)
        if self._is_factory():
            self.function, self.arguments = self.function(**self.arguments), {}
            if not callable(self.function):
                raise UsageError(f"{reward.target} takes no responses, and returns no function that does.")
            self.signature = Signature(self.function)
        self.convention = _convention(reward.target, self.signature.named)
        own_answer = ["labels"] if self.convention == "openrlhf" else []
        self._quoted = (
            reward.sent.quoted if reward.sent else quoted_names(inspect.getmodule(self.function) or self.function)
        )
        # verifiers gives messages unless told otherwise, and its users write functions for either.
        self._reads_messages = self.convention == "verifiers" and "content" in self._quoted
        self.traits = Traits(
            needs_answer=any(
                keyword in self.signature.named for keyword in (*_ANSWER_KEYWORDS, "ground_truths", *own_answer)
            ),
            is_async=any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__))),
            takes_one_response=self.convention in _ONE_AT_A_TIME,
            may_compare=self.convention not in _ONE_AT_A_TIME,
            reads_ids=uses_name(self.function, "completion_ids"),
            reads=self._names_read(),
        )

    def _names_read(self) -> frozenset[str]:
        """Its parameters. Where it gets all columns, also every name that its file has in quotes."""
        names = set(self.signature.named)
        if self.convention.startswith("verl"):
            names |= {"extra_info" for name in names if name.startswith("extra_info")}
            names |= {own for name in names if name.startswith("data_source") for own in SOURCE_NAMES}
        if self.signature.takes_any or names & {"extra_info", "info", "state"}:
            names.update(self._quoted)
        return frozenset(names)

    def _check_arguments(self, target: str) -> None:
        for name in self.arguments:
            if name in _RESPONSE_KEYWORDS:
                raise UsageError(f"reward.args cannot set {name}, which is how {target} is given the responses.")
            if name not in self.signature.named and not self.signature.takes_any:
                raise UsageError(f"{target} has no parameter {name} (reward.args): {', '.join(self.signature.named)}.")
            if name not in self.signature.named and (alike := get_close_matches(name, self.signature.named, 1, 0.8)):
                print(f"warning: {target} gets {name} (reward.args) only in **kwargs. Did you mean {alike[0]}?")

    def _is_factory(self) -> bool:
        """A class, or a function that has no way to receive a response and whose arguments are all given."""
        signature = self.signature
        reads_rows = signature.takes_any or set(signature.named) & {*_RESPONSE_KEYWORDS, *_ANSWER_KEYWORDS}
        return (inspect.isclass(self.function) or not reads_rows) and set(signature.required) <= set(self.arguments)

    def start(self, call: Call, logged: Logged) -> Any:
        """Calls the function. An async one has not run yet when this returns."""
        if self.convention == "trl":
            keywords = self._trl_keywords(call, logged)
        elif self.convention == "verifiers":
            keywords = self._verifiers_keywords(call.responses[0])
        elif self.convention == "openrlhf":
            keywords = {
                "queries": [each.rendered_prompt + each.text for each in call.responses],
                "prompts": [each.rendered_prompt for each in call.responses],
                "labels": [each.problem.answer for each in call.responses],
            }
        else:
            each = [self._verl_keywords(response) for response in call.responses]
            keywords = each[0] if self.convention == "verl" else {f"{k}s": [one[k] for one in each] for k in each[0]}
        keywords |= self.arguments
        if missing := [name for name in self.signature.required if name not in keywords]:
            raise UsageError(
                f"it asks for {', '.join(missing)}, and can be given: {', '.join(keywords)}.\n"
                "Write reward(completions, answer, **kwargs) as for TRL, or "
                "compute_score(data_source, solution_str, ground_truth, extra_info) as for verl.\n"
                f"Give a constant, or a factory's argument, as reward.args.LABEL.{missing[0]}=VALUE."
            )
        if not self.signature.takes_any:
            keywords = {name: value for name, value in keywords.items() if name in self.signature.named}
        return self.function(**keywords)

    def verdicts(self, call: Call, result: Any, logged: Logged) -> list[Verdict]:
        """Reads what the function returned and logged."""
        if callable(result):
            raise UsageError("it returned a function. A factory must name its parameters, and take no **kwargs.")
        if self.convention in _ONE_AT_A_TIME:
            return [verdict_of(result)]
        if self.convention == "openrlhf" and isinstance(result, dict):
            for name, values in (result.get("extra_logs") or {}).items():
                values = values.tolist() if hasattr(values, "tolist") else values
                logged[name] = values if isinstance(values, list) else [values] * len(call.responses)
            result = result.get("rewards")
        return verdicts_of(result, len(call.responses), logged)

    def advice(self, call: Call, error: BaseException) -> str:
        """What to try if the error looks as if the function expects the response in another form."""
        if not isinstance(error, TypeError | AttributeError):
            return ""
        if self._gives_chat(call.responses[0].problem):
            is_about_form = "list" in str(error)
            return "\nIf it expects each response as text, set reward.completions=text." if is_about_form else ""
        is_about_form = "string indices" in str(error) or "'str' object has no attribute 'get'" in str(error)
        return "\nIf it expects each response as messages, set reward.completions=chat." if is_about_form else ""

    def _gives_chat(self, problem: Problem) -> bool:
        if self.form == "auto":
            is_chat = not isinstance(problem.prompt, str) and self.convention in ("trl", "verifiers")
            return is_chat or self._reads_messages
        return self.form == "chat"

    def _completion(self, response: Response) -> Any:
        if self._gives_chat(response.problem):
            last = response.env_outcome and response.env_outcome.last_calls
            return [*map(_with_own_result, response.messages), last or {"role": "assistant", "content": response.text}]
        return response.rendered_prompt + response.text if self.form == "with_prompt" else response.text

    def _prompt(self, problem: Problem) -> Any:
        if self._gives_chat(problem) and isinstance(problem.prompt, str):
            return [{"role": "user", "content": problem.prompt}]
        return problem.prompt

    def _trl_keywords(self, call: Call, logged: Logged) -> dict[str, Any]:
        responses = call.responses
        rows = [_cells(response.problem) for response in responses]
        names = dict.fromkeys(name for row in rows for name in row if name != "prompt")
        keywords = {name: [row.get(name) for row in rows] for name in names}
        if ENVIRONMENTS in self.traits.reads and any(response.env_outcome for response in responses):
            states = (response.env_outcome and response.env_outcome.snapshot for response in responses)
            keywords[ENVIRONMENTS] = [from_snapshot(state) if state else None for state in states]
        return keywords | {
            "prompts": [self._prompt(response.problem) for response in responses],
            "completions": [self._completion(response) for response in responses],
            "completion_ids": [list(response.ids) for response in responses],
            "trainer_state": SimpleNamespace(global_step=max(call.step - 1, 0), max_steps=call.last_step, epoch=None),
            "log_extra": lambda column, values: logged.update({column: list(values)}),
            "log_metric": lambda name, value: logged.update({name: [value] * len(responses)}),
        }

    def _verifiers_keywords(self, response: Response) -> dict[str, Any]:
        cells = _cells(response.problem)
        keywords = {"task": None} | cells | {"info": structured(cells.get("info"), "{") or {}}
        keywords |= {"prompt": self._prompt(response.problem), "completion": self._completion(response)}
        return keywords | {"state": dict(keywords)}

    def _verl_keywords(self, response: Response) -> dict[str, Any]:
        problem = response.problem
        return {
            "data_source": problem.source,
            "solution_str": self._completion(response),
            "ground_truth": problem.answer if (own := value_at(problem.columns, _VERL_ANSWER)) is None else own,
            "extra_info": structured(problem.columns.get("extra_info"), "{") or problem.columns,
        }

    def note_async(self) -> None:
        """Records that the function gave something to await, which a decorator had hidden."""
        self.traits = replace(self.traits, is_async=True)


def _convention(target: str, parameters: list[str]) -> Convention:
    if "solution_strs" in parameters:
        return "verl_batch"
    if {"completions", "solution_str"}.isdisjoint(parameters) and (own := {"completion", "queries"} & {*parameters}):
        return "verifiers" if "completion" in own else "openrlhf"
    is_named_so = target.endswith("compute_score") and "completions" not in parameters  # a decorator may hide them
    return "verl" if "solution_str" in parameters or is_named_so else "trl"


def _with_own_result(message: dict[str, Any]) -> dict[str, Any]:
    """As in TRL, a list that a tool has returned stays a list. One that was cut, or is no plain data, stays text."""
    plain = {name: value for name, value in message.items() if name != IS_LIST}
    with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
        return plain | {"content": ast.literal_eval(message["content"])} if IS_LIST in message else plain
    return plain


def _cells(problem: Problem) -> dict[str, Any]:
    """A row's columns under their own and their plain names, and its answer under each of the usual names."""
    cells = {plain_name(name): value for name, value in problem.columns.items()} | problem.columns
    if problem.answer is None:
        return cells
    return dict.fromkeys(_ANSWER_KEYWORDS, problem.answer) | cells | {"answer": problem.answer}


def verdicts_of(results: Any, count: int, logged: dict[str, list[Any]]) -> list[Verdict]:
    """A verdict for each of a call's responses, with what the reward logged for it."""
    results = results.tolist() if hasattr(results, "tolist") else results
    if not isinstance(results, list | tuple) or len(results) != count:
        raise ValueError(f"it must return a list with a score for each completion, not {shorten(repr(results))}")
    verdicts = []
    for place, verdict in enumerate(map(verdict_of, results)):
        own = {name: _loggable(values[place]) for name, values in logged.items() if place < len(values)}
        verdicts.append(replace(verdict, logged=verdict.logged | own))
    return verdicts


def verdict_of(result: Any) -> Verdict:
    """From a number, None, or verl's mapping with a `score`, whose other entries are logged."""
    logged = {}
    if isinstance(result, dict) and "score" in result:
        logged = {str(name): _loggable(value) for name, value in result.items() if name != "score"}
        result = result["score"]
    result = result.item() if hasattr(result, "item") else result
    if result is None:
        return Verdict(logged=logged)
    if not isinstance(result, numbers.Real | Decimal) or result != result or abs(result) == math.inf:
        return Verdict(failure=Failure(f"it returned {shorten(repr(result))}, which is no finite number"))
    if abs(cast(float, result)) > LARGEST_REWARD:
        error = f"it returned {shorten(str(result), 20)}, which is too large to train on. Scale it to about 0 to 1"
        return Verdict(failure=Failure(error))
    return Verdict(float(result), logged=logged)


def _loggable(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, numbers.Real | Decimal):
        return float(value) if math.isfinite(value) else None
    return None if value is None else scrubbed(str(value))
