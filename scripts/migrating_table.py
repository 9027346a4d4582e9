"""Prints the tables of docs/migrating.md, from the one that `grpo import` and the errors for their keys use."""

import re

from markdown_tables import markdown_table

from grpo_cli.config.advice import other_trainers

TRAINERS = {"trl": "TRL", "verl": "verl"}


def quoted(names: dict[str, object]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def table() -> str:
    rows = []
    for entry in other_trainers()["equivalents"]:
        if "note" in entry:
            ours = re.sub(r", .*| or .*", "", entry["ours"])
            rows.append([f"`{ours}`", *(quoted(entry.get(trainer, {})) for trainer in TRAINERS), entry["note"]])
    unsupported = [[name, quoted(other_trainers()["unsupported"][trainer])] for trainer, name in TRAINERS.items()]
    return "\n".join(
        [
            markdown_table(["Here", *TRAINERS.values(), "What differs"], rows),
            markdown_table(["In", "Settings that change results, and have no equivalent"], unsupported),
        ]
    )


if __name__ == "__main__":
    print(table(), end="")
