"""This module finds, checks, completes and loads the checkpoints that training resumes from.

A checkpoint holds the trainable weights, the optimiser and the schedule, and is written atomically. With LoRA, the
trainable weights are the adapter's, which is added here too.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from peft import LoraConfig
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.fsdp import FSDPModule
from torch.nn import Linear

from posttrain.distributed.mesh import barrier, is_first_rank, mesh
from posttrain.model.experts import moe_blocks
from posttrain.model.load import Model
from posttrain.model.quantized import adapter_config
from posttrain.store.checkpoints import (
    CHECKPOINTS_WHILE_TRAINING,
    MODELS_FOLDER,
    STATES_FOLDER,
    checkpoint_name,
    checkpoints_in,
)
from posttrain.store.coordination import Notes
from posttrain.store.spec import FORMAT, check_format
from posttrain.train.context import TrainContext
from posttrain.utils.files import files_under, hash_files, read_json, remove, rename_durably, write_json

CONTENTS = "checkpoint.json"
SCHEDULER = "scheduler.pt"
PARTIAL = "partial"
"""A checkpoint has this name while it is written."""
T = TypeVar("T")

warnings.filterwarnings("ignore", "torch.distributed is disabled")


def _contents(checkpoint: Path) -> dict[str, Any] | None:
    """Return the checkpoint's list of contents, if every file is there at its size."""
    try:
        contents = read_json(checkpoint / CONTENTS)
        check_format(contents, checkpoint)
        whole = all((checkpoint / name).stat().st_size == size for name, size in contents["sizes"].items())
        return dict(contents) if whole and checkpoint.name == checkpoint_name(contents["step"]) else None
    except (FileNotFoundError, ValueError, KeyError):
        return None


def _is_intact(checkpoint: Path) -> bool:
    """Check every file against its hash, which reads the whole checkpoint."""
    contents = _contents(checkpoint)
    return contents is not None and _hashes_match(checkpoint, contents.get("sha256", {}))


def _hashes_match(folder: Path, hashes: dict[str, str]) -> bool:
    paths = [folder / name for name in hashes]
    return all(path.is_file() for path in paths) and list(hash_files(paths)) == list(hashes.values())


def record_kept_hashes(folder: Path, update: int, model: Path) -> None:
    """Record the hashes of a kept model. They lie beside its folder, which is for others to open."""
    paths = files_under(model)
    hashes = {str(path.relative_to(model)): sha256 for path, sha256 in zip(paths, hash_files(paths), strict=True)}
    Notes(folder).write_note(f"kept-{update}", hashes)


def find_damaged_kept(folder: Path, update: int) -> Path | None:
    """Find a damaged one among the models and states up to `update`, which training will not write again."""
    for own, kept in (*checkpoints_in(folder / MODELS_FOLDER).items(), *checkpoints_in(folder / STATES_FOLDER).items()):
        if own > update:
            continue
        hashes = Notes(folder).read_note(f"kept-{own}") or {}
        if not (_is_intact(kept) if kept.parent.name == STATES_FOLDER else _hashes_match(kept, hashes)):
            return kept
    return None


def latest(folder: Path) -> Path | None:
    """Find the newest intact checkpoint, and remove the broken or unfinished ones that are newer."""
    remove_partial(folder)
    for checkpoint in reversed(checkpoints_in(folder).values()):
        if _is_intact(checkpoint):
            return checkpoint
        print(f"Passing over the incomplete or damaged {checkpoint.name}.", flush=True)
        remove(checkpoint)
    return None


def update_of(checkpoint: Path) -> int:
    return int(read_json(checkpoint / CONTENTS)["step"])


def _healthy(folder: Path) -> list[Path]:
    """List the checkpoints that were saved while no health check failed, the newest first."""
    found = {checkpoint: _contents(checkpoint) for checkpoint in reversed(checkpoints_in(folder).values())}
    return [checkpoint for checkpoint, contents in found.items() if contents and contents.get("good", True)]


def last_good(folder: Path) -> Path | None:
    return next(filter(_is_intact, _healthy(folder)), None)


class TrainState(NamedTuple):
    model: Model
    optimizer: torch.optim.Optimizer
    scheduler: torch.optim.lr_scheduler.LRScheduler


