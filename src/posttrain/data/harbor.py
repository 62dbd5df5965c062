"""Read a folder of Harbor's tasks, such as Terminal-Bench, as one row for each task that holds all of its files."""

import base64
import json
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from posttrain.data.raw import MAX_CHARACTERS, RawRow
from posttrain.utils.errors import RowError

CONFIG = "task.toml"
MAX_BYTES = MAX_CHARACTERS * 2 // 3  # Base64 adds a third.
COMPOSE_FILES = ("docker-compose.yaml", "docker-compose.yml")
_CANARY = re.compile(r"\A(?:\s*(?:<!--[^\n]*canary[^\n]*-->|#[^\n]*canary[^\n]*)\n)+", re.IGNORECASE)

Files = dict[str, tuple[bool, str]]
"""This maps each relative path to whether the file is executable, and to its content in Base64."""


def task_folders(written: str) -> list[Path]:
    """Return the tasks that a path holds, or nothing if it is no folder of tasks. Harbor's cache has two levels."""
    top = Path(written)
    levels = (sorted(top.glob(f"{depth * '*/'}{CONFIG}")) for depth in range(3 * top.is_dir()))
    return [path.parent for path in next(filter(None, levels), [])]


def read_tasks(written: str) -> Iterator[RawRow]:
    for folder in task_folders(written):
        name = folder.name if folder == Path(written) else str(folder.relative_to(written))
        try:
            row = _read_task(folder)
        except (RowError, OSError, ValueError) as error:
            row = {"prompt": name, "harbor": {"fault": getattr(error, "strerror", None) or str(error)}}
        yield RawRow(str(folder), {"id": name} | row)


def as_lines(written: str) -> Iterator[bytes]:
    """Return the tasks as JSON Lines, which is how they are stored. Lustre limits the number of files."""
    return (json.dumps(row.value).encode() + b"\n" for row in read_tasks(written))


def _read_task(folder: Path) -> dict[str, Any]:
    try:
        config = json.loads(json.dumps(tomllib.loads((folder / CONFIG).read_text("utf-8-sig")), default=str))
    except ValueError as error:
        raise RowError(f"its {CONFIG} is not valid: {error}") from None
    if config.get("steps"):
        raise RowError("it has several steps, which posttrain does not run")
    if missing := [name for name in ("instruction.md", "tests/test.sh") if not (folder / name).is_file()]:
        raise RowError(f"it has no {missing[0]}")
    parts = {name: _paths(folder, name) for name in ("environment", "tests", "solution")}
    definitions = [path for path in parts["environment"] if path.name in ("Dockerfile", *COMPOSE_FILES)]
    if definitions and isinstance(own := config.get("environment"), dict) and own.get("docker_image"):
        parts["environment"] = definitions  # The image holds the rest, which can be large.
    if sum(path.stat().st_size for paths in parts.values() for path in paths) > MAX_BYTES:
        raise RowError(f"its files have more than {MAX_BYTES // 10**6} MB. Put the large ones in a docker_image")
    files = {name: _packed(paths, folder / name) for name, paths in parts.items()}
    prompt = _CANARY.sub("", (folder / "instruction.md").read_text("utf-8-sig")).strip()
    return {"prompt": prompt, "harbor": {"config": config} | files}


def _paths(folder: Path, part: str) -> list[Path]:
    paths = [folder / part, *sorted((folder / part).rglob("*"))]
    # A link in a downloaded task could otherwise hand one of the user's files to the model.
    if not all(path.resolve().is_relative_to(folder.resolve()) for path in [folder / "instruction.md", *paths]):
        raise RowError("it has a link that leads out of its folder")
    return [path for path in paths if path.is_file() and "__pycache__" not in path.parts]


def _packed(paths: list[Path], top: Path) -> Files:
    return {str(path.relative_to(top)): pack(path.read_bytes(), bool(path.stat().st_mode & 0o100)) for path in paths}


def pack(content: bytes, executable: bool = False) -> tuple[bool, str]:
    return executable, base64.b64encode(content).decode()


def unpack(file: tuple[bool, str]) -> bytes:
    return base64.b64decode(file[1])
