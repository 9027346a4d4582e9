"""Everything that can be checked before any weights load. `--dry-run` stops after this."""

import heapq
import logging
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

from grpo_cli.config.schema import Config
from grpo_cli.errors import UsageError
from grpo_cli.model.facts import ModelInfo, read_model_info
from grpo_cli.records import Completion, Problem, Score, prompt_text
from grpo_cli.rewards.builtin import NEED_ANSWER, can_be_earned
from grpo_cli.rewards.grader import Grader
from grpo_cli.tasks.chat import Prompter
from grpo_cli.tasks.data.problems import ProblemSet, fingerprint, load_problems, prompt_key
from grpo_cli.tasks.data.splits import hold_out, subset

log = logging.getLogger(__name__)

_ADVICE = {
    "duplicate": "data.duplicates=keep keeps them.",
    "overlong_prompt": "Raise data.max_prompt_tokens, or lower rollout.max_new_tokens if the model's context is full.",
    "unreadable_answer": "The answer is empty, or the reward cannot match it. Check data.answer_column and reward.",
}
_SAMPLED_PROMPTS, _LARGEST_PROMPTS = 1000, 50


@dataclass(frozen=True)
class PromptLengths:
    """In tokens, after templating."""

    sample: list[int]  # of prompts spread evenly over the main source
    longest: int  # among those, and the prompts of every source that have most characters


@dataclass
class Prepared:
    info: ModelInfo
    prompter: Prompter
    sources: list[ProblemSet] = field(default_factory=list)  # the first is the command's main one
    train: list[Problem] = field(default_factory=list)
    eval: list[Problem] = field(default_factory=list)
    fingerprint: str = ""
    overlap: int = 0
    trial: tuple[str, Score] | None = None

    @cached_property
    def prompt_lengths(self) -> PromptLengths:
        main = self.sources[0].problems
        sample = [len(self.prompter.ids(problem)) for problem in main[:: max(len(main) // _SAMPLED_PROMPTS, 1)]]
        every = (problem for source in self.sources for problem in source.problems)
        largest = heapq.nlargest(_LARGEST_PROMPTS, every, key=lambda problem: len(prompt_text(problem.prompt)))
        return PromptLengths(sample, max(*sample, *(len(self.prompter.ids(problem)) for problem in largest)))


def prepare(config: Config, grader: Grader, *, train: bool, evaluate: bool, held_out: bool) -> Prepared:
    """`held_out` says whether training leaves out the split that evaluation uses where there is no data.eval."""
    data, splits_eval = config.data, evaluate and config.data.eval is None
    if data.train is None and (train or splits_eval):
        raise UsageError("There is no data. Set data.train=FILE, or choose a preset such as data=gsm8k.")
    wanted = {"train": data.train if train or splits_eval else None, "test": data.eval if evaluate else None}
    loaded = {
        split: load_problems(source, split, data, grader.needs_answer) for split, source in wanted.items() if source
    }

    info = read_model_info(config.model.name)
    prepared = Prepared(info, Prompter(info.tokenizer, data), list(loaded.values()))
    for source in prepared.sources:
        _screen(source, config, grader, prepared)
    prepared.fingerprint = fingerprint(prepared.sources[0].problems)
    if "train" in loaded:
        prepared.train = loaded["train"].problems
        if held_out or splits_eval:
            rest, prepared.eval = hold_out(prepared.train, data.holdout, data.seed)
            prepared.train = rest if held_out else prepared.train
    if "test" in loaded:
        prepared.eval = loaded["test"].problems
    prepared.eval = subset(prepared.eval, config.eval.limit, data.seed) if evaluate else []
    if splits_eval:
        log.info("There is no data.eval, so evaluation uses %d problems held out of data.train.", len(prepared.eval))

    prepared.overlap = count_overlap(prepared.train, prepared.eval)
    prepared.trial = _try_reward(prepared.sources[0].problems, grader, prepared.prompter)
    return prepared


def count_overlap(train: list[Problem], test: list[Problem]) -> int:
    overlap = len(set(map(prompt_key, test)).intersection(map(prompt_key, train))) if test else 0
    if overlap:
        log.warning("%d evaluation prompts overlap with the training set, which flatters the score.", overlap)
    return overlap


def _screen(source: ProblemSet, config: Config, grader: Grader, prepared: Prepared) -> None:
    room = prepared.info.context - config.longest_response
    if room < 1:
        raise UsageError(f"The model's context is {prepared.info.context} tokens. Lower rollout.max_new_tokens.")
    limit = min(config.data.max_prompt_tokens, room)
    graders = [name for name in config.reward.fn if name in NEED_ANSWER]

    def earnable(answer: Any) -> bool:
        return answer is not None and all(can_be_earned(name, answer, grader.rules) for name in graders)

    remembered = cache(earnable)
    if grader.needs_answer:
        source.drop(
            "unreadable_answer", lambda p: not (remembered if isinstance(p.answer, str) else earnable)(p.answer)
        )
    source.drop("overlong_prompt", lambda problem: prepared.prompter.longer_than(problem, limit))
    source.report(_ADVICE)
    columns = source.columns
    answers = f"answers from {'.'.join(columns.answer)}" if columns.answer else "no answer column"
    log.info(
        "%s: %d problems; prompts from %s, %s.", source.source, len(source.problems), ".".join(columns.prompt), answers
    )


def _try_reward(problems: list[Problem], grader: Grader, prompter: Prompter) -> tuple[str, Score]:
    """Calls the reward on a made-up response. One bad row is no reason to refuse, so a failure tries a few more."""
    for problem in problems[:5]:
        text = "An example response." if problem.answer is None else str(problem.answer)
        text = f"\\boxed{{{text}}}" if "math" in grader.settings.fn else text
        response = Completion(prompter.tokenizer.encode(text, add_special_tokens=False), [], "stop", 0, text=text)
        grader.submit(problem, [response]).result()
        if response.score.error is None:
            return text, response.score
    raise UsageError(f"The reward failed on the trial response {text!r}, at {problem.place}: {response.score.error}")
