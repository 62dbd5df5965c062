"""This is the `posttrain` command. It registers the subcommands, and turns errors into exit statuses."""

import sys
from typing import Annotated

from typer import Context, Exit, Option, Typer

from posttrain import __version__
from posttrain.cli.compare import compare, reproduce_run
from posttrain.cli.data import data, score
from posttrain.cli.generate import generate
from posttrain.cli.manage import cancel, clean, logs, report, status
from posttrain.cli.models import export, merge, upload, vectors
from posttrain.cli.run import evaluate, init, plan, run
from posttrain.cli.site import doctor, image_app
from posttrain.cli.use import chat, serve
from posttrain.launch.start import check_addresses
from posttrain.redaction.secrets import redact
from posttrain.redaction.streams import filter_command
from posttrain.utils.errors import DISK_FULL_ERRNOS, InputError, PosttrainError, disk_full_error

# These use no network, so a bad proxy must not stand in their way.
OFFLINE = (
    "init",
    "status",
    "logs",
    "cancel",
    "clean",
    "report",
    "compare",
    "merge",
    "export",
    "chat",
    "serve",
    "vectors",
)

app = Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
_RUN_COMMANDS = (init, plan, run, status, logs, cancel, clean, report, compare)
for command in (*_RUN_COMMANDS, merge, vectors, export, upload, chat, serve, generate, data, score, doctor):
    app.command()(command)
app.command("reproduce")(reproduce_run)
app.command("eval")(evaluate)
app.add_typer(image_app, name="image")


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise Exit


@app.callback()
def _root(
    context: Context, version: Annotated[bool, Option("--version", callback=_print_version, is_eager=True)] = False
) -> None:
    """Post-train a base model: SFT, DPO, GRPO, tool use and safety, with a gate after every stage."""
    if context.invoked_subcommand not in OFFLINE:
        check_addresses()


def main() -> None:
    filter_command()
    try:
        app(prog_name="posttrain")
    except PosttrainError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.status)
    except OSError as error:
        full = error.errno in DISK_FULL_ERRNOS
        shown = disk_full_error(error.filename or "the results", error.strerror) if full else error
        print(redact(f"Error: {shown}"), file=sys.stderr)
        bad_path = isinstance(error, PermissionError | FileNotFoundError | NotADirectoryError | FileExistsError)
        sys.exit(InputError.status if bad_path else PosttrainError.status)
