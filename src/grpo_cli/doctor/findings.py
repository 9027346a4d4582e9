"""What one of the doctor's checks found."""

from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["ok", "warning", "failed", "skipped"]
REPORT_IT = "Report it with the output of `grpo doctor --full --json`."


@dataclass(frozen=True)
class Finding:
    status: Status
    summary: str
    advice: str | None = None  # what to do about a failure or a warning
    figures: dict[str, Any] = field(default_factory=dict)


def judged(is_ok: bool, summary: str, advice: str, figures: dict[str, Any]) -> Finding:
    return Finding("ok", summary, None, figures) if is_ok else Finding("failed", summary, advice, figures)
