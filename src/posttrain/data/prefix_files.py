"""List the files in a folder of embedding prefixes, and detect changes to them. The host imports this."""

import os
from collections.abc import Iterable
from pathlib import Path

from posttrain.utils.errors import InputError
from posttrain.utils.files import file_fingerprint, hash_json

SUFFIX = ".safetensors"
DIRECTIONS = "singular_directions"
"""`posttrain vectors` gives its tensor this name."""


def files_in(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise InputError(f"The folder of prefixes {folder} does not exist.")
    found = (Path(top, name) for top, _, names in os.walk(folder, followlinks=True) for name in names)
    if not (files := sorted(path for path in found if path.suffix == SUFFIX and not path.name.startswith("."))):
        raise InputError(f"The folder of prefixes {folder} holds no {SUFFIX} files.")
    return files


def digest_of(folder: Path) -> str:
    return hash_json({str(path.relative_to(folder)): file_fingerprint(path) for path in files_in(folder)})


def unchanged_files(planned: Iterable[list[str]]) -> tuple[Path, ...]:
    """List the files of each folder if it still has its planned digest. A file's index is its id in stored rows."""
    files: list[Path] = []
    for folder, digest in planned:
        if digest_of(Path(folder)) != digest:
            raise InputError(f"The prefixes in {folder} changed after the run was planned. Run again to use them.")
        files += files_in(Path(folder))
    return tuple(files)
