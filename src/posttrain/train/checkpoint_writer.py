"""This module writes a checkpoint while training goes on.

Training waits only while the ranks copy their tensors to main memory. `dcp.async_save` would copy a shard on every
replica, and would return before the checkpoint is hashed and renamed.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from threading import Thread
from typing import Any

import psutil
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from posttrain.distributed.mesh import COLLECTIVE_TIMEOUT, device, is_first_rank, mesh
from posttrain.model.read import own_part
from posttrain.train import checkpoints
from posttrain.train.checkpoints import TrainState

Key = tuple[str, ...]
"""These dictionary keys lead to a value in a checkpoint."""


class CheckpointWriter:
    """This writes one checkpoint at a time into a folder. Every rank makes one, and calls `start` on it."""

    def __init__(self, folder: Path, state: TrainState) -> None:
        self.folder, self.state = folder, state
        self._group = _background_group(dist.group.WORLD) if dist.is_initialized() else None
        self._thread: Thread | None = None
        self._error: Exception | None = None

    def start(self, update: int, good: bool, files: Mapping[str, bytes] = {}) -> None:
        """Wait for the previous checkpoint, copy the state, and begin to write it. Without room, write it now."""
        self.wait()
        partial = self.folder / checkpoints.PARTIAL
        if is_first_rank():
            checkpoints.remove_partial(self.folder)
            partial.mkdir(parents=True)
            torch.save(self.state.scheduler.state_dict(), partial / checkpoints.SCHEDULER)
            checkpoints.add_files(partial, files)
        tensors, copied = checkpoints.state_tensors(self.state.model, self.state.optimizer), self._has_room_to_copy()
        staged = stage(tensors, self._group, copied)
        # An interrupted process ends at once, and leaves only the partial folder.
        self._thread = Thread(target=self._write, args=(staged, update, good), name="checkpoint", daemon=True)
        self._thread.start()
        if not copied:
            self.wait()

    def wait(self) -> None:
        """Return once the checkpoint is complete, or raise what stopped it. One rank alone may call this."""
        if self._thread:
            self._thread.join()
        self.raise_if_failed()

    def raise_if_failed(self) -> None:
        if error := self._error:
            self._error = None
            raise error

    def _has_room_to_copy(self) -> bool:
        """On a CPU, the copy of the weights and moments must leave as much again for the next update."""
        size = 12 * sum(each.numel() for each in self.state.model.parameters() if each.requires_grad)
        return device().type == "cuda" or 2 * size < psutil.virtual_memory().available

    def _write(self, staged: dict[str, Any], update: int, good: bool) -> None:
        # To copy ahead, the writer would open the first GPU from this thread.
        writer = dcp.FileSystemWriter(self.folder / checkpoints.PARTIAL, per_thread_copy_ahead=0)
        try:
            with checkpoints.unwrapping_errors():
                dcp.save(staged, storage_writer=writer, process_group=self._group)
            staged.clear()
            checkpoints.complete(self.folder, update, good, self._group)
        except Exception as error:
            self._error = error


@cache
def _background_group(world: Any) -> Any:
    """Return a group of all ranks that training never uses, so that the two may order their collectives freely."""
    return dist.new_group(backend="gloo" if device().type == "cuda" else None, timeout=COLLECTIVE_TIMEOUT)


def stage(state: dict[str, Any], group: Any = None, copied: bool = True) -> dict[str, Any]:
    """Put in main memory the part of the state that this rank will write. Every rank must call this."""
    values = dict(_flattened(state))
    parts = {key: own_part(value) for key, value in values.items() if isinstance(value, Tensor)}
    held = {key: (offsets, own.nbytes) for key, (own, offsets) in parts.items()}
    assigned = _assign(checkpoints.on_every_rank(lambda: held, group))[mesh().rank]
    staged: dict[str, Any] = {}
    for key, value in values.items():
        if key in assigned or key not in parts:
            inner = staged
            for name in key[:-1]:
                inner = inner.setdefault(name, {})
            inner[key[-1]] = value.detach().to("cpu", copy=copied) if key in parts else copy.deepcopy(value)
    return staged


def _flattened(state: dict[str, Any], above: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name, value in state.items():
        yield from _flattened(value, (*above, name)) if isinstance(value, dict) else [((*above, name), value)]


def _assign(held: list[dict[Key, tuple[tuple[int, ...], int]]]) -> list[set[Key]]:
    """Give each shard to one of the ranks that hold it, so that replicas share the memory and the writing evenly."""
    holders = defaultdict(list)
    for rank, shards in enumerate(held):
        for key, (offsets, size) in shards.items():
            holders[size, key, offsets].append(rank)
    assigned, loads = [set[Key]() for _ in held], [0] * len(held)
    for (size, key, _), ranks in sorted(holders.items(), reverse=True):
        rank = min(ranks, key=loads.__getitem__)
        assigned[rank].add(key)
        loads[rank] += size
    return assigned
