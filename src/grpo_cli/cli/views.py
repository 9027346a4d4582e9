"""Each command's result as plain text. Nothing here is read as terminal markup."""

import itertools
import json
import shlex
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from grpo_cli.config.levels import as_yaml
from grpo_cli.messages import counted, shorten
from grpo_cli.records import message_text, prompt_text
from grpo_cli.reporting.comparison import as_table, notes_on
from grpo_cli.reporting.console import basis_of
from grpo_cli.rewards.diagnosis import is_limit_too_low
from grpo_cli.runs import history
from grpo_cli.runs.folder import RunFolder
from grpo_cli.system import files

Lines = Iterator[str]
_SHOWN_GROUPS = 3
_FIGURES = {
    "reward": ("reward", ".3f"),
    "mean_length": ("mean length", ".1f"),
    "cut_off": ("cut off", ".0%"),
    "episodes/turns": ("turns", ".2f"),
    "tools/call_frequency": ("tool calls", ".2f"),
    "tools/failure_frequency": ("calls that failed", ".0%"),
}


def render(command: str, result: dict[str, Any]) -> str:
    if command == "import" and "yaml" in result:
        return result["yaml"].rstrip("\n")
    if "jobs" in result:
        return "\n".join(_sweep(command, result))
    if result.get("status") == "config":
        return as_yaml(result["config"], allow_unicode=(sys.stdout.encoding or "utf-8").lower() == "utf-8").rstrip("\n")
    if result.get("status") == "dry_run":
        return "\n".join(_plan(result))
    if result.get("status") not in ("finished", "below_min_accuracy"):
        return ""
    views = {
        "train": _train,
        "rollout": _rollout,
        "eval": _checkpoints if "checkpoints" in result else _eval,
        "export": _export,
        "push": lambda result: iter([f"Pushed to {result['pushed_to']}"]),
        "report": _report,
        "fetch": _fetch,
        "doctor": _doctor,
    }
    return "\n".join(views[command](result))


def _table(rows: list[list[str]]) -> Lines:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def _one_line(text: Any, limit: int = 100) -> str:
    return shorten(" ".join(str(text).split()), limit)


def _said(row: dict[str, Any]) -> list[str]:
    """A response on one line, or an episode with a line for each message."""
    if "messages" not in row:
        return [_one_line(row["completion"])]
    return [f"{message['role']}: {_one_line(message_text(message))}" for message in row["messages"]]


def _percent(value: float, interval: list[float]) -> str:
    return f"{value:.1%} [{interval[0]:.1%}, {interval[1]:.1%}]"


def _samples_of(summary: dict[str, Any]) -> str:
    """How many responses a problem has. Tasks may differ in that."""
    least, *more = sorted({part["samples"] for part in summary.get("tasks", {None: summary}).values()})
    return f"{least} to {more[-1]} responses" if more else counted(least, "response")


def _scores(summaries: dict[str, dict[str, Any]]) -> Lines:
    """Evaluations side by side: the whole, and then each task."""
    last, rows = list(summaries.values())[-1], [["", *summaries]]
    for name in last["intervals"]:
        if name != "pass@1":
            cells = [_percent(s[name], s["intervals"][name]) if name in s else "" for s in summaries.values()]
            rows.append([name.replace("_", " "), *cells])
    for name, (title, form) in _FIGURES.items():
        if all(summary.get(name) is not None for summary in summaries.values()):
            rows.append([title, *(f"{summary[name]:{form}}" for summary in summaries.values())])
    for label in last.get("rewards", {}) if len(last.get("rewards", {})) > 1 and "tasks" not in last else ():
        means = [summary.get("rewards", {}).get(label) for summary in summaries.values()]
        rows.append([f"reward {label}", *("" if mean is None else f"{mean:.3f}" for mean in means)])
    problems, *basis = basis_of(last)
    yield "; ".join([f"{problems}, {_samples_of(last)} each, with 95% intervals", *basis])
    yield from filter(None, _table(rows))
    if last.get("no_accuracy"):
        yield f"There is no accuracy. {last['no_accuracy']}"
    for task in last.get("tasks", {}):
        yield f"\nTask {task}"
        yield from _scores(
            {name: summary["tasks"][task] for name, summary in summaries.items() if task in summary.get("tasks", {})}
        )


