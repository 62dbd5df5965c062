"""Run a merge from its checks to its output folder, which appears whole or not at all.

The output is written slice by slice, as safetensors or for Megatron, since the libraries want whole tensors.
"""

import json
import os
import pickle
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from posttrain.merge import arithmetic
from posttrain.merge.arithmetic import (
    Progress,
    ProgressMeter,
    Term,
    WeightedSum,
    as_bytes,
    locate_cached,
    read_slice,
    run_in_order,
)
from posttrain.merge.distributed import METADATA
from posttrain.merge.formats import (
    Checkpoint,
    carried_files,
    check_formats,
    check_tensors,
    check_tokenizers,
    first_few,
    open_model,
)
from posttrain.merge.lora import attach_adapter, is_tied, loaded_names, match_layout
from posttrain.merge.methods import METHODS, describe
from posttrain.merge.nf4 import Nf4Matrix
from posttrain.merge.selection import NUMBERED, Selected, coefficients
from posttrain.merge.tensors import DTYPES, Box, Piece, StoredTensor, slices
from posttrain.recipe.merge import MergeOptions
from posttrain.sizing.dims import INDEX, SINGLE, has_tokenizer
from posttrain.utils.errors import InputError
from posttrain.utils.files import staged_folder, write_json
from posttrain.utils.processes import keep_freed_memory

SHARD_BYTES = 5_000_000_000
FLUSH_BYTES = 1 << 26
DATA = "__0_0.distcp"


def write_safetensors(sums: list[WeightedSum], out: Path, meter: ProgressMeter) -> None:
    shards = _shards(sums)
    names = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    for name, shard in zip(names if len(shards) > 1 else [SINGLE], shards, strict=True):
        _write_shard(shard, out / name, meter)
    if len(shards) > 1:
        places = {total.name: name for name, shard in zip(names, shards, strict=True) for total in shard}
        size = sum(total.layout.nbytes for total in sums)
        write_json(out / INDEX, {"metadata": {"total_size": size}, "weight_map": places})


def _shards(sums: list[WeightedSum]) -> list[list[WeightedSum]]:
    shards: list[list[WeightedSum]] = [[]]
    size = 0
    for total in sums:
        if size and size + total.layout.nbytes > SHARD_BYTES:
            shards.append([])
            size = 0
        shards[-1].append(total)
        size += total.layout.nbytes
    # The widest types go first, so that each tensor is aligned.
    return [sorted(shard, key=lambda total: -total.layout.itemsize) for shard in shards]


