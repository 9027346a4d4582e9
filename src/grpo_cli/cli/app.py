"""The commands and their options. Everything heavy is imported inside a command."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from grpo_cli.config.presets import GROUPS, presets
from grpo_cli.messages import manual
from grpo_cli.system.exiting import leave
from grpo_cli.system.streams import forgive_stderr

_PRESETS = "\n\n".join(
    [
        "Presets, chosen as GROUP=NAME:",
        *(f"{group}= {', '.join(presets(group))}" for group in GROUPS),
        "model= also takes a hub id or a folder, data= a file, and reward= your own file.py:function. "
        "Any other setting is written as section.key=value, such as train.steps=50. This page lists them:",
        f"\b\n{manual('settings')}",
    ]
)
app = typer.Typer(
    help=(
        "Fine-tune a language model with reinforcement learning: it writes several responses to each prompt, a reward "
        "scores them, and it learns to write more like the better ones.\n\nTry: grpo train recipe=quickstart"
    ),
    epilog=_PRESETS,
    rich_markup_mode=None,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="KEY=VALUE", help="Presets and settings, such as algo=dapo train.steps=50."),
]
RunAndOverrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="RUN|KEY=VALUE", help="A training run's folder, to use its model; then presets and settings."
    ),
]
Files = Annotated[
    list[Path] | None, typer.Option("--config", metavar="FILE", help="A YAML file of settings. Repeatable.")
]
Folders = Annotated[
    list[Path] | None,
    typer.Option(
        "--config-dir",
        "-cd",
        metavar="DIR",
        help="A folder with presets and groups of your own, as GROUP/NAME.yaml. Repeatable.",
    ),
]
ConfigName = Annotated[
    str | None, typer.Option("--config-name", "-cn", metavar="NAME", help="Start from NAME.yaml in a --config-dir.")
]
Cfg = Annotated[
    Literal["job"] | None, typer.Option("--cfg", help="Print the resolved settings as YAML, and load nothing.")
]
DryRun = Annotated[
    bool,
    typer.Option("--dry-run", help="Check the data, the reward and the settings, and print the plan. No weights load."),
]
Card = Annotated[
    str | None,
    typer.Option(metavar="NAME|GB", help="With --dry-run: plan the memory for this GPU, such as h100 or 24."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result, or the error, as one JSON object.")]
Sweep = Annotated[
    bool, typer.Option("-m", "--multirun", help="Run every combination of values with commas, as in seed=0,1,2.")
]
Index = Annotated[
    int | None, typer.Option(min=0, metavar="N", help="With -m: run only this combination, counted from 0.")
]
Nproc = Annotated[int, typer.Option(min=1, metavar="N", help="The number of GPUs to use, with one process for each.")]
Public = Annotated[bool, typer.Option("--public", help="Make a new repository public, or push to one that is.")]
Checkpoint = Annotated[
    str | None, typer.Option(metavar="last|best|N", help="Which of RUN's checkpoints. [default: last]")
]


@app.command(epilog=_PRESETS)
def train(
    overrides: Overrides = None,
    from_checkpoint: Annotated[
        Path | None,
        typer.Option("--from", metavar="CHECKPOINT", help="Fork a run at RUN/checkpoints/step-N, with other settings."),
    ] = None,
    config: Files = None,
    config_dir: Folders = None,
    config_name: ConfigName = None,
    cfg: Cfg = None,
    dry_run: DryRun = False,
    card: Card = None,
    as_json: Json = False,
    sweep: Sweep = False,
    index: Index = None,
    nproc: Nproc = 1,
) -> int:
    """Train a model against a reward.

    Each step samples responses, scores them, and updates a LoRA adapter. Ctrl-C saves. To resume, run the same command
    with the same run.dir.
    """
    from grpo_cli.cli.dispatch import Invocation

    invocation = Invocation(
        "train",
        overrides or [],
        files=config or [],
        config_dirs=config_dir or [],
        config_name=config_name,
        cfg=cfg,
        dry_run=dry_run,
        card=card,
        sweep=sweep,
        index=index,
        nproc=nproc,
        from_checkpoint=from_checkpoint,
    )
    return invocation.respond(as_json)


@app.command(epilog=_PRESETS)
def rollout(
    arguments: RunAndOverrides = None,
    checkpoint: Checkpoint = None,
    config: Files = None,
    config_dir: Folders = None,
    config_name: ConfigName = None,
    cfg: Cfg = None,
    dry_run: DryRun = False,
    card: Card = None,
    as_json: Json = False,
    sweep: Sweep = False,
    index: Index = None,
    nproc: Nproc = 1,
) -> int:
    """Show some scored responses, without training.

    Run it before you train. A model learns from the prompts to which it gives both better and worse responses, and this
    shows how many of those there are.
    """
    from grpo_cli.cli.dispatch import Invocation

    invocation = Invocation(
        "rollout",
        arguments or [],
        files=config or [],
        config_dirs=config_dir or [],
        config_name=config_name,
        cfg=cfg,
        dry_run=dry_run,
        card=card,
        sweep=sweep,
        index=index,
        nproc=nproc,
        checkpoint=checkpoint,
    )
    return invocation.respond(as_json)


@app.command("eval", epilog=_PRESETS)
def evaluate(
    arguments: RunAndOverrides = None,
    checkpoint: Annotated[
        str | None, typer.Option(metavar="last|best|N|all", help="Which of RUN's checkpoints. [default: last]")
    ] = None,
    completions: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Grade the responses in this file, and load no model.")
    ] = None,
    min_accuracy: Annotated[
        float | None,
        typer.Option(min=0, max=1, metavar="SHARE", help="Exit with code 3 if the accuracy is below this."),
    ] = None,
    config: Files = None,
    config_dir: Folders = None,
    config_name: ConfigName = None,
    cfg: Cfg = None,
    dry_run: DryRun = False,
    card: Card = None,
    as_json: Json = False,
    sweep: Sweep = False,
    index: Index = None,
    nproc: Nproc = 1,
) -> int:
    """Measure a model's accuracy.

    With eval.samples=N it also gives pass@k, the chance that one of k responses is right, and the accuracy of a
    majority vote. Each figure has a 95% interval.
    """
    from grpo_cli.cli.dispatch import Invocation

    invocation = Invocation(
        "eval",
        arguments or [],
        files=config or [],
        config_dirs=config_dir or [],
        config_name=config_name,
        cfg=cfg,
        dry_run=dry_run,
        card=card,
        sweep=sweep,
        index=index,
        nproc=nproc,
        checkpoint=checkpoint,
        completions=completions,
        min_accuracy=min_accuracy,
    )
    return invocation.respond(as_json)


@app.command()
def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")],
    to: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    merge: Annotated[bool, typer.Option("--merge", help="Write a whole model, and not a PEFT adapter.")] = False,
    dtype: Annotated[
        Literal["float32", "bfloat16"], typer.Option(help="With --merge: the weights' number type.")
    ] = "float32",
    checkpoint: Checkpoint = None,
    base: Annotated[
        str | None,
        typer.Option(metavar="DIR|ID", help="The run's base, if it has moved, or the full base of a quantised one."),
    ] = None,
    push: Annotated[
        str | None, typer.Option(metavar="OWNER/NAME", help="Also upload it to this Hugging Face repository.")
    ] = None,
    public: Public = False,
    as_json: Json = False,
) -> int:
    """Write a trained model for vLLM or transformers to load."""
    from grpo_cli.cli import outcome, stored_runs

    def work() -> dict[str, Any]:
        stored_runs.check_push(push, public)
        result = stored_runs.export(run, checkpoint, to, merge, dtype, base)
        return result | stored_runs.push(to, push, public) if push else result

    return outcome.respond("export", work, as_json)


@app.command()
def push(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder that `grpo export` has written.")],
    repository: Annotated[str, typer.Argument(metavar="OWNER/NAME", help="A repository on the Hugging Face hub.")],
    public: Public = False,
    as_json: Json = False,
) -> int:
    """Upload an export, as `export --push` does."""
    from grpo_cli.cli import outcome, stored_runs

    def work() -> dict[str, Any]:
        stored_runs.check_push(repository, public)
        return stored_runs.push(folder, repository, public)

    return outcome.respond("push", work, as_json)


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN", help="Run folders, or a sweep's folder.")],
    to: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The page to write. [default: report.html in RUN]")
    ] = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="LABEL|RUN", help="The row to compare the others with. [default: the first]")
    ] = None,
    as_json: Json = False,
) -> int:
    """Compare runs in a table and one HTML page."""
    from grpo_cli.cli import outcome, stored_runs

    return outcome.respond("report", lambda: stored_runs.report(runs, to, baseline), as_json)


@app.command("import")
def import_(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A verl script, or a TRL recipe, script or notebook.")],
    as_json: Json = False,
) -> int:
    """Print a verl script or a TRL recipe as a config of ours.

    The file is read and never run. What has no equivalent is listed in comments.
    """
    from grpo_cli.cli import outcome
    from grpo_cli.importing.recipe import import_recipe

    return outcome.respond("import", lambda: import_recipe(file), as_json)


@app.command(epilog=_PRESETS)
def fetch(
    overrides: Overrides = None,
    config: Files = None,
    config_dir: Folders = None,
    config_name: ConfigName = None,
    as_json: Json = False,
) -> int:
    """Download the model and the data, for nodes without internet."""
    from grpo_cli.cli.dispatch import Invocation

    return Invocation("fetch", overrides or [], config or [], config_dir or [], config_name=config_name).respond(
        as_json
    )


@app.command()
def doctor(
    full: Annotated[bool, typer.Option("--full", help="Also run the longer checks and timings.")] = False,
    nproc: Annotated[
        int, typer.Option(min=1, metavar="N", help="With --full: also check NCCL and training on N GPUs.")
    ] = 1,
    seconds: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Skip the checks that have not ended after this long.")
    ] = None,
    as_json: Json = False,
) -> int:
    """Check this machine, and say what to do about each fault."""
    from grpo_cli.cli import doctor

    return doctor.respond(full, nproc, seconds, as_json)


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
        from grpo_cli.config.advice import setting_for_flag
        from grpo_cli.errors import UsageError

        flag = getattr(error, "option_name", "")
        setting = setting_for_flag(flag) if flag else None
        command = getattr(getattr(error, "ctx", None), "command_path", "grpo")
        message = f"{error.format_message()}\nSee {command} --help."
        if setting:
            message = f"No such option: {flag}. {setting}"

        def refuse() -> outcome.Result:
            raise UsageError(message)

        return outcome.respond("", refuse, "--json" in arguments)


def main() -> None:
    forgive_stderr()
    leave(run(sys.argv[1:]))
