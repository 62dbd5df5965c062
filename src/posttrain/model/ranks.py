"""What the processes of one sharded step tell each other. With a single process, nothing."""

from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

T = TypeVar("T")
# The other ranks wait this long while the first loads or saves the whole model.
PATIENCE = timedelta(hours=1)


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def is_first() -> bool:
    """The first rank alone reads weights and writes files."""
    return rank() == 0


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    values = [value] * world_size()
    if dist.is_initialized():
        dist.all_gather_object(values, value)
    return values


def barrier() -> None:
    if dist.is_initialized():
        dist.barrier()