def _header(sums: list[WeightedSum]) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for total in sums:
        start, end = end, end + total.layout.nbytes
        entries[total.name] = {"dtype": DTYPES[total.dtype][0], "shape": total.shape, "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _slice_jobs(sums: list[WeightedSum]) -> Iterator[Callable[[], torch.Tensor]]:
    for total in sums:
        total.prepare()
        yield from (partial(total.at, box) for box in total.boxes if all(box.sizes))


def _write_shard(sums: list[WeightedSum], path: Path, meter: ProgressMeter) -> None:
    with path.open("wb") as file:
        file.write(_header(sums))
        flushed = 0
        for values in run_in_order(_slice_jobs(sums)):
            meter.add(file.write(as_bytes(values)))
            if file.tell() - flushed > FLUSH_BYTES:
                # This starts the write-back now, so that the final fsync has little to wait for.
                os.posix_fadvise(file.fileno(), flushed, 0, os.POSIX_FADV_DONTNEED)
                flushed = file.tell()


def write_megatron(sums: list[WeightedSum], objects: dict[str, Piece], out: Path, meter: ProgressMeter) -> None:
    """Write the `torch_dist` format, one chunk for each slice. The pickled `objects` are copied unopened."""
    # These take a second to import, which other merges are spared.
    from torch.distributed.checkpoint import metadata as dcp
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    entries: dict[str, Any] = {}
    places = {}
    chunks = [(total, box) for total in sums for box in total.boxes]
    results = run_in_order(partial(total.at, box) for total, box in chunks)
    with (out / DATA).open("wb") as file:
        for values, (total, box) in zip(results, chunks, strict=True):
            start = file.tell()
            torch.save(values, file)
            places[dcp.MetadataIndex(total.name, box.offsets)] = _StorageInfo(DATA, start, file.tell() - start)
            if total.name not in entries:
                properties = dcp.TensorProperties(values.dtype)
                entries[total.name] = dcp.TensorStorageMetadata(properties, torch.Size(total.shape), [])
            entries[total.name].chunks.append(dcp.ChunkStorageMetadata(*map(torch.Size, box)))
            meter.add(values.nbytes)
        for name, piece in objects.items():
            start = file.tell()
            with piece.path.open("rb") as source:
                source.seek(piece.start)
                file.write(source.read(piece.length))
            entries[name] = dcp.BytesStorageMetadata()
            places[dcp.MetadataIndex(name)] = _StorageInfo(DATA, start, file.tell() - start)
    metadata = dcp.Metadata(entries, planner_data={}, storage_data=places, version="1.0.0")
    (out / METADATA).write_bytes(pickle.dumps(metadata))


TRACKER = "latest_checkpointed_iteration.txt"
TOKENIZER = re.compile(r"token|vocab|merges|chat_template|\.model$")


def _verify_duplicates(checkpoint: Checkpoint, pick: Selected, meter: ProgressMeter) -> None:
    """Raise InputError unless all copies of a checkpoint hold the same bytes."""
    for copy in map(open_model, pick.copies[1:]):
        ours, theirs = checkpoint.tensors, copy.tensors
        fault = f"The two copies of checkpoint {pick.step}, {checkpoint.folder} and {copy.folder}, differ in"
        kinds = [{(name, each.dtype, each.shape) for name, each in side.items()} for side in (ours, theirs)]
        if unlike := {name for name, *_ in kinds[0] ^ kinds[1]}:
            raise InputError(f"{fault} the name, type or shape of {first_few(unlike)}.")
        jobs = (
            partial(_compare, stored, theirs[name], box, f"{fault} {name}.")
            for name, stored in ours.items()
            for box in slices(stored.shape, arithmetic.SLICE)
        )
        for count in arithmetic.run_in_order(jobs):
            meter.add(count)


def _compare(ours: StoredTensor, theirs: StoredTensor, box: Box, fault: str) -> int:
    first, second = (read_slice(each, box).view(-1).view(torch.uint8) for each in (ours, theirs))
    if not torch.equal(first, second):
        raise InputError(fault)
    return first.nbytes


def merge(
    picks: list[Selected],
    options: MergeOptions,
    out: Path,
    anchor: Path | None = None,
    adapter: Path | None = None,
    like: Path | None = None,
    progress: Progress | None = None,
    in_nf4: Collection[str] = (),
) -> dict[str, Any]:
    """Merge `picks`, oldest first, and return a summary. `like` is a model folder that supplies what they lack.

    For a single model, the matrices that load under the names `in_nf4` are first rounded to NF4.
    """
    if options.takes_anchor(len(picks)) != bool(anchor) and (options.method != "slerp" or len(picks) < 3):
        two = " with two models" * (options.method == "slerp" and bool(anchor))
        raise InputError(f"The method {options.method} {'takes no' if anchor else 'needs an'} anchor{two}.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists already. Name a new folder, or remove it.")
    locate_cached.cache_clear()
    keep_freed_memory()
    steps = [pick.step for pick in picks if pick.step is not None]
    factors, anchor_factor = coefficients(options, len(picks), steps or None)
    inputs = [open_model(folder) for folder in (*filter(None, [anchor]), *(pick.copies[0] for pick in picks))]
    newest = inputs[-1]
    check_formats(inputs)
    megatron = newest.format == "megatron"
    if megatron and (adapter or like):
        raise InputError(f"{newest.folder} is Megatron's, so `adapter` and `like` do not apply. Convert it first.")
    if megatron and options.method in METHODS:
        raise InputError(f"{options.method} works on one layer at a time, and Megatron stacks them. Convert first.")
    layout = _layout_source(inputs, like)
    sums = _sums(inputs, [anchor_factor, *factors] if anchor else factors, layout)
    if method := METHODS.get(options.method):
        sums = {name: method(name, each.dtype, each.terms, options=options) for name, each in sums.items()}
    copies = [copy for pick in picks for copy in pick.copies[1:]]
    check_tokenizers([*(each.folder for each in (*inputs, layout)), *copies, *filter(None, [adapter])])
    newest_first = [pick.copies[0] for pick in reversed(picks)]
    files = _files_to_copy([*newest_first, *filter(None, [like, anchor])], layout, adapter)
    settings = files.get("config.json", out / "config.json").parent
    for name in loaded_names(sums, in_nf4):
        sums[name].read_base = Nf4Matrix(sums[name].terms[0].stored).at
    adapted = attach_adapter(adapter, sums, is_tied(settings)) if adapter else 0
    size = sum(total.layout.nbytes for total in sums.values())
    repeated = [(each, pick) for each, pick in zip(inputs[-len(picks) :], picks, strict=True) if pick.copies[1:]]
    compared = sum(stored.nbytes * len(pick.copies[1:]) for each, pick in repeated for stored in each.tensors.values())
    meter = ProgressMeter(progress, size + compared)
    with staged_folder(out, size) as folder:
        for checkpoint, pick in repeated:
            _verify_duplicates(checkpoint, pick, meter)
        if megatron:
            folder = _write_iteration(list(sums.values()), newest, picks[-1].step, folder, meter)
        else:
            write_safetensors(list(sums.values()), folder, meter)
        for name, path in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)
    return {
        "format": "megatron" if megatron else "safetensors",
        "method": options.method,
        "steps": steps or None,
        "factors": factors,
        "anchor_factor": anchor_factor,
        "tensors": len(sums),
        "bytes": size,
        "copied": sum(not total.layout.is_float for total in sums.values()),
        "carried": sum(
            layout is not newest and each.terms[-1].stored is layout.tensors[name] for name, each in sums.items()
        ),
        "adapted": adapted,
        "left_out": newest.contents.left_out,
        "identical": [pick.step for _, pick in repeated],
        "loadable": not megatron and "config.json" in files and has_tokenizer(out),
    } | ({"settings": describe(options)} if method else {})


