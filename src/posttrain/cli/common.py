"""Several commands share these options and this output."""

import shlex
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from typer import Argument, Option

from posttrain.report.comparison import compare_run, comparison_tables
from posttrain.report.status import outcome_lines
from posttrain.report.tables import retrieval_table, scores_table
from posttrain.store.runs import Run
from posttrain.utils.errors import InputError

RecipeArgument = Annotated[str, Argument(metavar="RECIPE", help="A recipe file, or a shipped one such as tiny or 2b.")]
RunArgument = Annotated[
    str | None, Argument(metavar="RUN", help="A run's name, folder or recipe. Default: the latest.")
]
SiteOption = Annotated[
    str | None, Option("--site", envvar="POSTTRAIN_SITE", help="A site file or a shipped site. Default: detected.")
]
WorkdirOption = Annotated[Path | None, Option(envvar="POSTTRAIN_WORKDIR", help="Holds runs and results.")]
AccountOption = Annotated[
    str | None, Option(envvar=["POSTTRAIN_ACCOUNT", "SBATCH_ACCOUNT"], help="The account that Slurm bills.")
]
FlavorOption = Annotated[str | None, Option(help="rocm6, rocm7 or cpu, for all images. Default: the site's.")]
RegistryOption = Annotated[str | None, Option(envvar="POSTTRAIN_REGISTRY", help="HOST/PATH. Default: the site's.")]
SmokeOption = Annotated[bool, Option("--smoke", help="A few updates of every stage, at full length.")]
DevOption = Annotated[bool, Option("--dev", help="Binds this checkout's code over the image's.")]
OverrideOption = Annotated[list[str] | None, Option(metavar="STAGE", help="Goes on past this stage's failed gate.")]
ReasonOption = Annotated[str, Option(help="Why, recorded with the override.")]
SetOption = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Changes one setting. Repeatable.")]
# Make hands over SET as one word, which no shell has looked into.
SetsOption = Annotated[str, Option("--sets", hidden=True)]
SourceOption = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="A source's key, as in columns.prompt=q. Repeatable.")
]
UntilOption = Annotated[str | None, Option(metavar="STAGE", help="Stops after this stage and its gate.")]
RerunOption = Annotated[list[str] | None, Option(metavar="STAGE", help="Computes a stage or step again. Repeatable.")]
WaitOption = Annotated[bool, Option("--wait", help="Follows a Slurm run, and ends with its status.")]
VerboseOption = Annotated[bool, Option("--verbose", help="Shows every step and job.")]
JsonOption = Annotated[bool, Option("--json", help="Prints JSON.")]

output = Console(markup=False, highlight=False, emoji=False)
if not output.is_terminal:
    output.width = 160


def assignments(repeated: list[str] | None, joined: str) -> list[str]:
    try:
        return [*shlex.split(joined), *(repeated or [])]
    except ValueError as error:
        raise InputError(f"SET cannot be split into words: {error}.") from None


def print_results(run: Run, status: dict[str, Any]) -> None:
    if status["scores"] and not status["smoke"]:
        output.print(*filter(None, [scores_table(status), retrieval_table(status)]))
    if compared := compare_run(run):
        output.print(*comparison_tables(compared))
    for line in outcome_lines(status, bool(compared)):
        print(line)
