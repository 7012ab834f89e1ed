"""The commands' names, arguments and exit codes. Their work is imported late, so that `--help` answers at once."""

import enum
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from halfstep.errors import InputError, RunError

FAILED, BAD_INPUT, CHECK_FAILED, STOPPED = 1, 2, 3, 4

app = typer.Typer(
    help="Train language models from one pip install. Start with `halfstep train`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
data_app = typer.Typer(help="Work with a run's data.", no_args_is_help=True)
app.add_typer(data_app, name="data")

RecipeWords = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[RECIPE] [key=value ...]",
        help="A shipped recipe or a YAML file (default: quickstart), then overrides.",
    ),
]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[key=value ...]", help="Such as run.device=cpu.")]
Model = Annotated[str, typer.Argument(metavar="MODEL", help="A run folder, a Hugging Face folder or a Hub id.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON alone on standard output.")]


class Dtype(enum.StrEnum):
    bf16 = "bf16"
    fp32 = "fp32"


@app.command()
def train(words: RecipeWords = None) -> None:
    """Train, or resume when run.dir holds a checkpoint."""
    from halfstep.cli import recipe_commands

    if not recipe_commands.train(words or []):
        raise typer.Exit(STOPPED)


@app.command()
def check(
    words: RecipeWords = None,
    gpus: Annotated[int, typer.Option(min=1, help="The number of devices to check for.")] = 1,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 3 if there is a warning.")] = False,
    json: Json = False,
) -> None:
    """Validate a recipe, and show where each value came from."""
    from halfstep.cli import recipe_commands

    if recipe_commands.check(words or [], gpus, json) and strict:
        raise typer.Exit(CHECK_FAILED)


@app.command()
def recipes() -> None:
    """List the recipes and the model presets."""
    from halfstep.cli import recipe_commands

    recipe_commands.list_recipes()


@data_app.command()
def prepare(words: RecipeWords = None) -> None:
    """Tokenize into the cache ahead of a run."""
    from halfstep.cli import recipe_commands

    recipe_commands.prepare(words or [])


@app.command("eval")
def evaluate(
    model: Model,
    data: Annotated[str, typer.Argument(metavar="DATA", help="A file, folder or glob.")],
    overrides: Overrides = None,
    json: Json = False,
) -> None:
    """Measure a model's token-mean loss."""
    from halfstep.cli import model_commands

    model_commands.evaluate(model, data, overrides or [], json)


@app.command()
def generate(
    model: Model,
    prompt: Annotated[str, typer.Option(help="The text to go on from.")],
    overrides: Overrides = None,
    max_tokens: Annotated[int, typer.Option(min=1, max=10**9, help="The most tokens to write.")] = 200,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.8,
) -> None:
    """Sample from a model. run.seed=N gives another sample."""
    from halfstep.cli import model_commands

    model_commands.generate(model, prompt, overrides or [], max_tokens, temperature)


@app.command()
def export(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run folder, or one of its checkpoints.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    dtype: Annotated[Dtype, typer.Option(help="The type of the stored weights.")] = Dtype.bf16,
) -> None:
    """Write a Hugging Face folder."""
    from halfstep.cli import model_commands

    model_commands.export(run, folder, dtype.value)


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN [RUN ...]", help="Run folders.")],
    out: Annotated[Path | None, typer.Option(help="Default: RUN/report.html, or ./report.html for several.")] = None,
) -> None:
    """Write one self-contained HTML page of curves."""
    from halfstep.cli import model_commands

    model_commands.report(runs, out)


def _interrupted(number: int, _: object) -> None:
    raise SystemExit(f"error: stopped by {signal.Signals(number).name} before the work was done.")


def main() -> None:
    # Training has handlers of its own, which save first.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, _interrupted)
    # OpenMP's threads spin while they wait, and so starve one another once a second process shares their cores.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    try:
        app(prog_name="halfstep")
    except (InputError, RunError, OSError) as error:
        from contextlib import redirect_stdout

        from halfstep.runs.progress import say

        with redirect_stdout(sys.stderr):
            say(f"error: {error}")
        sys.exit(BAD_INPUT if isinstance(error, InputError) else FAILED)
