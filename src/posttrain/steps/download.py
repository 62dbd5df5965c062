"""These steps download or copy models and data into the store, so that no later edit can change a run."""

import json
import shutil
from pathlib import Path
from typing import Any

import httpx
from huggingface_hub import HfApi, HfFileSystem, hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

from posttrain.data import harbor, licences, toy
from posttrain.data.opening import full_suffix
from posttrain.data.read import NAMES, READABLE, format_of
from posttrain.sizing.dims import ADAPTER_CONFIG, is_model_file, model_files
from posttrain.utils.errors import InputError, StepError
from posttrain.utils.files import hash_file, link_or_copy, write_json, write_text
from posttrain.worker.context import Context, Result


def fetch_model(context: Context) -> Result:
    """Store a model or an adapter, from the Hub or from a folder."""
    settings, folder, about = context.settings, context.out / "model", {}
    if "hub" in settings:
        hub, revision = settings["hub"], settings["revision"]
        info = HfApi().model_info(hub, revision=revision)
        names = [file.rfilename for file in info.siblings or [] if is_model_file(file.rfilename)]
        about = {"licenses": licences.declared(info.card_data and info.card_data.to_dict())}
        for done, name in enumerate(names):
            context.progress(done, len(names), name)
            _download(hub, name, revision, context.work.scratch)
        folder.mkdir()
        for name in names:
            link_or_copy(context.work.scratch / name, folder / name)
    else:
        for done, (name, sha256) in enumerate(settings["files"].items()):
            context.progress(done, len(settings["files"]), name)
            _copy_checked(settings["paths"][name], sha256, folder / name)
    return {"files": len([*folder.iterdir()] if (folder / ADAPTER_CONFIG).exists() else model_files(folder))} | about


def fetch_data(context: Context) -> Result:
    """Store one source's files unchanged, as `part-N` in reading order. A Python file's imports keep their names."""
    settings = context.settings
    if "files" in settings:
        for index, ((name, sha256), path) in enumerate(zip(settings["files"].items(), settings["copies"], strict=True)):
            context.progress(index, len(settings["files"]), name)
            _copy_checked(path, sha256, context.out / part_name(index, name))
        write_json(context.out / NAMES, list(settings["files"]))
        return {"files": list(settings["files"])}
    if "harbor" in settings:
        with (packed := context.out / "part-00000.jsonl").open("wb") as file:
            file.writelines(harbor.as_lines(settings["harbor"]))
        if hash_file(packed) != settings["sha256"]:
            raise InputError(f"{settings['harbor']} changed after the run was planned. Start it again.")
        return {}
    if "path" in settings:
        _copy_checked(settings["path"], settings["sha256"], context.out / f"part-00000{settings['suffix']}")
        for name, sha256 in settings.get("imports", {}).items():
            _copy_checked(settings["paths"][name], sha256, context.out / name)
        return {}
    if "generated" in settings:
        lines = (json.dumps(row) + "\n" for row in toy.rows(settings["generated"]))
        write_text(context.out / "part-00000.jsonl", "".join(lines))
        return {}
    names = [settings["file"]] if "file" in settings else _split_files(settings, context.work.scratch)
    if unread := [name for name in names if not format_of(name)]:
        raise InputError(f"{settings['hub']} holds {unread[0]}, and posttrain reads {READABLE}.")
    for done, name in enumerate(names):
        context.progress(done, len(names), name)
        _download(settings["hub"], name, settings["revision"], context.work.scratch, "dataset")
    for index, name in enumerate(names):
        link_or_copy(context.work.scratch / name, context.out / part_name(index, name))
    write_json(context.out / NAMES, names)
    return {"files": names, "licenses": _licences(context, settings["hub"], settings["revision"])}


def _licences(context: Context, hub: str, revision: str) -> list[str]:
    try:
        card = HfApi().dataset_info(hub, revision=revision, timeout=30).card_data
    except Exception as error:  # The data is here, and the model card will warn of an unknown licence.
        context.warn(f"The Hub did not say what the licence of {hub} is ({type(error).__name__}). Give `license`.")
        return []
    return licences.declared(card and card.to_dict())


def part_name(index: int, name: str) -> str:
    return f"part-{index:05}{full_suffix(name)}"


def _split_files(settings: dict[str, Any], cache: Path) -> list[str]:
    """List the repository's files for a config and a split, by the rules of `datasets`."""
    import datasets

    hub, split = settings["hub"], settings["split"]
    try:
        builder = datasets.load_dataset_builder(
            hub, settings["config"], revision=settings["revision"], cache_dir=str(cache / ".cache")
        )
    except (ValueError, FileNotFoundError, RuntimeError) as error:
        raise InputError(f"{hub}: {error}") from None
    splits = {str(name): files for name, files in builder.config.data_files.items()}
    if split not in splits:
        raise InputError(f"{hub} has no split '{split}'. Choose from: {', '.join(splits)}.")
    return [HfFileSystem().resolve_path(url).path for url in splits[split]]


def _copy_checked(source: str, sha256: str, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    if hash_file(target) != sha256:
        raise InputError(f"{source} changed after the run was planned. Run again to use it as it is now.")


def _download(hub: str, name: str, revision: str, scratch: Path, kind: str = "model") -> None:
    """Download one file into the scratch folder, which survives an interruption."""
    try:
        hf_hub_download(hub, name, repo_type=kind, revision=revision, local_dir=scratch)
    except RemoteEntryNotFoundError:
        raise InputError(f"{hub} has no file '{name}'.") from None
    except (httpx.TransportError, LocalEntryNotFoundError) as error:
        cause = type(error.__cause__ if isinstance(error, LocalEntryNotFoundError) else error).__name__
        raise StepError(f"The download of {name} from {hub} broke off ({cause}). Files that are whole stay.") from None
