"""Hands the loop its rollouts: sampled when asked for, or ahead while the previous one trains."""

import threading
from concurrent.futures import Future, wait

from grpo_cli.config.schema import Config
from grpo_cli.errors import RunError
from grpo_cli.records import Rollout
from grpo_cli.rollout.rules import Collector


class Rollouts:
    def __init__(self, collector: Collector, config: Config) -> None:
        self.collector, self.sampler, self.last_step = collector, collector.generator.sampler, config.train.steps
        self.overlap = config.sampler.engine == "vllm_server" and config.sampler.server.overlap
        self.state = collector.saved_state()  # as of the last rollout handed over, not the one in flight
        self._ahead: Future[Rollout] | None = None
        self._published: int | None = None

    def publish(self, version: int) -> None:
        """Gives the sampler the policy as it is after `version` steps, once nothing is being sampled."""
        if self._ahead:
            wait([self._ahead])
        if version != self._published:
            self.sampler.publish(version)
            self._published = version

    def collect(self, step: int) -> Rollout:
        self.publish(step - 1)
        rollout = self._ahead.result() if self._ahead else self.collector.collect(step)
        self.state = self.collector.saved_state()
        self._ahead = self._in_background(step + 1) if self.overlap and step < self.last_step else None
        self.sampler.rest()
        oldest = min(response.version for group in rollout.sampled for response in group.completions)
        if oldest < step - 1 - self.overlap:
            raise RunError(f"Step {step} was sampled with the stale adapter of step {oldest}.")
        return rollout

    def _in_background(self, step: int) -> Future[Rollout]:
        future: Future[Rollout] = Future()

        def work() -> None:
            try:
                future.set_result(self.collector.collect(step))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        return future
