"""The commands and their options. Everything heavy is imported inside a command."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from grpo_cli.config.presets import GROUPS, presets
from grpo_cli.system.exiting import leave
from grpo_cli.system.streams import forgive_stderr

_PRESETS = "Presets, chosen as GROUP=NAME:\n\n" + "\n\n".join(f"{g}= {', '.join(presets(g))}" for g in GROUPS)
app = typer.Typer(
    help="Fine-tune a language model with reinforcement learning.\n\nTry: grpo train recipe=quickstart",
    epilog=_PRESETS,
    rich_markup_mode=None,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Presets and settings.")]
RunAndOverrides = Annotated[
    list[str] | None, typer.Argument(metavar="[RUN] [KEY=VALUE]...", help="A run folder; presets and settings.")
]
Files = Annotated[list[Path] | None, typer.Option("--config", help="A YAML file of settings. Repeatable.")]
Folders = Annotated[list[Path] | None, typer.Option("--config-dir", help="Your GROUP/NAME.yaml presets. Repeatable.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Check all that needs no weights, and print the plan.")]
Card = Annotated[
    str | None,
    typer.Option(metavar="NAME|GB", help="With --dry-run: plan the memory for this GPU, such as h100 or 24."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, on failure too.")]
Sweep = Annotated[bool, typer.Option("-m", "--multirun", help="Sweep over values with commas: seed=0,1,2.")]
Index = Annotated[int | None, typer.Option(min=0, help="Run one job of the sweep, counted from 0.")]
Nproc = Annotated[int, typer.Option(min=1, help="Ranks to start through torchrun, one per GPU.")]
Checkpoint = Annotated[
    str | None, typer.Option(metavar="last|best|N", help="Which of RUN's checkpoints. [default: last]")
]


@app.command(epilog=_PRESETS)
def train(
    overrides: Overrides = None,
    config: Files = None,
    config_dir: Folders = None,
    dry_run: DryRun = False,
    card: Card = None,
    as_json: Json = False,
    sweep: Sweep = False,
    index: Index = None,
    nproc: Nproc = 1,
) -> int:
    """Sample, score and update. Resumes where run.dir holds an unfinished run."""
    from grpo_cli.cli.dispatch import Invocation

    options = config or [], config_dir or [], dry_run, sweep, index, nproc
    return Invocation("train", overrides or [], *options, card=card).respond(as_json)


@app.command(epilog=_PRESETS)
def rollout(
    arguments: RunAndOverrides = None,
    checkpoint: Checkpoint = None,
    config: Files = None,
    config_dir: Folders = None,
    dry_run: DryRun = False,
    card: Card = None,
    as_json: Json = False,
    sweep: Sweep = False,
    index: Index = None,
    nproc: Nproc = 1,
) -> int:
    """Sample and score some groups, to see whether training can work."""
    from grpo_cli.cli.dispatch import Invocation

    options = config or [], config_dir or [], dry_run, sweep, index, nproc
    return Invocation("rollout", arguments or [], *options, checkpoint, card=card).respond(as_json)


@app.command("eval", epilog=_PRESETS)
def evaluate(
    arguments: RunAndOverrides = None,
    checkpoint: Checkpoint = None,
    completions: Annotated[Path | None, typer.Option(help="Grade this file's saved text, with no model.")] = None,
    min_accuracy: Annotated[float | None, typer.Option(min=0, max=1, help="Exit with 3 below this accuracy.")] = None,
    config: Files = None,
    config_dir: Folders = None,
    dry_run: DryRun = False,
    card: Card = None,
    as_json: Json = False,
    sweep: Sweep = False,
    index: Index = None,
    nproc: Nproc = 1,
) -> int:
    """Accuracy, pass@k and majority vote on data.eval, with intervals."""
    from grpo_cli.cli.dispatch import Invocation

    options = config or [], config_dir or [], dry_run, sweep, index, nproc
    return Invocation("eval", arguments or [], *options, checkpoint, completions, min_accuracy, card).respond(as_json)


@app.command()
def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")],
    to: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    merge: Annotated[bool, typer.Option("--merge", help="Write a whole model, not an adapter.")] = False,
    dtype: Annotated[Literal["float32", "bfloat16"], typer.Option(help="Of a merged model's weights.")] = "float32",
    checkpoint: Checkpoint = None,
    base: Annotated[
        str | None,
        typer.Option(metavar="DIR|ID", help="The run's base, if it has moved, or the full base of a quantised one."),
    ] = None,
    push: Annotated[str | None, typer.Option(metavar="OWNER/NAME", help="Upload it to the hub too.")] = None,
    public: Annotated[
        bool, typer.Option("--public", help="Make a new repository public, or push to one that is.")
    ] = False,
    as_json: Json = False,
) -> int:
    """Write a checkpoint as a PEFT adapter or a merged model."""
    from grpo_cli.cli import dispatch, outcome

    def work() -> dict[str, Any]:
        dispatch.check_push(push, public)
        result = dispatch.export(run, checkpoint, to, merge, dtype, base)
        return dispatch.pushed(result, push, public) if push else result

    return outcome.respond("export", work, as_json)


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, or a sweep's folder.")],
    to: Annotated[Path | None, typer.Option(metavar="FILE", help="[default: report.html in the run or sweep]")] = None,
    as_json: Json = False,
) -> int:
    """Compare runs in a table and one HTML page."""
    from grpo_cli.cli import dispatch, outcome

    return outcome.respond("report", lambda: dispatch.report(runs, to), as_json)


@app.command(epilog=_PRESETS)
def fetch(overrides: Overrides = None, config: Files = None, config_dir: Folders = None, as_json: Json = False) -> int:
    """Download the model and the data, for nodes without internet."""
    from grpo_cli.cli.dispatch import Invocation

    return Invocation("fetch", overrides or [], config or [], config_dir or []).respond(as_json)


@app.command()
def doctor(
    full: Annotated[bool, typer.Option("--full", help="Also run the longer checks and timings, in 8 minutes.")] = False,
    nproc: Annotated[int, typer.Option(min=1, help="With --full: also check NCCL and training on N GPUs.")] = 1,
    as_json: Json = False,
) -> int:
    """Check this machine, and say what to do about each fault."""
    from grpo_cli.cli import doctor

    return doctor.respond(full, nproc, as_json)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"grpo {version('grpo-cli')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


def run(arguments: Sequence[str]) -> int:
    """The exit code of one command line."""
    try:
        return app(list(arguments) or ["--help"], prog_name="grpo", standalone_mode=False) or 0
    except typer.TyperException as error:
        from grpo_cli.cli import outcome
        from grpo_cli.config.layers import setting_for_flag
        from grpo_cli.errors import UsageError

        flag = getattr(error, "option_name", "")
        setting = setting_for_flag(flag) if flag else None
        message = f"No such option: {flag}. {setting}" if setting else f"{error.format_message()}\nSee grpo --help."

        def refuse() -> outcome.Result:
            raise UsageError(message)

        return outcome.respond("", refuse, "--json" in arguments)


def main() -> None:
    forgive_stderr()
    leave(run(sys.argv[1:]))
