"""These commands put a model to use: `chat` and `serve`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from posttrain.cli import common
from posttrain.launch import lookup
from posttrain.launch.chat import start_chat, tools_of
from posttrain.launch.serve import ServerOptions, ensure_key, serve_here, serve_in_job
from posttrain.recipe.common import validate_duration
from posttrain.recipe.load import load_tool
from posttrain.sizing.dims import model_files
from posttrain.utils.errors import InputError
from posttrain.utils.files import expand_home
from posttrain.utils.servers import LOOPBACK

ModelArgument = Annotated[str, Argument(help="A model folder, a run for its latest model, or RUN:STAGE.")]


def chat(
    model: ModelArgument,
    prompt: Annotated[str | None, Option(help="Asks this alone. Otherwise each line of input is a turn.")] = None,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    thinking: Annotated[bool, Option("--thinking", help="Lets the model reason first.")] = False,
    tools: Annotated[bool, Option("--tools", help="Offers the tools of the run's stages and tasks.")] = False,
    tool: Annotated[list[str] | None, Option(help="Offers a tool, written as in a recipe. Repeatable.")] = None,
    max_new_tokens: Annotated[int, Option(min=1)] = 512,
    temperature: Annotated[float, Option(min=0, help="0 is greedy.")] = 0,
    site: common.SiteOption = None,
    workdir: common.WorkdirOption = None,
    account: common.AccountOption = None,
) -> None:
    """Talk to a model."""
    folder, run = lookup.find_model_folder(model, where := lookup.open_site(site, workdir, account=account))
    if tools and not run:
        raise InputError("--tools takes the tools of a run, and this is a folder. Name each with --tool.")
    offered = [*(tools_of(run) if tools and run else []), *map(load_tool, tool or [])]
    options = {"prompt": prompt, "system": system, "thinking": thinking, "temperature": temperature}
    start_chat(folder, where, options | {"max_new_tokens": max_new_tokens}, offered)


def serve(
    model: ModelArgument,
    host: Annotated[str, Option(help="The address to listen on. 0.0.0.0 lets other machines in.")] = LOOPBACK,
    port: Annotated[int | None, Option(min=0, max=65535, help="0 is any. Default: 8000, or 0 in a job.")] = None,
    key_file: Annotated[Path | None, Option(metavar="FILE", help="Holds the API key, or gets a new one.")] = None,
    name: Annotated[str | None, Option(help="What clients call the model. Default: the run's or folder's.")] = None,
    engine: Annotated[str | None, Option(help="vllm or transformers. Default: as for evaluation.")] = None,
    thinking: Annotated[bool, Option("--thinking", help="Reasons unless a request says otherwise.")] = False,
    max_length: Annotated[int | None, Option(min=16, help="Default: the model's context, as far as it fits.")] = None,
    devices: Annotated[int, Option(min=1, help="The GPUs that vLLM divides the model between.")] = 1,
    time: Annotated[str, Option(help="The time limit of the Slurm job.")] = "2h",
    here: Annotated[bool, Option("--here", help="Serves on this machine, and not in a job.")] = False,
    site: common.SiteOption = None,
    workdir: common.WorkdirOption = None,
    account: common.AccountOption = None,
    flavor: common.FlavorOption = None,
) -> None:
    """Give a model an OpenAI-compatible address, until Ctrl-C."""
    folder, run = lookup.find_model_folder(model, where := lookup.open_site(site, workdir, None, account, flavor))
    model_files(folder)
    try:
        validate_duration(time)
    except ValueError as error:
        raise InputError(f"--time: {error}.") from None
    if not host.strip():
        raise InputError("--host is empty. Give 0.0.0.0 if other machines are to be let in.")
    ensure_key(key := expand_home(key_file).resolve() if key_file else Path(where.workdir, "serve", "key"))
    name = name or (run.name if run else expand_home(model).absolute().name)
    in_job = bool(where.cluster) and not here
    port = port if port is not None else 0 if in_job else 8000  # On a shared node, another user may hold any port.
    options = ServerOptions(name, host, port, key, engine, thinking, max_length, devices)
    if in_job:
        serve_in_job(folder, where, options, time)
    serve_here(folder, where, options)
