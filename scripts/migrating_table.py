"""Prints the table of docs/migrating.md, from the one that answers the settings of other trainers."""

import re

from markdown_tables import markdown_table

from grpo_cli.config.advice import other_trainers


def table() -> str:
    rows = []
    for entry in other_trainers()["equivalents"]:
        if "note" in entry:
            ours = re.sub(r", .*| or .*", "", entry["ours"])
            rows.append([f"`{ours}`", ", ".join(f"`{name}`" for name in entry["theirs"]), entry["note"]])
    return markdown_table(["Here", "In TRL or verl", "What differs"], rows)


if __name__ == "__main__":
    print(table(), end="")
