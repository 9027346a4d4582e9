"""Where presets live. Light enough for `--help`."""

from collections.abc import Sequence
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries conf/ inside the package; an editable install reads the checkout's.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"

DEFAULT_PRESETS = {
    "algo": "grpo",
    "model": "qwen-0.5b",
    "data": "gsm8k",
    "reward": "math",
    "sampler": "auto",
    "logger": "local",
    "pace": "exact",
}
GROUPS = (*DEFAULT_PRESETS, "recipe")


def presets(group: str, config_dirs: Sequence[Path] = ()) -> dict[str, Path]:
    """A group's presets by name. The user's win over ours, and a later folder over an earlier one."""
    return {path.stem: path for root in (CONF, *config_dirs) for path in sorted((root / group).glob("*.yaml"))}
