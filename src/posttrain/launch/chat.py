"""These functions start `posttrain chat` where the training libraries are, with the tools that it is to offer."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from posttrain.data.read import find_documents
from posttrain.launch.lookup import model_reads
from posttrain.launch.progress import warn
from posttrain.launch.runtime import open_runtime
from posttrain.recipe.load import load_tool
from posttrain.recipe.site import Site
from posttrain.recipe.tools import FunctionTool, McpTool, SandboxTool, Search, Tool
from posttrain.rewards.user_code import paths_to_bind
from posttrain.store.runs import Run
from posttrain.utils.errors import InputError

NO_SANDBOX = "A sandbox belongs to a task, so chat cannot offer it. `posttrain score FILE --tool sandbox` tries one."
WHAT_IT_IS = ("kind", "path", "function", "documents", "command", "url")


def tools_of(run: Run) -> list[Tool]:
    """Return the tools of a run's stages and tasks, also of those that have not run yet, each once."""
    recipe = run.read_lock().recipe
    owners = [*recipe["eval"]["tasks"].values(), *recipe["stages"].values()]
    written = [tool for owner in owners for tool in owner.get("tools", [])]
    distinct = {json.dumps([tool.get(key) for key in WHAT_IT_IS]): tool for tool in written}
    tools = [load_tool(json.dumps(tool, ensure_ascii=False)) for tool in distinct.values()]
    if not (usable := [tool for tool in tools if not isinstance(tool, SandboxTool)]):
        raise InputError(NO_SANDBOX if tools else f"The run '{run.name}' has no tools. Name one with --tool.")
    warn(NO_SANDBOX * (len(usable) < len(tools)))
    return usable


def _files(tool: Tool) -> list[str]:
    if isinstance(tool, SandboxTool):
        raise InputError(NO_SANDBOX)
    if isinstance(tool, Search):
        return [str(place) for path in find_documents(tool.documents) for place in (path, path.resolve())]
    if not isinstance(tool, FunctionTool):
        return []
    if not (path := Path(tool.path)).is_file():
        raise InputError(f"The tool's file {path} does not exist.")
    return [str(path), str(path.resolve()), *paths_to_bind(path)]


def start_chat(folder: Path, site: Site, options: dict[str, Any], tools: Sequence[Tool]) -> NoReturn:
    """Hand this terminal over to the chat. It has no rows, so a tool is offered whatever its `where` says."""
    reads = [*model_reads(folder), *(path for tool in tools for path in _files(tool))]
    offered = {"tools": [tool.dump(exclude_none=True, exclude={"where"}) for tool in tools]} if tools else {}
    servers = [tool for tool in tools if isinstance(tool, McpTool)]
    secrets = [name for server in servers for name in (server.token_env, *server.pass_env) if name]
    runtime = open_runtime(site, names=["train"]).with_secrets(secrets)
    runtime.exec_command("chat", options | offered | {"folder": str(folder)}, reads)


def ask(folder: Path, site: Site, options: dict[str, Any]) -> str:
    runtime, request = open_runtime(site, names=["train"]), json.dumps(options | {"folder": str(folder)})
    return runtime.query(["chat"], runtime.images.get("train"), request, model_reads(folder)).removesuffix("\n")
