"""How long a step of 256 responses waits for an async judge on loopback, in TRL's convention and in verl's."""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Self

REWARDS = """
import asyncio

async def ask(text, port):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(text.encode())
    writer.write_eof()
    score = float(await reader.read())
    writer.close()
    return score

async def trl_judge(completions, port, **_):
    return await asyncio.gather(*(ask(text, port) for text in completions))

async def verl_judge(data_source, solution_str, ground_truth, extra_info, port):
    return await ask(solution_str, port)
"""


def write_rewards(folder: Path) -> Path:
    (folder / "judged.py").write_text(REWARDS)
    return folder / "judged.py"


class Judge:
    """A server that takes a fixed time for each response, and counts the requests that it has at once."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.loop = seconds, asyncio.new_event_loop()
        self.requests = self.in_flight = self.most_in_flight = 0
        self._awaited, self._free_requests, self._enough = 0, 0, asyncio.Event()

    def hold_until(self, in_flight: int, after: int) -> None:
        """Answers no request but the first `after` until so many have come at once, or half a minute has passed."""
        self._awaited, self._free_requests = in_flight, after

    def __enter__(self) -> Self:
        self.server = self.loop.run_until_complete(asyncio.start_server(self._answer, "127.0.0.1", 0, backlog=1024))
        self.port = self.server.sockets[0].getsockname()[1]
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.loop.call_soon_threadsafe(self.server.close)
        self.loop.call_soon_threadsafe(self.loop.stop)

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        text = await reader.read()
        self.requests += 1
        self.in_flight += 1
        if self.requests > self._free_requests:
            self.most_in_flight = max(self.most_in_flight, self.in_flight)
            self.loop.call_later(0 if self.in_flight >= self._awaited else 30, self._enough.set)
            await self._enough.wait()
        await asyncio.sleep(self.seconds)
        self.in_flight -= 1
        writer.write(b"%d" % (len(text) % 2))
        writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seconds", type=float, default=2, help="that the judge takes for each response")
    options = parser.parse_args()
    print("| Convention | Requests at once | Waiting for rewards, s | Sampling, s |\n|---|---|---|---|")
    for convention in ("trl", "verl"):
        with tempfile.TemporaryDirectory() as scratch, Judge(options.seconds) as judge:
            reward = f"{convention}_judge"
            settings = [f"reward={write_rewards(Path(scratch))}:{reward}", f"reward.args.{reward}.port={judge.port}"]
            # All 256 responses end in the same pass, so that sampling hides none of the wait.
            settings += ["data=arithmetic", "rollout.max_new_tokens=2", "sampler.max_rows=256", "eval.every=0"]
            settings += [
                f"model.name={options.model}",
                "train.steps=1",
                "logger.report=false",
                f"run.dir={scratch}/run",
            ]
            subprocess.run([sys.executable, "-m", "grpo_cli", "train", *settings], check=True, stdout=sys.stderr)
            step = json.loads(Path(scratch, "run", "metrics.jsonl").read_text())
        print(f"| {convention} | {judge.most_in_flight} | {step['time/grade']:.1f} | {step['time/sample']:.1f} |")


if __name__ == "__main__":
    main()
