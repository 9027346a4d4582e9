"""What a whole step of `grpo train algo=dapo reward=math` costs the trainer's process, with the model taken out.

An engine hands over ready responses at once. The model builds a GPU's inputs, and runs no layer. The loss's own
arithmetic, which a GPU would do, is counted. The reward's workers are processes of their own, and are not.
"""

import argparse
import gc
import itertools
import json
import random
import resource
import statistics
import string
import sys
import tempfile
import time
from array import array
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from measuring import PROMPT_TOKENS
from tokenizers import Tokenizer, decoders, pre_tokenizers, trainers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from grpo_cli.cli.app import run
from grpo_cli.commands import session
from grpo_cli.doctor.random_model import TINY, write_model
from grpo_cli.engines.stepped import Job, SteppedEngine
from grpo_cli.model import forward, loading
from grpo_cli.model.kernels.attention import VarlenLayout
from grpo_cli.reporting.recorder import Recorder

_DRAW = random.Random(0)
_WORDS = ["".join(_DRAW.choices(string.ascii_lowercase, k=_DRAW.randint(1, 7))) for _ in range(3000)]


def prose(words: int, draw: random.Random) -> str:
    """Words and sums, of which a tokenizer makes a token for about four characters."""
    return " ".join(draw.choice(_WORDS) if n % 12 else f"{draw.randrange(100)} + 7.\n" for n in range(1, words + 1))


def write_inputs(folder: Path, problems: int) -> Any:
    """A tiny model, and sums whose answer is 7. It gives the tokenizer."""
    draw, core = random.Random(0), Tokenizer(BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator(
        [prose(50_000, draw)], trainers.BpeTrainer(vocab_size=8000, initial_alphabet=alphabet, show_progress=False)
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|endoftext|>")
    write_model(folder / "model", replace(TINY, vocab_size=len(tokenizer)), torch.device("cpu"))
    tokenizer.save_pretrained(folder / "model")
    rows = ({"question": prose(PROMPT_TOKENS * 2 // 3, draw), "answer": "7"} for _ in range(problems))
    (folder / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tokenizer


class ReadyEngine(SteppedEngine):
    """Every group has right and wrong responses, so all that is sampled is trained on."""

    is_repeatable = True

    def __init__(self, tokenizer: Any, mean_length: int) -> None:
        super().__init__(max_rows=1024)
        draw, self.responses = random.Random(1), []
        for n in range(256):
            length = draw.randint(mean_length * 3 // 4, mean_length * 5 // 4)
            ids = tokenizer.encode(f"{prose(length, draw)} The answer is \\boxed{{{7 + n % 2}}}.<|endoftext|>")[
                -length:
            ]
            self.responses.append((array("i", ids), array("f", [-draw.random() / 4 for _ in ids])))

    def _step(self) -> None:
        for job in self.jobs:
            for place, sample in enumerate(job.samples):
                sample.ids, sample.logprobs = self.responses[(job.request.seed + place) % len(self.responses)]
                sample.finish = "stop"

    def _add(self, job: Job) -> None:
        """It keeps no queue."""

    def _drop(self, jobs: list[Job]) -> None:
        """It keeps no queue."""

    def update_weights(self, version: int) -> None:
        self.version = version

    def rest(self) -> None:
        """It holds no memory."""

    def close(self, failed: bool = False) -> None:
        self.loop.close()


def take_out_the_model(engine: ReadyEngine) -> None:
    def states(network: Any, ids: torch.Tensor, *_: Any) -> torch.Tensor:
        return network.decoder.layers[0].mlp.down_proj.lora_B["default"].weight[0, :1].expand(len(ids), 1)

    forward.hidden_states = states
    forward.chunked_logprobs = lambda hidden, *_: (hidden[:, 0], hidden[:, 0].detach())
    forward.chunked_fixed_logprobs = lambda hidden, *_: hidden[:, 0]
    loading.choose_path = lambda model, *_: model.use_layout(VarlenLayout)
    loading.reuse_host_memory = lambda _: None  # as on a GPU
    session.build_engine, session.check_adapter_reaches = lambda *_: engine, lambda *_: None


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(prompts: int, group_size: int, tokens: int, steps: int, settings: list[str]) -> dict[str, float]:
    """The first step warms up. A step ends when it is recorded."""
    ends, start_up = [], []
    record, begin = Recorder.step, Recorder.__init__
    Recorder.step = lambda self, progress, *rest: (
        record(self, progress, *rest),
        ends.append((time.process_time(), progress.num_tokens)),
    )
    Recorder.__init__ = lambda *arguments: (begin(*arguments), start_up.append(peak_mib()))[0]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        take_out_the_model(ReadyEngine(write_inputs(folder, 2 * prompts), tokens))
        task = [f"model.name={folder / 'model'}", f"data.train={folder / 'sums.jsonl'}", "data.chat_template=false"]
        sizes = [
            f"rollout.prompts={prompts}",
            f"rollout.group_size={group_size}",
            f"rollout.max_new_tokens={2 * tokens}",
        ]
        training = [f"train.steps={1 + steps}", "train.micro_batch_tokens=16384", "sampler=transformers"]
        output = ["eval.every=0", "logger.report=false", f"run.dir={folder / 'run'}"]
        if code := run(["train", "algo=dapo", "reward=math", *task, *sizes, *training, *output, *settings]):
            sys.exit(code)
        written = (folder / "run" / "samples" / "step-1.jsonl").stat().st_size
    each = [(end[0] - start[0], end[1] - start[1]) for start, end in itertools.pairwise(ends)]
    return {
        "step": round(statistics.median(1e6 * seconds / count for seconds, count in each), 3),
        "step_seconds": round(statistics.median(seconds for seconds, _ in each), 3),
        "step_tokens": each[0][1],
        "mib_above_start_up": round(peak_mib() - start_up[0]),
        "samples_mb": round(written / 1e6, 1),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", help="more settings for the run")
    parser.add_argument("--size", default="32x8x360", help="prompts x responses x mean tokens. DAPO's is 512x16x2000")
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    gc.freeze()  # as grpo does once it has imported torch
    torch.set_num_threads(1)  # idle threads spin, which would count
    print(json.dumps(measure(*map(int, options.size.split("x")), options.steps, options.settings)))
