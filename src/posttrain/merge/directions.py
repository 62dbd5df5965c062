"""Turn a LoRA adapter into the strongest singular directions of its updates, on the residual stream's side.

Shapes: O outputs and I inputs of a projection, R the adapter's rank, K directions, H the hidden size.
"""

import re
from pathlib import Path

import torch
from torch import Tensor

from posttrain.merge.arithmetic import read_slice
from posttrain.merge.formats import first_few, open_checkpoint, read_adapter_config
from posttrain.merge.lora import FACTOR, PREFIX, rank_and_scale
from posttrain.merge.tensors import Box, StoredTensor
from posttrain.utils.errors import InputError

PROJECTIONS = ("q", "k", "v", "o", "gate", "up", "down")
WRITING = ("o", "down")
"""These write to the residual stream, and the others read from it."""
MODULE = re.compile(rf"(?!.*vis(?:ual|ion))(?:.*\.)?layers\.(\d+)\.(?:self_attn|mlp)\.({'|'.join(PROJECTIONS)})_proj")
NOISE = 1e-6
"""A singular value below this share of the largest is rounding, and has no direction."""


def top_directions(up_OR: Tensor, down_RI: Tensor, writes: bool, count: int) -> Tensor:
    """Return [K, H] singular vectors of up @ down, as long as their singular values, without forming the product."""
    (left_OR, left_RR), (right_IR, right_RR) = torch.linalg.qr(up_OR), torch.linalg.qr(down_RI.T)
    u, values, v = torch.linalg.svd(left_RR @ right_RR.T, full_matrices=False)
    vectors_KH = ((left_OR @ u).T if writes else v @ right_IR.T)[:count]
    # A singular vector's sign is arbitrary, so its largest entry is made positive.
    signs = vectors_KH.gather(1, vectors_KH.abs().argmax(1, keepdim=True)).sign()
    return vectors_KH * signs * (values * (values > NOISE * values[0]))[:count, None]


class Adapter:
    def __init__(self, folder: Path) -> None:
        self.folder, self.config = folder, read_adapter_config(folder)
        self.pairs: dict[str, dict[str, StoredTensor]] = {}
        self.left_out: list[str] = []
        for key, stored in open_checkpoint(folder).tensors.items():
            if (found := FACTOR.fullmatch(key.removeprefix(PREFIX))) and found["linear"] and MODULE.fullmatch(found[1]):
                self.pairs.setdefault(found[1], {})[found["linear"]] = stored
            else:
                self.left_out.append(key.removeprefix(PREFIX))
        if not self.pairs:
            raise InputError(
                f"The adapter {folder} changes none of the seven projections, only {first_few(self.left_out)}."
            )

    @property
    def layers(self) -> int:
        return 1 + max(_place(module)[0] for module in self.pairs)

    def directions(self, layers: int, count: int) -> Tensor:
        """Return [K, layers x 7, H]. What the adapter leaves alone, or lacks the rank for, is zero."""
        found = {_place(module): self._of(module, count) for module in self.pairs}
        if len(widths := {vectors.shape[1] for vectors in found.values()}) > 1 or len(found) < len(self.pairs):
            raise InputError(f"The projections of the adapter {self.folder} are not those of one model.")
        result = torch.zeros(count, layers, len(PROJECTIONS), widths.pop(), dtype=torch.bfloat16)
        for (layer, name), vectors in found.items():
            result[: len(vectors), layer, PROJECTIONS.index(name)] = vectors
        if not result.any():
            raise InputError(f"The adapter {self.folder} changes nothing. Was it saved before it was trained?")
        return result.flatten(1, 2)

    def _of(self, module: str, count: int) -> Tensor:
        rank, scale = rank_and_scale(self.folder, self.config, module, pair := self.pairs[module])
        up, down = (
            read_slice(each, Box((0,) * len(each.shape), each.shape)).double() for each in (pair["B"], pair["A"])
        )
        if (up.shape[1:], down.shape[:1], down.dim()) != ((rank,), (rank,), 2):
            raise InputError(f"The matrices of {module} in {self.folder} do not have the config's rank of {rank}.")
        if not (up.isfinite().all() and down.isfinite().all()):
            raise InputError(f"{module} in {self.folder} holds non-finite values (NaN or infinity).")
        return top_directions(up * scale, down, _place(module)[1] in WRITING, count)


def _place(module: str) -> tuple[int, str]:
    found = MODULE.fullmatch(module)
    assert found
    return int(found[1]), found[2]
