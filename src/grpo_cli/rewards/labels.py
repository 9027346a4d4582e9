"""The short names by which metrics, `reward.args` and `reward.correct` refer to the entries of `reward.fn`."""

import re

ENV = "env"  # the label of an environment's own reward


def labels_of(functions: list[str]) -> list[str]:
    """Each function's own name, with its position added where two share one."""
    names = [re.split("[:.]", str(function))[-1] for function in functions]
    return [name if names.count(name) == 1 else f"{name}_{place}" for place, name in enumerate(names)]


def position_of(wanted: str, functions: list[str]) -> int | None:
    """The position of the reward that is named in full, by its label or by its position; None if there is none."""
    labels = labels_of(functions)
    for place, (function, label) in enumerate(zip(functions, labels, strict=True)):
        if wanted in (function, label, str(place)):
            return place
    name = wanted.rpartition(":")[2]  # the file may be named by another path
    return labels.index(name) if name in labels else None
