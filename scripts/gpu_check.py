"""Checks the trainer's CUDA path, with no download and no vLLM. `grpo doctor --full` checks this and more.

It compares the fast paths with the plain one, times an update against a padded one, and runs a short training.
`--tiny` runs the same logic at a size for a CPU.
"""

import argparse
import json
import sys

import torch

from grpo_cli.doctor import parts
from grpo_cli.doctor.examination import run_checks

# The doctor's checks, by their names in this script's report.
NAMES = {"update": "padded", "attention_sdpa": "SdpaLayout", "attention_varlen": "VarlenLayout", "learning": "learning"}


def check(tiny: bool) -> dict[str, dict]:
    report = {}
    for found in run_checks([part for part in parts.FULL if part.name in NAMES], tiny=tiny)["checks"]:
        name, figures = NAMES.get(found["name"]), found["figures"]
        if found["status"] == "failed" and (name or found["name"] == "cuda"):
            report[name or "cuda"] = figures | {"error": found["summary"], "ok": False}
        elif name and found["status"] != "skipped":
            report[name] = figures["padded"] if name == "padded" else figures | {"ok": True}
    return report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    at_tiny_size = parser.parse_args().tiny
    if not at_tiny_size and not torch.cuda.is_available():
        sys.exit("There is no CUDA device. Add --tiny to try the logic on a CPU.")
    report = check(at_tiny_size)
    print(
        json.dumps({"device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"} | report, indent=2)
    )
    sys.exit(0 if report and all(part.get("ok", True) for part in report.values()) else 1)
