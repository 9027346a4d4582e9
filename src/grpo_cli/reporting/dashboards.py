"""Copies of a run's figures for TensorBoard and wandb, beside those in its own folder."""

import importlib.util
import itertools
import logging
import netrc
import os
import secrets
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from grpo_cli.config.keys import Settings, nest
from grpo_cli.errors import Interrupted, UsageError
from grpo_cli.messages import first_line
from grpo_cli.redaction import scrubbed_message
from grpo_cli.reporting.settings import WandbSettings
from grpo_cli.runs import history
from grpo_cli.runs.folder import RunFolder
from grpo_cli.system import exiting
from grpo_cli.system.packages import how_to_install

log = logging.getLogger(__name__)
_TABLE_COLUMNS = ["prompt", "completion", "answer", "reward", "correct", "finish"]
_TABLE_ROWS = 64
# An upload that is cut short marks the run as crashed, so a finished run waits long for a slow link.
_UPLOAD_SECONDS = 1800


class Dashboard:
    """This base class shows nothing, and serves a run that has no dashboard."""

    def log(self, step: int, metrics: dict[str, Any], samples: Iterable[dict[str, Any]] | None = None) -> None:
        """Shows a step's figures, and perhaps some of its responses."""

    def close(self, error: BaseException | None) -> None:
        """Ends the dashboard's record of the run. `error` is what ended the run early, if anything did."""

    def log_evaluation(self, step: int, summary: dict[str, Any]) -> None:
        parts = {"eval": summary} | {f"eval/tasks/{task}": own for task, own in summary.get("tasks", {}).items()}
        self.log(
            step, {f"{at}/{name}": part[name] for at, part in parts.items() for name in ("reward", *part["intervals"])}
        )


class TensorBoardLog(Dashboard):
    """Each start writes the files anew from the run's own record, so no step that a resume repeats shows twice."""

    def __init__(self, folder: RunFolder) -> None:
        from torch.utils.tensorboard import SummaryWriter

        events = folder.path / "tensorboard"
        for earlier in events.glob("events.out.tfevents.*"):
            earlier.unlink()
        self.writer = SummaryWriter(str(events))
        for row in history.metrics(folder):
            self.log(row["step"], row)
        for step, summary in sorted(history.evaluations(folder).items()):
            self.log_evaluation(step, summary)

    @staticmethod
    def check_installed() -> None:
        if not importlib.util.find_spec("tensorboard"):
            raise UsageError(f"logger=tensorboard needs TensorBoard. {how_to_install('tensorboard')}")

    def log(self, step: int, metrics: dict[str, Any], samples: Iterable[dict[str, Any]] | None = None) -> None:
        for name, value in metrics.items():
            if name != "step" and isinstance(value, int | float):
                self.writer.add_scalar(name, value, step)
        self.writer.flush()

    def close(self, error: BaseException | None) -> None:
        self.writer.close()


def _has_key() -> bool:
    """Whether wandb will find credentials for its server, which a settings file or the environment may name."""
    import wandb

    settings = wandb.Settings(silent=True)
    if folder := os.environ.get("WANDB_CONFIG_DIR"):
        settings.settings_system = os.path.join(folder, "settings")
    settings.update_from_system_settings()
    settings.update_from_env_vars(dict(os.environ))
    if settings.api_key or settings.identity_token_file:
        return True
    host = urlsplit(settings.base_url).netloc
    try:
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False


def _cell(column: str, value: Any) -> Any:
    return value if column in ("reward", "correct") else str(value)


class WandbLog(Dashboard):
    def __init__(self, settings: WandbSettings, run_settings: Settings, folder: RunFolder) -> None:
        self.settings = settings
        self.run: Any = None
        self._warned = False
        # The id and the name are kept in the folder, so that a resumed run continues the same wandb run.
        stored = folder.info() if folder.last_step() else {}
        identity = stored.get("wandb_id") or os.environ.get("WANDB_RUN_ID") or secrets.token_hex(8)
        self.name = settings.name or os.environ.get("WANDB_NAME") or stored.get("wandb_name") or folder.path.name
        folder.update_info(wandb_id=identity, wandb_name=self.name)
        mode = self.settings.mode or os.environ.get("WANDB_MODE", "online")
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        # wandb records the command line.
        sys.argv[1:] = [scrubbed_message(each) for each in sys.argv[1:]]
        with self._guarded():
            if mode == "online" and not _has_key():  # it would ask for one, and a batch job would wait for ever
                log.warning("wandb has no key, so it logs offline. Set WANDB_API_KEY, or upload with `wandb sync`.")
                mode = "offline"
            self._start(run_settings, folder, identity, mode)
        if self.run is None and mode == "online":
            with self._guarded():
                self._start(run_settings, folder, identity, "offline")

    def _start(self, run_settings: Settings, folder: RunFolder, identity: str, mode: Any) -> None:
        import wandb

        wandb.teardown()  # a failed start leaves its mode behind
        self.run = wandb.init(
            id=identity,
            resume="allow",  # offline too, or `wandb sync` would number each part's rows from 0
            mode=mode,
            project=self.settings.project or os.environ.get("WANDB_PROJECT", "grpo"),
            entity=self.settings.entity,
            name=self.name,
            dir=folder.path,
            config=nest(run_settings),
            settings=wandb.Settings(console="off", silent=True, init_timeout=30, finish_timeout=_UPLOAD_SECONDS),
        )
        # Our own axis: wandb's drops a step that a resumed run repeats.
        self.run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: dict[str, Any], samples: Iterable[dict[str, Any]] | None = None) -> None:
        if self.run is None:
            return
        with self._guarded():
            import wandb

            row = {name: value for name, value in metrics.items() if value is not None} | {"step": step}
            if samples and self.settings.samples_every and (step - 1) % self.settings.samples_every == 0:
                cells = [
                    [_cell(name, sample[name]) for name in _TABLE_COLUMNS]
                    for sample in itertools.islice(samples, _TABLE_ROWS)
                ]
                row["samples"] = wandb.Table(columns=_TABLE_COLUMNS, data=cells)
            self.run.log(row)

    def close(self, error: BaseException | None) -> None:
        """Waits for the upload: briefly after a failure or a stop, when the job's time may be running out."""
        if self.run is None:
            return
        with self._guarded():
            if isinstance(error, Interrupted):  # with an exit code other than 0, this shows as preempted, not as failed
                self.run.mark_preempting()
            finish = partial(self.run.finish, exit_code=getattr(error, "exit_code", 1) if error else 0)
            if error is None:
                finish()
            elif not exiting.finishes_within(exiting.EXIT_SECONDS, finish):
                log.warning("wandb's upload has not ended. `wandb sync` uploads the rest from the run folder.")

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._warned:
                log.warning("wandb failed (%s). Training goes on, and the run folder has it all.", first_line(error))
            self._warned = True