def state_tensors(model: Model, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    # A pause or a failure can come between two micro-batches, when a layer may still hold its gathered weights.
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    weights = {name: each.detach() for name, each in model.named_parameters() if each.requires_grad}
    return {"model": weights, "optimizer": get_optimizer_state_dict(model, optimizer)}


@contextmanager
def unwrapping_errors() -> Iterator[None]:
    """Unwrap a rank's failure from torch's BaseException, which would pass every handler."""
    try:
        yield
    except dcp.CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from error


def remove_partial(folder: Path) -> None:
    remove(folder / PARTIAL)


def add_files(partial: Path, files: Mapping[str, bytes]) -> None:
    """Write the algorithm's own files into a checkpoint that is under way."""
    for name, content in files.items():
        (partial / name).write_bytes(content)


@contextmanager
def writing(folder: Path, update: int, good: bool) -> Iterator[Path]:
    """Give every rank a folder to write its part to, and then make the folder a checkpoint."""
    on_every_rank(lambda: remove_partial(folder) if is_first_rank() else None)
    with unwrapping_errors():
        yield folder / PARTIAL
    barrier()
    complete(folder, update, good)


def complete(folder: Path, update: int, good: bool, group: Any = None) -> None:
    """Hash the files that the ranks have written, name their folder as a checkpoint, and remove older ones."""
    partial = folder / PARTIAL
    paths = on_every_rank(lambda: files_under(partial) if is_first_rank() else [], group)[0]
    own = sorted(paths, key=lambda path: path.suffix)[mesh().rank :: mesh().size]
    shares = on_every_rank(lambda: dict(zip(own, hash_files(own), strict=True)), group)
    hashes = {str(path.relative_to(partial)): sha256 for share in shares for path, sha256 in share.items()}
    on_every_rank(lambda: _publish(folder, update, good, hashes) if is_first_rank() else None, group)


def _publish(folder: Path, update: int, good: bool, hashes: dict[str, str]) -> None:
    partial = folder / PARTIAL
    sizes = {name: (partial / name).stat().st_size for name in hashes}
    write_json(partial / CONTENTS, {"format": FORMAT, "step": update, "good": good, "sizes": sizes, "sha256": hashes})
    rename_durably(partial, folder / checkpoint_name(update))
    for old in set([*checkpoints_in(folder).values()][:-CHECKPOINTS_WHILE_TRAINING]) - set(_healthy(folder)[:1]):
        remove(old)


def on_every_rank(function: Callable[[], T], group: Any = None) -> list[T]:
    """Return every rank's result. One rank's failure is raised on all, since they would otherwise wait for it."""
    if not dist.is_initialized():
        return [function()]
    outcomes: list[Any] = [None] * mesh().size
    try:
        outcome: T | Exception = function()
    except Exception as error:
        outcome = error
    dist.all_gather_object(outcomes, outcome, group)
    if errors := [each for each in (outcome, *outcomes) if isinstance(each, Exception)]:
        raise errors[0]
    return outcomes


@unwrapping_errors()
def load(checkpoint: Path, state: TrainState) -> None:
    tensors = state_tensors(state.model, state.optimizer)
    dcp.load(tensors, checkpoint_id=checkpoint)
    set_optimizer_state_dict(state.model, state.optimizer, tensors["optimizer"])
    state.scheduler.load_state_dict(torch.load(checkpoint / SCHEDULER, weights_only=True))


@unwrapping_errors()
def load_fork(checkpoint: Path, model: Model, optimizer: torch.optim.Optimizer) -> None:
    """Load another stage's weights and moments, but keep this stage's rate, decay and betas."""
    tensors = state_tensors(model, optimizer)
    own = tensors["optimizer"].pop("param_groups")
    dcp.load(tensors, checkpoint_id=checkpoint)
    set_optimizer_state_dict(model, optimizer, tensors["optimizer"] | {"param_groups": own})


def lora_config(model: Model, context: TrainContext) -> LoraConfig | None:
    if (lora := context.stage.lora) is None:
        return None
    if context.adapter:
        return adapter_config(context.adapter, lora.dropout)
    # With the stop token's rows frozen, a base cannot learn to end its turn.
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    layers = [embedding] if head.weight is embedding.weight else [embedding, head]
    rows = {name: context.renderer.template_ids for name, module in model.named_modules() if module in layers}
    # In some mixtures, PEFT takes "all-linear" to mean the router and every expert too.
    linear = [name for name, module in model.named_modules() if isinstance(module, Linear) and module is not head]
    return LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=linear if moe_blocks(model) else "all-linear",
        trainable_token_indices=rows,
        task_type="CAUSAL_LM",
    )