def _first_responses(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [next(own) for _, own in itertools.groupby(rows, lambda row: row["group"])]


def _train(result: dict[str, Any]) -> Lines:
    folder, path = RunFolder(Path(result["run_dir"])), shlex.quote(result["run_dir"])
    evaluations = {name: result[f"eval_{name}"] for name in ("before", "after") if f"eval_{name}" in result}
    first, forked_at = min(history.evaluations(folder), default=0), history.forked_at(folder)
    if evaluations:  # a fork's first may not be of step 0
        titles = {"before": f"at step {first}" if first else "before", "after": "after"}
        yield from _scores({titles[name]: summary for name, summary in evaluations.items()})
    if len(evaluations) == 2:
        before, after = (_first_responses(history.verdicts_at(folder, step)) for step in (first, result["steps"]))
        pairs = list(zip(before, after, strict=False))
        for old, new in pairs[:: max(len(pairs) // _SHOWN_GROUPS, 1)][:_SHOWN_GROUPS]:
            yield f"\n{_one_line(prompt_text(new['prompt']))}"
            for name, row in ("before", old), ("after ", new):
                yield f"  {name} ({row['status'].replace('_', ' ')}): " + "\n    ".join(_said(row))
    inherited = f", {forked_at} of them before the fork" * bool(forked_at)
    yield f"\nTrained {counted(result['steps'], 'step')}{inherited}. The adapter is {result['checkpoint']}"
    if result["stopped_early"]:
        yield "It stopped early, since the evaluations showed no gain. --checkpoint best names the best one."
    if (folder.path / "report.html").exists():
        yield f"The report is {folder.path / 'report.html'}"
    if result["collapse"]:
        yield f"The last checkpoint is not the one to use. {result['collapse']}"
    best = " --checkpoint best" if result["collapse"] else ""
    yield f"Next:\n  grpo eval {path}{best} eval.samples=8\n  grpo export {path}{best} --to exported"


def _rollout(result: dict[str, Any]) -> Lines:
    samples = Path(result["run_dir"], "samples.jsonl")
    groups = [list(rows) for _, rows in itertools.groupby(files.read_rows(samples), lambda row: row["group"])]
    # Mixed groups first: they are what training learns from.
    for rows in sorted(groups, key=lambda rows: len({row["reward"] for row in rows}) < 2)[:_SHOWN_GROUPS]:
        yield _one_line(prompt_text(rows[0]["prompt"]), 300)
        if rows[0]["answer"] is not None:
            yield f"answer: {_one_line(rows[0]['answer'])}"
        table = [["  reward", "advantage", "verdict", "response"]]
        for row in rows:
            reward, advantage = ("-" if row[key] is None else f"{row[key]:+.2f}" for key in ("reward", "advantage"))
            verdict = row["status"].replace("_", " ") + (", cut off" if row["finish"] == "length" else "")
            first, *later = _said(row)
            table += [[f"  {reward}", advantage, verdict, first], *(["", "", "", line] for line in later)]
        yield from _table(table)
        yield ""
    if result["no_accuracy"]:
        yield f"There is no accuracy. {result['no_accuracy']}"
    else:
        rates = " ".join(f"{rate:.0%}" for rate in result["pass_rates"] if rate is not None)
        yield f"Pass rate per prompt: {rates}\nThe reward {result['decided_by']} decides what is correct."
    for task, own in result.get("tasks", {}).items():
        reward = "no reward" if own["reward"] is None else f"reward {own['reward']:.3f}"
        yield f"Task {task}: {own['problems']} groups, {own['shares']['mixed']:.0%} mixed; {reward}."
    shares = result["shares"]
    kinds = [name for name in ("all_wrong", "all_right", "mixed", "tied") if name != "tied" or shares[name]]
    yield f"Groups: {', '.join(f'{shares[name]:.0%} ' + name.replace('_', ' ') for name in kinds)}."
    advice = " Raise rollout.max_new_tokens." if is_limit_too_low(shares["cut_off"], result["accuracy"] or 0) else ""
    if "episodes/turns" in result:
        failed = f", of which {share:.0%} failed" if (share := result["tools/failure_frequency"]) else ""
        yield f"Episodes: {result['episodes/turns']:.2f} turns and {result['tools/call_frequency']:.2f} calls{failed}."
        advice = " Raise rollout.max_turns." if result["episodes/out_of_turns"] > 0.5 else advice
    if looped := sum("looped" in row for rows in groups for row in rows):
        advice = f" {looped} were ended in a loop, by rollout.max_repeats."
    yield f"Responses: {shares['cut_off']:.0%} cut off.{advice}"
    if shares["useful"] is not None and shares["useful"] < 0.2:
        data = "harder data" if shares["all_right"] > shares["all_wrong"] else "easier data or a stronger model"
        yield f"Few groups give a gradient, so there is little to learn from. Check the reward, or try {data}."
    elif shares["useful"] is not None:
        yield f"{shares['useful']:.0%} of groups give a gradient, so training can work."
    if shares["all_wrong"] == 1 and any(len({row["reward"] for row in rows}) > 1 for rows in groups):
        yield "Rewards vary but none is correct. Check reward.correct and reward.correct_at."
    yield f"Every response is in {samples}"


def _eval(result: dict[str, Any]) -> Lines:
    if "model" in result:
        yield f"{result['model']} with {result['adapter'] or 'no adapter'}"
    if "first_prompt" in result:
        yield f"The first prompt, as the model saw it:\n\n{shorten(result['first_prompt'], 2000)}\n"
    yield from _scores({"": result})
    if len(result["by_source"]) > 1:
        yield ""
        yield from _table(
            [
                [_one_line(source, 40), _percent(s["accuracy"], s["interval"]), f"{s['problems']} problems"]
                for source, s in result["by_source"].items()
            ]
        )
    if "episodes/turns" in result:
        rows = (row for row in files.read_rows(Path(result["run_dir"], "samples.jsonl")) if "messages" in row)
        for row in {row["status"]: row for row in rows}.values():
            yield f"\n{_one_line(prompt_text(row['prompt']))} ({row['status'].replace('_', ' ')})"
            yield from (f"  {line}" for line in _said(row))
        yield ""
    yield "Verdicts: " + ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in result["verdicts"].items())
    yield f"Every verdict is in {Path(result['run_dir'], 'samples.jsonl')}"


def _checkpoints(result: dict[str, Any]) -> Lines:
    """Several checkpoints' evaluations: a row for each step, and a column for each benchmark."""

    def cell(summary: dict[str, Any]) -> str:
        if summary["accuracy"] is not None:
            return _percent(summary["accuracy"], summary["intervals"]["accuracy"])
        return "-" if summary["reward"] is None else f"reward {summary['reward']:.3f}"

    by_step = {each["step"]: each.get("tasks") or {"accuracy": each} for each in result["checkpoints"]}
    last = by_step[max(by_step)] if by_step else {}
    yield f"{result['model']} with {counted(len(by_step), 'checkpoint')}; accuracies with 95% intervals"
    yield from _table([["step", *last], *([str(step), *map(cell, own.values())] for step, own in by_step.items())])
    for name, summary in last.items():
        title = f"{name}: " if "tasks" in result["checkpoints"][-1] else ""
        problems, *basis = basis_of(summary)
        yield "; ".join([f"{title}{problems}, {_samples_of(summary)} each", *basis])
        for reason in dict.fromkeys(filter(None, (own[name].get("no_accuracy") for own in by_step.values()))):
            yield f"  Where there is no accuracy: {reason}"
    yield f"Every verdict is in {Path(result['run_dir'], 'eval')}"
    if result.get("report"):
        yield f"The report is {result['report']}"


def _plan(result: dict[str, Any]) -> Lines:
    if "example" not in result["data"]:
        yield _source(result["data"])
        return
    for name, task in result.get("tasks", {}).items():
        epochs = f", {task['epochs']:,.2f} epochs" if task["epochs"] else ""
        is_drawn = task["weight"] and task["data"]["train"]
        yield f"Task {name}: " + (f"{task['share']:.0%} of the prompts{epochs}" if is_drawn else "only evaluated")
        yield _first_prompt(task)
        yield from _table(_task_rows(task))
        yield ""
    if "tasks" not in result:
        yield _first_prompt(result)
    config = result["config"]
    sizes = ", ".join(f"{size:g} {name}" for name, size in result["memory_gib"].items() if name != "total")
    rows = [] if "tasks" in result else _task_rows(result)
    rows += [
        ["Model", f"{config['model']['name']} on {result['device']}, sampled with {result['sampler']}"],
        ["Layers", result["adapter"]],
        ["Algorithm", config["algo"]["name"]],
        *([["Teacher", config["algo"]["teacher"]]] if "teacher" in config["algo"] else []),
        ["Batch", result["batch"]],
        ["Memory, GiB", f"about {sizes}; {result['memory_gib']['total']:g} at once, at most"],
    ]
    if result["gpu"]:
        rows.append(["GPU", result["gpu"]["summary"]])
    if result.get("resumes_from"):
        rows.append(["Resumes", f"from step {result['resumes_from']}"])
    yield from _table(rows)


def _source(data: dict[str, Any]) -> str:
    return f"{data['source']}: {data['problems']} problems, fingerprint {data['fingerprint']}"


def _first_prompt(task: dict[str, Any]) -> str:
    text = f"The first prompt, as the model sees it:\n\n{shorten(task['data']['example']['prompt'], 2000)}\n"
    for separator in task["episodes"]["between_turns"] if task.get("episodes") else ():
        text += f"\nAfter a message of the model's, it is answered like this:\n\n{separator}\n"
    return text


def _task_rows(task: dict[str, Any]) -> list[list[str]]:
    data, lengths, trial = task["data"], task["data"]["prompt_tokens"], task["reward"]
    left_out = ", ".join(f"{count} {reason.replace('_', ' ')}" for reason, count in data["left_out"].items())
    tried = f'{trial["reward"]} if the model writes "{_one_line(trial["response"])}"; parts: {trial["parts"]}'
    if trial["correct"] is False and data["example"]["answer"] is not None:
        tried += ". That does NOT count as correct: check the reward, unless it wants more than the bare answer"
    return [
        ["Its answer", _one_line(data["example"]["answer"])],
        ["Data", _source(data)],
        ["Split", f"{data['train']} to train on, {data['eval']} to evaluate, {data['overlap']} in both"],
        ["Left out", left_out or "nothing"],
        ["Columns", f"prompt: {data['prompt_column']}; answer: {data['answer_column'] or 'none'}"],
        ["Not read", _one_line(", ".join(data["unread"]), 400) or "nothing"],
        ["Prompt tokens", f"{lengths['min']} to {lengths['max']}, median {lengths['median']:g} (of {lengths['of']})"],
        ["Reward", tried if trial["parts"] else "none"],
        [
            "Correct",
            f"if the reward {trial['decided_by']} gives {trial['correct_at']:g} or more"
            if trial["decided_by"]
            else f"unknown. {trial['no_accuracy']}",
        ],
        *([["Episodes", task["episodes"]["summary"]]] if task.get("episodes") else []),
    ]


def _sweep(command: str, result: dict[str, Any]) -> Lines:
    rows = [["job", "status", "accuracy"]]
    for job in result["jobs"]:
        accuracy = (job.get("checkpoints") or [job.get("eval_after", job)])[-1].get("accuracy")
        rows.append([job["name"], job["status"], "" if accuracy is None else f"{accuracy:.1%}"])
    yield from _table(rows)
    has_steps = command == "train" or any("checkpoints" in job for job in result["jobs"])
    if has_steps and Path(result["run_dir"]).exists():
        yield f"Next:\n  grpo report {shlex.quote(result['run_dir'])}"


def _export(result: dict[str, Any]) -> Lines:
    written = "a merged model" if result["merged"] else "an adapter"
    yield f"Wrote {written} to {result['path']}, from {result['checkpoint']}"
    yield (
        f"It was loaded again as a check: its logits are within {result['logit_error']:.2g} of the trained model's, "
        f"and differ from the untrained one's by up to {result['logit_change']:.2g}."
    )
    for task, prompting in result.get("tasks", {None: result}).items():
        for name in ("system_prompt", "instruction", "prompt_template", "chat_template_kwargs"):
            if prompting[name]:
                on_task = f" on the task {task}" if task else ""
                yield f"It was trained{on_task} with this {name.replace('_', ' ')}: {prompting[name]}"
    if not result["chat_template"]:
        yield "It was trained with data.chat_template=false, so give it plain text. Its template only joins messages."
    if result["stop"]:
        strings = json.dumps(result["stop"], ensure_ascii=False)
        yield f"Its responses were ended at these strings. Send them to vLLM as `stop`: {strings}"
        yield "They are in generation_config.json, so transformers' generate needs tokenizer=."
    if "pushed_to" in result:
        yield f"Pushed to {result['pushed_to']}"
    yield f"Serve it with:\n  {result['serve']}"


def _report(result: dict[str, Any]) -> Lines:
    yield from _table(as_table(result["runs"]))
    for task, rows in result.get("tasks", {}).items():
        yield f"\nTask {task}"
        yield from _table(as_table(rows))
    yield from notes_on(result["runs"])
    yield f"The page is {result['report']}"


def _fetch(result: dict[str, Any]) -> Lines:
    yield f"Ready: {', '.join(result['fetched'])}"
    yield f"On a node without internet, set HF_HOME={shlex.quote(result['cache'])} HF_HUB_OFFLINE=1"


def _doctor(result: dict[str, Any]) -> Lines:
    """The checks were printed as they ended."""
    statuses = Counter(check["status"] for check in result["checks"])
    yield f"No check failed: {', '.join(f'{count} {status}' for status, count in statuses.items())}."
