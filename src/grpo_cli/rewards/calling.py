"""Calls a reward in its own convention: ours, TRL's or verl's. This runs in the worker."""

import asyncio
import inspect
import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any

from grpo_cli.errors import UsageError, shorten
from grpo_cli.records import Completion, Problem
from grpo_cli.rewards.builtin import BUILT_IN, NEED_ANSWER, Rules, Verdict
from grpo_cli.rewards.math.equivalence import symbolic_judge
from grpo_cli.system.plugins import load_function
from grpo_cli.tasks.data.columns import plain_name, structured, value_at

_VERL_ANSWER = ("reward_model", "ground_truth")
_ANSWER_KEYWORDS = ("answer", "solution", "ground_truth")


@dataclass(frozen=True)
class Call:
    problem: Problem
    responses: list[Completion]
    step: int


class LoadedReward:
    def __init__(self, name: str, rules: Rules) -> None:
        self.name, self.rules = name, rules
        self.needs_answer, self.is_verl = name in NEED_ANSWER, False
        if name == "math":
            symbolic_judge()  # its import must not count against a response's time limit
        if name not in BUILT_IN:
            self.function = load_function(name)
            self.parameters = inspect.signature(self.function).parameters
            self.needs_answer = any(keyword in self.parameters for keyword in _ANSWER_KEYWORDS)
            # By name too, since a decorator may hide the parameters.
            named_so = name.endswith("compute_score") and "completions" not in self.parameters
            self.is_verl = "solution_str" in self.parameters or named_so

    def __call__(self, call: Call) -> list[Verdict]:
        if self.name in BUILT_IN:
            return [BUILT_IN[self.name](response, call.problem.answer, self.rules) for response in call.responses]
        if self.is_verl:
            return [_verdict(self._invoke(_verl_keywords(call.problem, response))) for response in call.responses]
        logged: dict[str, list[Any]] = {}
        results = self._invoke(self._trl_keywords(call, logged))
        results = results.tolist() if hasattr(results, "tolist") else results
        if not isinstance(results, list | tuple) or len(results) != len(call.responses):
            raise TypeError(f"it must return a list with a score for each completion, not {shorten(repr(results))}")
        verdicts = [_verdict(result) for result in results]
        for name, values in logged.items():
            for verdict, value in zip(verdicts, values, strict=False):
                verdict.logged[name] = _loggable(value)
        return verdicts

    def _trl_keywords(self, call: Call, logged: dict[str, list[Any]]) -> dict[str, Any]:
        problem, count = call.problem, len(call.responses)
        texts = [response.text for response in call.responses]
        cells = dict.fromkeys(_ANSWER_KEYWORDS, problem.answer) if problem.answer is not None else {}
        cells |= {plain_name(name): value for name, value in problem.columns.items()} | problem.columns
        if problem.answer is not None:
            cells["answer"] = problem.answer
        steps, done = self.rules.steps, max(call.step - 1, 0)
        chat = not isinstance(problem.prompt, str)
        return {name: [value] * count for name, value in cells.items() if name != "prompt"} | {
            "prompts": [problem.prompt] * count,
            "completions": [[{"role": "assistant", "content": text}] for text in texts] if chat else texts,
            "completion_ids": [response.ids for response in call.responses],
            "trainer_state": SimpleNamespace(global_step=done, max_steps=steps, epoch=None),
            "log_extra": lambda column, values: logged.update({column: list(values)}),
            "log_metric": lambda name, value: logged.update({name: [value] * count}),
        }

    def _invoke(self, keywords: dict[str, Any]) -> Any:
        named = {n: p for n, p in self.parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        if missing := [name for name, p in named.items() if p.default is p.empty and name not in keywords]:
            raise UsageError(
                f"it asks for {', '.join(missing)}, and can be given: {', '.join(keywords)}.\n"
                "Write reward(completions, answer, **kwargs) as for TRL, or "
                "compute_score(data_source, solution_str, ground_truth, extra_info) as for verl."
            )
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in self.parameters.values()):
            keywords = {name: value for name, value in keywords.items() if name in named}
        result = self.function(**keywords)
        return _event_loop()(result) if inspect.isawaitable(result) else result


@cache
def _event_loop() -> Callable[[Any], Any]:
    """One loop for the worker's life, since an async client is bound to the loop that first used it."""
    return asyncio.new_event_loop().run_until_complete


def _verl_keywords(problem: Problem, response: Completion) -> dict[str, Any]:
    return {
        "data_source": problem.source,
        "solution_str": response.text,
        "ground_truth": problem.answer if (own := value_at(problem.columns, _VERL_ANSWER)) is None else own,
        "extra_info": structured(problem.columns.get("extra_info"), "{") or problem.columns,
    }


def _loggable(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else None
    return None if value is None else str(value)


def _verdict(result: Any) -> Verdict:
    logged = {}
    if isinstance(result, dict) and "score" in result:
        logged = {str(name): _loggable(value) for name, value in result.items() if name != "score"}
        result = result["score"]
    result = result.item() if hasattr(result, "item") else result
    if result is None:
        return Verdict(logged=logged)
    if not isinstance(result, numbers.Real) or not math.isfinite(result):
        return Verdict(failure="failed", error=f"it returned {shorten(repr(result))}, which is no finite number")
    return Verdict(float(result), logged=logged)
