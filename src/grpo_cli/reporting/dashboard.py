"""What a run tells a dashboard, such as wandb or TensorBoard, beside its own folder."""

from abc import ABC, abstractmethod
from typing import Any


class Dashboard(ABC):
    @abstractmethod
    def log(self, step: int, metrics: dict[str, Any], samples: list[dict[str, Any]] | None = None) -> None: ...

    @abstractmethod
    def close(self, error: BaseException | None) -> None: ...

    def log_evaluation(self, step: int, summary: dict[str, Any]) -> None:
        parts = {"eval": summary} | {f"eval/tasks/{task}": own for task, own in summary.get("tasks", {}).items()}
        self.log(
            step, {f"{at}/{name}": part[name] for at, part in parts.items() for name in ("reward", *part["intervals"])}
        )