def check_adapter(adapter: Path, model: Path) -> None:
    """Raise InputError if the adapter does not fit the model."""
    checkpoint = open_model(model)
    attach_adapter(adapter, _sums([checkpoint], [1], checkpoint), is_tied(model))


def _layout_source(inputs: list[Checkpoint], like: Path | None) -> Checkpoint:
    """Return the checkpoint whose tensor names and types the result gets."""
    if inputs[-1].format != "dcp":
        return inputs[-1]
    models = [open_model(like)] if like else [each for each in inputs if each.format == "safetensors"]
    if models and models[-1].format != "safetensors":
        raise InputError(f"`like` must be a model folder with safetensors files, and {like} is none.")
    return (models or inputs)[-1]


def _sums(inputs: list[Checkpoint], factors: list[float], layout: Checkpoint) -> dict[str, WeightedSum]:
    sums = {name: WeightedSum(name, stored.dtype, []) for name, stored in layout.tensors.items()}
    sharded = [each for each in inputs if each.format == "dcp"]
    for checkpoint, factor in zip(inputs, factors, strict=True):
        tensors = checkpoint.tensors
        if checkpoint.format != layout.format:
            check_tensors(checkpoint.folder, tensors, sharded[-1].folder, sharded[-1].tensors)
            tensors = match_layout(checkpoint, layout)
        check_tensors(checkpoint.folder, tensors, layout.folder, layout.tensors)
        for name, total in sums.items():
            total.terms.append(Term(checkpoint.folder, tensors[name], factor))
    return sums


def _files_to_copy(folders: list[Path], layout: Checkpoint, adapter: Path | None) -> dict[str, Path]:
    """Return the files to copy. The settings all come from one folder, and so do the tokenizer's files."""
    if layout.format == "megatron":
        return {str(path.relative_to(layout.folder)): path for path in carried_files(layout.folder, megatron=True)}
    settings = next((each for each in (layout.folder, *folders) if (each / "config.json").exists()), folders[0])
    # An adapter that was saved with a tokenizer was trained with that template.
    tokenizer = next(filter(has_tokenizer, filter(None, [adapter, *folders])), settings)
    files: dict[str, Path] = {}
    for folder, wanted in ((settings, False), (tokenizer, True)):
        named = {str(path.relative_to(folder)): path for path in carried_files(folder)}
        files |= {name: path for name, path in named.items() if bool(TOKENIZER.search(name)) == wanted}
    if (own := folders[0] / "generation_config.json").exists():
        files[own.name] = own
    return files


def _write_iteration(
    sums: list[WeightedSum], newest: Checkpoint, step: int | None, out: Path, meter: ProgressMeter
) -> Path:
    named = NUMBERED.fullmatch(newest.folder.name) or NUMBERED.fullmatch(newest.folder.resolve().name)
    iteration = step if step is not None else int(named[1]) if named else 1
    (folder := out / f"iter_{iteration:07}").mkdir()
    write_megatron(sums, newest.contents.objects, folder, meter)
    (out / TRACKER).write_text(str(iteration))
    return folder
