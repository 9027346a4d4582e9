"""One evaluation, the same for `grpo eval` and before, during and after training."""

from dataclasses import asdict, dataclass
from typing import Any

from grpo_cli.evaluation.summary import summarise
from grpo_cli.records import Group, TaskName
from grpo_cli.rollout.scheduler import Scheduler
from grpo_cli.rollout.turn_loop import Assignment, Sampling
from grpo_cli.seeds import derive_seed
from grpo_cli.tasks.data.problems import prompt_key


@dataclass(frozen=True)
class Evaluator:
    scheduler: Scheduler
    sampling: Sampling
    samples: int  # for each problem
    seed: int
    judged_tasks: set[TaskName]  # those with a reward that decides what is correct

    def evaluate(self, version: int) -> tuple[dict[str, Any], list[Group]]:
        """Samples and scores every task's evaluation problems, with the policy as it is after `version` steps.

        Its seeds depend on neither the step nor the other tasks, and draw nothing from training's randomness.
        """
        assignments: list[Assignment] = []
        for task in self.scheduler.tasks.values():
            for index, problem in enumerate(task.eval):
                seed = derive_seed(self.seed, "eval", index, *filter(None, [task.name]))
                env_seed = derive_seed("eval", prompt_key(problem))  # so that every run meets the same test
                assignments.append(Assignment(len(assignments), problem, self.samples, seed, env_seed=env_seed))
        self.scheduler.load(version)
        groups = self.scheduler.groups(assignments, self.sampling)
        sampling = asdict(self.sampling.decoding) | {"max_new_tokens": self.sampling.max_new_tokens}
        if self.sampling.stop:
            sampling["stop"] = list(self.sampling.stop)
        return summarise(groups, self.judged_tasks, {"sampling": sampling}), groups
