"""These commands try a data file outside a run: `data` and `score`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Argument, Option

from posttrain.cli import common
from posttrain.data.harbor import task_folders
from posttrain.data.read import find_files, unread_splits_note
from posttrain.launch import lookup
from posttrain.launch.runtime import open_runtime
from posttrain.recipe.common import HUB_ID, RowKind
from posttrain.recipe.load import load_rewards, load_sandbox, load_source
from posttrain.recipe.paths import paths_of
from posttrain.recipe.rewards import Judge, Reward
from posttrain.recipe.source import Source
from posttrain.recipe.stages import Stage
from posttrain.rewards.user_code import imported_files
from posttrain.sizing.dims import side_files
from posttrain.utils.errors import InputError, suggest


def data(
    file: Annotated[str, Argument(help="A data file, folder or glob.")],
    kind: Annotated[str | None, Option(help="sft, preference, prompts or feedback. Default: by row 1.")] = None,
    dump: Annotated[bool, Option("--dump", help="Prints the normalised rows as JSON Lines.")] = False,
    model: Annotated[str | None, Option(help="A folder or Hub id, whose tokenizer and template are used.")] = None,
    max_length: Annotated[int | None, Option(min=1, help="Drops longer rows. Needs --model.")] = None,
    reward: Annotated[list[str] | None, Option(help="Drops rows that no such reward can score. Repeatable.")] = None,
    max_dropped: Annotated[float, Option(min=0, max=1)] = Stage.model_fields["max_dropped"].default,
    encoding: Annotated[str | None, Option(help="As in windows-1250. Default: detected.")] = None,
    sheet: Annotated[str | None, Option(help="Of a workbook that has several.")] = None,
    repeated: common.SourceOption = None,
    site: common.SiteOption = None,
    workdir: common.WorkdirOption = None,
    account: common.AccountOption = None,
) -> None:
    """Show what a stage would make of a file: counts, lengths, drops, and a sample with its loss mask."""
    if kind not in (None, *get_args(RowKind)):
        raise InputError(f"There is no kind '{kind}'. {suggest(str(kind), get_args(RowKind))}")
    if max_length and not model:
        raise InputError("--max-length counts tokens, so it needs --model.")
    if reward and kind not in (None, "prompts"):
        raise InputError("--reward applies to --kind prompts only.")
    options = {"encoding": encoding, "sheet": sheet}
    named = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in options.items() if value]
    source, rewards = load_source(file, [*(repeated or []), *named]), load_rewards(reward) if reward else []
    reads, local = files_read(source, rewards), Path(model).resolve() if model and Path(model).is_dir() else None
    if local:
        reads += [str(local), *(str(path.resolve()) for path in side_files(local))]
    elif model and not HUB_ID.fullmatch(model):
        raise InputError(f"--model: {model!r} is neither a folder nor a Hub id.")
    request: dict[str, Any] = {"source": source.dump(), "kind": "prompts" if rewards else kind, "dump": dump}
    request |= {"model": str(local) if local else model, "max_length": max_length, "max_dropped": max_dropped}
    request |= {"rewards": [each.dump() for each in rewards]}
    if unread := unread_splits_note(source.path or "", source.split):
        print(unread, file=sys.stderr)
    runtime = open_runtime(lookup.open_site(site, workdir, account=account), names=["train"])
    runtime.exec_command("data", request, reads, online=bool(model and not local))


def score(
    file: Annotated[str, Argument(help="Rows with `completion` and the reward's own fields.")],
    reward: Annotated[
        list[str] | None, Option(help="A name, file.py:function, or a mapping as in a recipe. Repeatable.")
    ] = None,
    tool: Annotated[
        str | None, Option(help="`sandbox`, or its mapping. Checks the tasks, in place of replies.")
    ] = None,
    repeated: common.SourceOption = None,
    site: common.SiteOption = None,
    workdir: common.WorkdirOption = None,
    account: common.AccountOption = None,
) -> None:
    """Score replies as training would. Print a line for each row, with null where there is no verdict."""
    if bool(reward) == bool(tool):
        raise InputError("Give --reward to score replies, or --tool sandbox to check a set of tasks.")
    source, rewards = load_source(file, repeated or []), load_rewards(reward) if reward else []
    reads = files_read(source, rewards)
    runtime = open_runtime(lookup.open_site(site, workdir, account=account), names=["train"])
    if tool:
        request = {"source": source.dump(), "tool": load_sandbox(tool).dump()}
        runtime.exec_command("score-tasks", request, reads, sandboxes=True)
    runtime = runtime.with_secrets(each.key_variable for each in rewards if isinstance(each, Judge))
    runtime.exec_command("score", {"source": source.dump(), "rewards": [each.dump() for each in rewards]}, reads)


def files_read(source: Source, rewards: list[Reward]) -> list[str]:
    """List the files that an image must have bound, and refuse any that does not exist."""
    named = [(Path(path), mark.content) for reward in rewards for path, mark in paths_of(reward)]
    others = [path for path, content in named if content in ("file", "code")]
    others += [file for path, content in named if content == "code" for file in imported_files(path).values()]
    others += [Path(source.held_out)] if isinstance(source.held_out, str) else []
    if missing := [path for path in others if not path.is_file()]:
        raise InputError(f"The file {missing[0]} does not exist.")
    tasks = [Path(source.path)] if source.path and task_folders(source.path) else []
    paths = [*(tasks or find_files(source.path or "", source.split)), *others]
    return list({str(place) for path in paths for place in (path, path.resolve())})
