"""Resolves the GPU and the CPU install for each supported Python, and fails unless every package in them is pinned.

Nothing is installed. `--write` adds what is missing to the constraints files and removes what is unused. To upgrade a
package, change or delete its line first.
"""

import argparse
import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTHONS = ("3.11", "3.12", "3.13")
SHARED = ROOT / "constraints.txt"
# Each install's extras, and the pins of its own: torch, and the libraries whose version follows from torch's.
INSTALLS = {
    "GPU": (("vllm", "dev"), ROOT / "constraints-cuda.txt"),
    "CPU": (("dev", "reasoning-gym"), ROOT / "constraints-cpu.txt"),
}


def pins_in(text: str) -> set[str]:
    return {line for line in text.splitlines() if line and not line.startswith("#")}


def resolve(install: str, python: str) -> set[str]:
    extras, own = INSTALLS[install]
    command = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", "--quiet", "--no-header"]
    command += ["--no-annotate", f"--python-version={python}", "--python-platform=x86_64-manylinux_2_35"]
    command += [f"--constraint={SHARED.name}", f"--constraint={own.name}", *(f"--extra={extra}" for extra in extras)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"The {install} install does not resolve on Python {python}:\n{done.stderr}")
    return {pin.removesuffix("+cpu") for pin in pins_in(done.stdout)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true")
    write, shared = parser.parse_args().write, set()
    cases = list(itertools.product(INSTALLS, PYTHONS))
    with ThreadPoolExecutor(len(cases)) as threads:
        resolutions = list(threads.map(lambda case: resolve(*case), cases))
    for (install, python), resolved in zip(cases, resolutions, strict=True):
        needed = resolved - pins_in(INSTALLS[install][1].read_text())
        if not write and (unpinned := needed - pins_in(SHARED.read_text())):
            sys.exit(
                f"The {install} install on Python {python} has packages without a pin: "
                f"{', '.join(sorted(unpinned))}. Run scripts/pins.py --write."
            )
        shared |= needed
        print(f"The {install} install resolves on Python {python}: {len(resolved)} packages.")
    if write:
        names = [pin.partition("==")[0] for pin in shared]
        if split := sorted({name for name in names if names.count(name) > 1}):
            sys.exit(f"The installs disagree on {', '.join(split)}. Pin a version that suits all in {SHARED.name}.")
        comments = [line for line in SHARED.read_text().splitlines() if line.startswith("#")]
        SHARED.write_text("\n".join([*comments, *sorted(shared)]) + "\n")


if __name__ == "__main__":
    main()
