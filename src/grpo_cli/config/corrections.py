"""Values of presets that an earlier release had otherwise. A run that began with one keeps it when it resumes."""

import logging
from collections.abc import Collection

from grpo_cli.config.keys import Settings

log = logging.getLogger(__name__)

EARLIER_VALUES: dict[str, Settings] = {
    "data=math": {"rollout.max_new_tokens": 512},
    "data=dapo-math": {"rollout.max_new_tokens": 512},
    "recipe=gsm8k": {"train.lr": 3e-5, "train.steps": 200, "algo.kl.beta": 0.0},
}


def values_to_keep(presets: Collection[str], settings: Settings, given: Collection[str], stored: Settings) -> Settings:
    """The stored run's values that its command no longer gives. `given` has the keys that the user set."""
    kept: Settings = {}
    for preset in presets:
        for key, earlier in EARLIER_VALUES.get(preset, {}).items():
            if key not in given and stored.get(key) == earlier != settings[key]:
                log.info(
                    "%s now sets %s=%s. This run began with %s, and keeps it.", preset, key, settings[key], earlier
                )
                kept[key] = earlier
    return kept
