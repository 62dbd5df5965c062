"""These functions decode text, hash files, and write so that a kill leaves the old file or the new one."""

import codecs
import getpass
import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import wraps
from pathlib import Path
from typing import Any, BinaryIO, ParamSpec, TextIO, TypeVar
from uuid import uuid4

from posttrain.utils.errors import TRANSIENT_ERRNOS, InputError

P = ParamSpec("P")
T = TypeVar("T")
RETRY_DELAYS = (0.5, 1, 2, 4, 8, 15, 30)
HASHING_THREADS = 8
# Smaller files are hashed on every plan, which no trick of timestamps can fool.
CACHE_ABOVE = 16 * 2**20
HEAD = 16 * 2**20
"""Only this many bytes decide the encoding. Reading stops at any later byte that does not fit it."""
MIN_CONFIDENCE = 0.3
MARGIN = 0.05
"""chardet's confidence in one encoding must exceed that in every other by this share."""
OBSOLETE_WEIGHT = 0.85
"""Its confidence in a code page of DOS or the old Mac is multiplied by this."""


class UnclearEncodingError(UnicodeError):
    """A file's encoding cannot be determined. The message is worded to follow the file's name."""


def open_text(path: Path) -> TextIO:
    """Open a text file in any encoding. Raise UnicodeError if the encoding is not clear."""
    with path.open("rb") as file:
        return path.open(encoding=encoding_of(file))


def encoding_of(file: BinaryIO, named: str | None = None) -> str:
    """Return the file's encoding, and raise `UnclearEncodingError` if chardet is not sure of it.

    `named` applies only to files that are not Unicode, so one source may hold both kinds.
    """
    if (head := file.read(HEAD)).isascii():
        return named or "utf-8-sig"
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(head, final=len(head) < HEAD)
    if not (bad := re.search("[\udc80-\udcff]", text)):  # chardet can take short UTF-8 for a code page.
        return "utf-8-sig"
    names = _likely_encodings(head)
    if names and names[0].startswith(("utf-16", "utf-32")):
        return names[0]
    if named:
        return named
    line = text.count("\n", 0, bad.start()) + 1
    if re.search("(?m)^(?!.*[\udc80-\udcff]).*[^\0-\x7f]", text):  # Any code page would garble such a line.
        raise UnclearEncodingError(f"is damaged or mixes encodings: line {line} is not UTF-8 text, but other parts are")
    # A lone Chinese word passes for Western text, whose accents would stand between plain letters.
    if len(names) != 1 or (names == ["windows-1252"] and not re.search(rb"[\0-\x7f][\x80-\xff]{1,2}[\0-\x7f]", head)):
        options = f", and may be {' or '.join(names[:3])}" if names else ""
        raise UnclearEncodingError(f"has an ambiguous encoding: line {line} is not UTF-8 text{options}")
    return names[0]


def _likely_encodings(head: bytes) -> list[str]:
    """Return the most likely encodings, best first, with one for each distinct decoded text."""
    from chardet import EncodingEra, detect_all  # It is slow to load, and most files are UTF-8.
    from chardet.metadata.charsets import get_charset

    # Pages of English would drown the few letters that tell encodings apart.
    sample = re.sub(rb"([\1-\x7f]{6})[\1-\x7f]+([\1-\x7f]{6})", rb"\1 \2", head)[:4096]
    obsolete = EncodingEra.LEGACY_MAC | EncodingEra.DOS
    scored = [
        (guess["confidence"] * (OBSOLETE_WEIGHT if get_charset(name).encoding_era & obsolete else 1), name)
        for guess in detect_all(sample, should_rename_legacy=True, encoding_era=EncodingEra.MODERN_WEB | obsolete)
        if (name := (guess["encoding"] or "").lower()) and guess["confidence"] > MIN_CONFIDENCE
    ]
    close = [name for score, name in sorted(scored) if score >= (1 - MARGIN) * max(scored)[0]]
    return list({sample.decode(name, "replace"): name for name in close}.values())[::-1]


def retry_io(function: Callable[P, T]) -> Callable[P, T]:
    """Retry transient file system errors for a minute. The decorated function must be safe to repeat."""

    @wraps(function)
    def retrying(*arguments: P.args, **named: P.kwargs) -> T:
        for pause in RETRY_DELAYS:
            try:
                return function(*arguments, **named)
            except OSError as error:
                if error.errno not in TRANSIENT_ERRNOS:
                    raise
            time.sleep(pause)
        return function(*arguments, **named)

    return retrying


def expand_home(path: str | Path) -> Path:
    """Expand the home folder but, unlike `Path.expanduser`, leave a name such as `~draft.jsonl` alone."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return str(os.getuid())


@retry_io
def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


@retry_io
def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid4().hex[:8]}")  # Process ids repeat between nodes.
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    except OSError:
        with suppress(OSError):
            partial.unlink()
        raise


def write_secret(path: Path, text: str) -> None:
    """Write a file that no other user can ever have opened."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.touch(0o600, exist_ok=False)
    path.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


@retry_io
def list_folder(folder: Path) -> list[Path]:
    """List a folder, if it exists. Unlike `glob`, this never takes an unreadable folder for an empty one."""
    try:
        return sorted(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def walk(folder: Path) -> Iterator[Path]:
    """Yield everything below a folder. Links are listed but not followed."""
    for path in list_folder(folder):
        yield path
        if path.is_dir() and not path.is_symlink():
            yield from walk(path)


def files_under(folder: Path) -> list[Path]:
    return sorted(filter(Path.is_file, walk(folder)))


@retry_io
def remove(folder: Path) -> None:
    """Remove a folder if it exists. Any failure is raised, since leftovers could be taken for progress."""
    while folder.exists():
        with suppress(FileNotFoundError):
            shutil.rmtree(folder)


def rename_durably(source: Path, target: Path) -> None:
    """Rename a folder once its files are on disk, so that a node failure cannot leave them empty."""
    for path in files_under(source):
        with path.open("rb") as file:
            os.fsync(file.fileno())
    source.rename(target)


@contextmanager
def staged_folder(out: Path, size: int) -> Iterator[Path]:
    """Yield a hidden folder with room for `size` bytes, which becomes `out` on success and is removed on failure."""
    out = out.resolve()
    new_parents = [parent for parent in out.parents if not parent.exists()]
    folder = out.with_name(f".{out.name[:50]}.partial-{uuid4().hex[:8]}")  # A name may have at most 255 bytes.
    try:
        folder.mkdir(parents=True)
        if (free := shutil.disk_usage(folder).free) < size:
            raise InputError(f"{out} needs {size_text(size)}, and {out.parent} has only {size_text(free)} free.")
        yield folder
        rename_durably(folder, out)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            for parent in new_parents:
                parent.rmdir()
        raise


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


@retry_io
def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_files(paths: Iterable[Path]) -> Iterator[str]:
    """Yield the hashes in order. It uses threads, since one reader cannot keep a parallel file system busy."""
    with ThreadPoolExecutor(HASHING_THREADS) as pool:
        yield from pool.map(hash_file, paths)


def file_fingerprint(path: Path) -> Any:
    """Return a value that changes with the file: its hash, or its size and time if it is large."""
    try:
        status = path.stat()
        large = status.st_size > CACHE_ABOVE
        return None if path.is_dir() else [status.st_size, int(status.st_mtime)] if large else hash_file(path)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def size_text(size: float) -> str:
    power = min(4, max(0, (int(size).bit_length() - 1) // 10))
    return f"{size / 1024**power:.{bool(power):d}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
