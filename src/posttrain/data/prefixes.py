"""Resolve the embedding prefixes that rows name. The files are read in place, since they can hold terabytes."""

import os
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path

from posttrain.chat.render import Renderer, TokenSequence
from posttrain.data.examples import Example
from posttrain.data.prefix_files import DIRECTIONS, SUFFIX
from posttrain.data.row_filter import Columns
from posttrain.recipe.source import Source
from posttrain.sizing.dims import RESIDUAL_IDS, RESIDUAL_LAYER, prefix_id, read_config
from posttrain.utils.errors import InputError


def prefix_path(columns: Columns, source: Source) -> Path | None:
    """Raise `InputError` if row and source disagree, so that no row trains without the prefix that it needs."""
    name = columns.get("prefix")
    name = name.strip().replace("\\", "/") if isinstance(name, str) else name
    if source.prefixes is None:
        if isinstance(name, str) and name.endswith(SUFFIX):
            raise InputError(f"{source.label} names the prefix {name[:80]}. Say where those lie: `prefixes: FOLDER`.")
        return None
    if name in (None, ""):
        raise InputError(
            f"A row of {source.label} names no `prefix`. If your column has another name, say so with "
            "`columns: {prefix: NAME}`. Rows without one belong in a source without `prefixes`."
        )
    return Path(os.path.normpath(Path(source.prefixes, str(name))))


class PrefixIndex:
    def __init__(self, files: Iterable[Path], model: Path) -> None:
        self.model, self.places = model, {path: index for index, path in enumerate(files)}

    def of(self, columns: Columns, source: Source) -> list[int] | None:
        """Return the id and the number of vectors of the row's prefix, and for the residual stream that of blocks."""
        if (path := prefix_path(columns, source)) is None:
            return None
        if path not in self.places:
            raise InputError(f"{source.label} names the prefix {path}, which is no {SUFFIX} file in {source.prefixes}.")
        blocks, count = _shape(path, self.model, residual := source.inject == "residual")
        return [prefix_id(self.places[path], residual), blocks * count, *[blocks] * residual]


@cache
def _shape(path: Path, model: Path, residual: bool) -> tuple[int, int]:
    from safetensors import safe_open

    from posttrain.model.prefixes import read_vectors  # It loads torch, which most data can do without.

    config = (whole := read_config(model)).get("text_config", whole)
    if residual and config["num_hidden_layers"] < RESIDUAL_LAYER + 2:
        raise InputError(f"`inject: residual` needs a layer after layer {RESIDUAL_LAYER}, and the model has none.")
    blocks, count, _ = read_vectors(path, config["hidden_size"]).shape
    with safe_open(path, "pt") as file:
        named = list(file.keys())
    if not residual and (blocks > 1 or named == [DIRECTIONS]):
        raise InputError(f"The prefix {path} holds the directions of an adapter. Give its source `inject: residual`.")
    return blocks, count


def prefix_ids(vectors: list[int] | None, renderer: Renderer) -> list[int]:
    """Return a prefix's tokens. In the residual stream's, a tag comes before the placeholders of each block."""
    id, count, *blocks = vectors or (0, 0)
    if not blocks:
        return [id] * count
    encode, block = renderer.encoder.encode, [id] * (count // blocks[0])
    return [each for rank in range(1, blocks[0] + 1) for each in (*encode(f"Rank {rank}:"), *block, *encode("\n"))]


def insert_prefix(sequence: TokenSequence, prefix: list[int], renderer: Renderer) -> TokenSequence:
    """Put embeddings before the first token, and placeholders at the start of the user's first message."""
    at = renderer.first_user_token(sequence.ids) if min(prefix, default=0) < -RESIDUAL_IDS else 0
    ids, mask = sequence.ids, sequence.mask
    return TokenSequence(ids[:at] + prefix + ids[at:], mask[:at] + [False] * len(prefix) + mask[at:])


def with_prefix(example: Example, prefix: list[int], renderer: Renderer) -> Example:
    if not prefix:
        return example
    return replace(example, sequences=[insert_prefix(each, prefix, renderer) for each in example.sequences])
