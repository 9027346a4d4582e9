"""The time that sampler.server.overlap saves, against a running `vllm serve`."""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean

from measuring import Work, run_ours, write_questions

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--model", default=Work.model)
    parser.add_argument("--data", default="generated:arithmetic")
    parser.add_argument("--max-new-tokens", type=int, default=8)
    options, times = parser.parse_args(), []
    work = Work(options.model, max_new_tokens=options.max_new_tokens, steps=6)
    with tempfile.TemporaryDirectory() as temporary:
        data = write_questions(options.data, work.prompts, Path(temporary, "questions.jsonl"))
        for overlap in (False, True):
            settings = "sampler=vllm_server", f"sampler.server.urls={options.url}", f"sampler.server.overlap={overlap}"
            # The first step has nothing to overlap with.
            steps = run_ours(work, data, Path(temporary, str(overlap)), *settings).steps[1:]
            times.append(fmean(step["step_time"] for step in steps))
            waiting = fmean(step["time/sample"] for step in steps)
            print(f"overlap={overlap}: {times[-1]:.2f} s a step, of which {waiting:.2f} s waiting for samples")
    print(f"Overlap saves {1 - times[1] / times[0]:.0%}.")
