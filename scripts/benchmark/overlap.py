"""The time that sampler.server.overlap saves, against a running `vllm serve`."""

import argparse
import tempfile
from pathlib import Path
from statistics import median

from measuring import Work, run_ours, write_questions

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--model", default=Work.model)
    parser.add_argument("--data", default="generated:arithmetic")
    parser.add_argument("--max-new-tokens", type=int, default=8)
    options = parser.parse_args()
    work = Work(options.model, max_new_tokens=options.max_new_tokens, steps=12)
    steps: dict[bool, list[dict[str, float]]] = {False: [], True: []}
    with tempfile.TemporaryDirectory() as temporary:
        data = write_questions(options.data, work.prompts, Path(temporary, "questions.jsonl"))
        for number, overlap in enumerate([False, True, True, False]):  # so that the server's warming up favours neither
            settings = "sampler=vllm_server", f"sampler.server.urls={options.url}", f"sampler.server.overlap={overlap}"
            # The first step's sampling and the last step's training have nothing to overlap with.
            steps[overlap] += run_ours(work, data, Path(temporary, str(number)), *settings).steps[1:-1]
    times = {overlap: median(step["step_time"] for step in steps[overlap]) for overlap in steps}
    for overlap, time in times.items():
        waiting = median(step["time/sample"] for step in steps[overlap])
        print(f"overlap={overlap}: {time:.2f} s a step, of which {waiting:.2f} s waiting for samples")
    print(f"Overlap saves {1 - times[True] / times[False]:.0%}.")
