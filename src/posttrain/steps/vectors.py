"""This runs `posttrain vectors`, which writes one file of directions for each adapter."""

import sys
from pathlib import Path

from safetensors.torch import save

from posttrain.data.prefix_files import DIRECTIONS, SUFFIX
from posttrain.merge.directions import Adapter
from posttrain.merge.formats import first_few
from posttrain.utils.errors import InputError


def write_vectors(adapters: dict[str, str], out: str, rank: int, layers: int | None) -> None:
    """Check every adapter's headers before any is converted. `adapters` maps the files' names to their folders."""
    opened = {name: Adapter(Path(folder)) for name, folder in adapters.items()}
    deepest = max(opened.values(), key=lambda adapter: adapter.layers)
    if layers and layers < deepest.layers:
        raise InputError(f"--layers is {layers}, and {deepest.folder} changes {deepest.layers} layers.")
    Path(out).mkdir(parents=True, exist_ok=True)
    for name, adapter in opened.items():
        vectors, path = adapter.directions(layers or deepest.layers, rank), Path(out, name + SUFFIX)
        content = save({DIRECTIONS: vectors})
        if not path.exists():
            (partial := path.with_name(f".{path.name}.partial")).write_bytes(content)
            partial.replace(path)
        elif path.read_bytes() != content:
            raise InputError(f"{path} exists, and holds other vectors. Move it, or name another folder.")
        if adapter.left_out:
            print(
                f"Warning: {name} also changes {first_few(adapter.left_out)}, which no vector shows.", file=sys.stderr
            )
        print(f"{path}: {vectors.shape[0] * vectors.shape[1]:,} vectors of {vectors.shape[2]:,} numbers", flush=True)
