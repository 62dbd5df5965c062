"""These commands work on models: `merge`, `vectors`, `export` and `upload`."""

import json
import math
import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import ValidationError
from typer import Argument, Option

from posttrain import api
from posttrain.cli import common
from posttrain.data.licences import README
from posttrain.launch import lookup, publish
from posttrain.launch.progress import console, warn
from posttrain.launch.publish import ExportedModel
from posttrain.launch.runtime import ProcessCommand, open_runtime
from posttrain.merge.formats import checkpoint_files, read_adapter_config
from posttrain.merge.selection import select_checkpoints
from posttrain.recipe.merge import MergeOptions
from posttrain.report.card import is_smoke, read_warnings
from posttrain.sizing.dims import model_files
from posttrain.utils.errors import InputError
from posttrain.utils.files import expand_home


def merge(
    checkpoints: Annotated[
        list[Path], Argument(metavar="CHECKPOINT...", help="Oldest first. With --steps or --last, trees of them.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="A new folder for the result.")],
    steps: Annotated[str | None, Option(metavar="FIRST:LAST:EVERY", help="Takes these updates from the trees.")] = None,
    last: Annotated[int | None, Option(metavar="N", help="Takes the newest N from the trees.")] = None,
    every: Annotated[int | None, Option(metavar="N", help="With --last, the updates between them.")] = None,
    weights: Annotated[str, Option(help="uniform, linear, cosine, 1-sqrt, or numbers such as 1,2,3.")] = "uniform",
    method: Annotated[str, Option(help="average, interpolate, slerp, task_arithmetic, ties or dare_ties.")] = "average",
    anchor: Annotated[Path | None, Option(metavar="DIR", help="The model that all but average start from.")] = None,
    scale: Annotated[float | None, Option(help="How far they move from it. Default: 0.5 or 1.")] = None,
    density: Annotated[float | None, Option(help="The share that ties and dare_ties keep. Default: 0.5.")] = None,
    seed: Annotated[int | None, Option(help="The seed of dare_ties. Default: 0.")] = None,
    adapter: Annotated[Path | None, Option(metavar="DIR", help="A LoRA adapter to fold into the result.")] = None,
    like: Annotated[Path | None, Option(metavar="DIR", help="A model whose layout FSDP2's checkpoints get.")] = None,
    as_json: common.JsonOption = False,
    site: common.SiteOption = None,
    workdir: common.WorkdirOption = None,
    account: common.AccountOption = None,
) -> None:
    """Average checkpoints, merge models, or fold in an adapter."""
    how = {"weights": _weights(weights), "method": method, "scale": scale, "density": density, "seed": seed}
    blend = _merge_options(steps=steps, last=last, every=every, **how)
    chosen, out = select_checkpoints(list(map(_absolute, checkpoints)), blend), _absolute(out)
    given = {"anchor": anchor, "adapter": adapter, "like": like}
    others = {role: _absolute(path) for role, path in given.items() if path}
    picks = [(pick.step, pick.copies) for pick in chosen]
    request = {"picks": picks, "blend": blend.dump(exclude_none=True), "out": out, "others": others, "as_json": as_json}
    runtime = open_runtime(lookup.open_site(site, workdir, account=account), names=["train"])
    reads = _reads([*(copy for pick in chosen for copy in pick.copies), *others.values()]) if runtime.images else []
    ready = runtime.writing_beside(out).command([json.dumps(request, default=str)], runtime.images.get("train"), reads)
    words = [f"{word}.merge_command" if word == "posttrain.steps" else word for word in ready.arguments]
    ProcessCommand(words, ready.env).exec()


def _absolute(path: Path) -> Path:
    return expand_home(path).absolute()


def _weights(text: str) -> str | list[float]:
    try:
        numbers = list(map(float, text.strip("[] ").replace(",", " ").split()))
    except ValueError:
        return text
    return numbers if all(map(math.isfinite, numbers)) else text


def _merge_options(**options: Any) -> MergeOptions:
    try:
        return MergeOptions(**options)
    except ValidationError as error:
        first = error.errors()[0]
        option = f"--{first['loc'][0]}: " if first["loc"] else ""
        raise InputError(f"{option}{first['msg'].removeprefix('Value error, ').rstrip('.')}.") from None


def _reads(folders: list[Path]) -> list[str]:
    """List what an image must have bound. In the Hub's cache, each file is a link to elsewhere."""
    links = [path for folder in folders for path in checkpoint_files(folder) if path.is_symlink()]
    return list(map(str, {*folders, *(path.resolve() for path in (*folders, *links))}))


def vectors(
    adapters: Annotated[list[Path], Argument(metavar="ADAPTER...", help="Folders of PEFT LoRA adapters.")],
    out: Annotated[Path, Option(metavar="DIR", help="Gets a file with the name of each adapter's folder.")],
    rank: Annotated[int, Option(min=1, max=256, help="The directions of each projection.")] = 16,
    layers: Annotated[int | None, Option(min=1, max=1024, help="Default: up to the last that is adapted.")] = None,
    site: common.SiteOption = None,
    workdir: common.WorkdirOption = None,
    account: common.AccountOption = None,
) -> None:
    """Turn LoRA adapters into the vectors from which a model can learn to describe them."""
    folders, out = list(dict.fromkeys(Path(os.path.normpath(_absolute(each))) for each in adapters)), _absolute(out)
    for folder in folders:
        read_adapter_config(folder)
    runtime = open_runtime(lookup.open_site(site, workdir, account=account), names=["train"])
    request = {"adapters": _distinct_names(folders), "out": str(out), "rank": rank, "layers": layers}
    runtime.writing_beside(out / "file").run_command("vectors", request, _reads(folders) if runtime.images else [])


def _distinct_names(folders: list[Path]) -> dict[str, str]:
    """Folders of one name, such as two runs' `model`, are told apart by the folders above them."""
    for depth in range(1, max(len(folder.parts) for folder in folders)):
        if len(named := {"-".join(folder.parts[1:][-depth:]): str(folder) for folder in folders}) == len(folders):
            return named
    raise InputError("Two of the adapters would get the same file name. Rename one.")


def export(
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder.")],
    run: common.RunArgument = None,
    format: Annotated[str, Option(help="safetensors, or gguf for llama.cpp.")] = "safetensors",
    llama_cpp: Annotated[
        Path | None, Option(metavar="DIR", help="A checkout of llama.cpp. Default: $LLAMA_CPP.")
    ] = None,
    site: common.SiteOption = None,
    workdir: common.WorkdirOption = None,
    account: common.AccountOption = None,
) -> None:
    """Copy a run's exported model, with its card, out of the work folder."""
    found = api.open_run(run, site=site, workdir=workdir, account=account)
    print(f"Model: {found.export(out, format=format, llama_cpp=llama_cpp)}")


def upload(
    model: Annotated[str, Argument(metavar="RUN|FOLDER", help="A run's name, folder or recipe, or a model folder.")],
    repository: Annotated[str, Argument(metavar="OWNER/NAME", help="Created if it does not exist.")],
    public: Annotated[bool, Option("--public", help="Lets everyone see it. By default it is private.")] = False,
    site: common.SiteOption = None,
    workdir: common.WorkdirOption = None,
    account: common.AccountOption = None,
) -> None:
    """Upload an exported model to the Hugging Face Hub, in one commit."""
    publish.check_repository_name(repository)
    if not model:
        raise InputError("Name the run or the model folder to upload.")
    folder = expand_home(model)
    is_folder = "/" in model or (folder / "config.json").is_file()
    is_run = (folder / "run.lock").is_file() or folder.is_file() or not is_folder
    exported = ExportedModel.of(lookup.find_run(model, site, workdir, account)) if is_run else None
    folder = exported.folder if exported else folder
    if is_smoke(folder):
        raise InputError(f"{model} comes from a smoke run, whose model means nothing. Run it without --smoke first.")
    files = _verified_files(exported) if exported else _model_and_card(folder)
    warn(*(exported.warnings if exported else read_warnings(folder)))
    address, removed = publish.upload(files, repository, public)
    for name in removed:
        console.print(f"Removed {name}, which an earlier upload had left.")
    print(f"Uploaded {len(files)} files to the {'public' if public else 'private'} repository {repository}: {address}")


def _verified_files(exported: ExportedModel) -> list[Path]:
    for name in exported.hashes:
        console.print(f"Checking {name}")
        exported.verify(name)
    return [exported.folder / name for name in exported.hashes]


def _model_and_card(folder: Path) -> list[Path]:
    files = [*model_files(folder), *filter(Path.is_file, [folder / README])]
    if folder / README not in files:
        console.print(f"Warning: {folder} has no model card, so nothing tells of its licences.", style="yellow")
    if others := sorted(path.name for path in folder.iterdir() if path not in files):
        console.print(f"Left out, as no part of the model: {', '.join(others)}")
    return files
