"""This module reads prefixes of vectors, and gives them to the decoder at the places of negative token ids."""

from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from posttrain.distributed.mesh import to_device
from posttrain.sizing.dims import RESIDUAL_IDS, RESIDUAL_LAYER
from posttrain.utils.errors import InputError

PLACEHOLDER = " ?"
# The decoder hands this argument on to its layers, so a layer that is recomputed gets the same again.
INJECTION = "residual_injection"


@lru_cache(maxsize=2)
def read_vectors(path: Path, width: int) -> Tensor:
    """Return the vectors of a prefix, with the shape [blocks, count, width]."""
    try:
        tensors = list(load_file(path).values())
    except (OSError, SafetensorError) as error:
        raise InputError(f"The prefix {path} cannot be read as safetensors: {error}") from None
    if len(tensors) != 1:
        raise InputError(f"The prefix {path} holds {len(tensors)} tensors, and should hold one.")
    vectors = tensors[0][None] if tensors[0].dim() == 2 else tensors[0]
    if vectors.dim() != 3 or not vectors.numel() or vectors.shape[2] != width or not vectors.is_floating_point():
        found = f"{str(vectors.dtype).removeprefix('torch.')} {[*tensors[0].shape]}"
        raise InputError(f"The prefix {path} is {found}. This model needs floats of the shape [vectors, {width}].")
    if not vectors.float().isfinite().all():
        raise InputError(f"The prefix {path} holds numbers that are not finite.")
    return vectors


class _Injection:
    """This turns the hidden state h at each place into h + |h| v / |v|. A vector of zeros changes nothing."""

    def __init__(self, places: Tensor, vectors: Tensor) -> None:
        self.places, self.applied = places, False
        self.directions = functional.normalize(vectors.float(), dim=-1, eps=1e-30).to(vectors.dtype)

    def __call__(self, hidden: Tensor) -> Tensor:
        self.applied, rows = True, hidden.flatten(0, 1)
        own = rows.index_select(0, self.places).float()
        own = own + torch.linalg.vector_norm(own, dim=-1, keepdim=True) * self.directions
        return rows.index_copy(0, self.places, own.to(rows.dtype)).view_as(hidden)


def install_prefixes(model: Any, files: tuple[Path, ...], placeholder: int) -> None:
    """Make the decoder read each negative token id as the vectors in the corresponding file."""
    decoder = model.get_decoder()
    decoder.register_forward_pre_hook(partial(_embed_prefixes, files, placeholder), with_kwargs=True)
    decoder.register_forward_hook(_require_injection, with_kwargs=True)
    for layer in getattr(decoder, "layers", [])[RESIDUAL_LAYER : RESIDUAL_LAYER + 1]:
        layer.register_forward_hook(_inject, with_kwargs=True)


def _inject(layer: Any, arguments: Any, options: dict[str, Any], hidden: Any) -> Any:
    return options[INJECTION](hidden) if INJECTION in options and isinstance(hidden, Tensor) else hidden


def _require_injection(decoder: Any, arguments: Any, options: dict[str, Any], output: Any) -> None:
    if INJECTION in options and not options[INJECTION].applied:
        raise InputError("`inject: residual` cannot reach the layers of this architecture.")


def _embed_prefixes(
    files: tuple[Path, ...], placeholder: int, decoder: Any, arguments: Any, options: dict[str, Any]
) -> Any:
    ids, row = arguments[0] if arguments else options["input_ids"], options.get("seq_idx")
    # A packed row has its ids on the host, and also those that other ranks hold.
    whole, held = (row.ids, row.held) if row else (ids.flatten().cpu().numpy(), slice(None))
    if not (named := np.unique(whole[whole < 0]).tolist()):
        return None
    embedded, added = decoder.get_input_embeddings()(ids.where(ids >= 0, placeholder)).flatten(0, 1), []
    for id in named:
        residual, index = divmod(-1 - id, RESIDUAL_IDS)
        vectors, places = (
            read_vectors(files[index], embedded.shape[-1]).flatten(0, 1),
            np.flatnonzero(whole[held] == id),
        )
        # A row holds a prefix whole, once or several times.
        order = (np.cumsum(whole == id)[held][places] - 1) % len(vectors)
        own = to_device(places, ids.device), to_device(vectors[order], ids.device, embedded.dtype)
        if residual:
            added.append(own)
        else:
            embedded = embedded.index_copy(0, *own)
    injection = {INJECTION: _Injection(*map(torch.cat, zip(*added, strict=True)))} if added else {}
    return (), options | {"input_ids": None, "inputs_embeds": embedded.unflatten(0, ids.shape)} | injection
