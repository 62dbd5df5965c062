"""Find the files that a path stands for, and read them as raw rows or as documents."""

import glob
import re
from collections.abc import Collection, Iterable, Iterator
from inspect import signature
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from posttrain.data.formats import FORMATS
from posttrain.data.harbor import CONFIG, read_tasks, task_folders
from posttrain.data.opening import COMPRESSIONS, explain_read_errors, inner_suffix, open_decoded
from posttrain.data.raw import SAVE_OR_NAME, RawRow
from posttrain.recipe.source import Source
from posttrain.utils.errors import InputError
from posttrain.utils.files import read_json

READABLE = f"files ending in {', '.join(FORMATS)}, perhaps followed by {', '.join(COMPRESSIONS)}"
# `datasets` and posttrain write these beside the data.
NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "manifest.json")
SPLITS = {"train": "train(?:ing)?", "validation": "val(?:id|idation)?|dev", "test": "test(?:ing)?|eval(?:uation)?"}
_SPLIT = re.compile("|".join(f"(?<![a-z])(?P<{name}>{words})(?:set|data)?(?![a-z])" for name, words in SPLITS.items()))
NAMES = "names.json"
"""This file lies beside the parts of a fetched source, and lists their original names."""
TEXTS = (".txt", ".md", ".rst")
NEED_CONVERTING = (".pdf", ".doc", ".docx", ".odt", ".rtf", ".epub", ".ppt", ".pptx")
READABLE_DOCUMENTS = (
    f"documents from files ending in {', '.join(TEXTS)}, and from the 'text' or 'content' column of files ending in "
    f"{', '.join(FORMATS)}, perhaps followed by {', '.join(COMPRESSIONS)}"
)
TEXT_COLUMNS, TITLE_COLUMNS = ("text", "content"), ("title", "id")


class Document(NamedTuple):
    title: str
    text: str


def format_of(name: str) -> str | None:
    return suffix if (suffix := inner_suffix(name)) in FORMATS else None


def find_files(written: str, split: str = "train") -> list[Path]:
    """Return the data files of a file, folder or glob, in reading order."""
    path = Path(written)
    if path.is_file():
        if not format_of(path.name):
            raise InputError(f"{path}: posttrain reads {READABLE}. Convert or rename it.")
        if split != "train":
            raise InputError(f"{path} is one file, so it has no split '{split}'.")
        return [path]
    if folders := task_folders(written):
        return [folder / CONFIG for folder in folders]
    if path.is_dir():
        return _select_split(_data_files(path, "**/*"), path, split)
    if not re.search(r"[*?[]", written):
        raise InputError(f"The data file {path} does not exist. Relative paths start at the recipe that names them.")
    # The folders that exist are taken literally, whatever characters their names hold.
    top = next(parent for parent in path.parents if parent.is_dir())
    matched = _data_files(top, str(path.relative_to(top)))
    return matched if split == "train" else _select_split(matched, top, split)


def _matching_paths(top: Path, pattern: str) -> list[Path]:
    """Return the matches in reading order, without the metadata, cache and lock files that lie beside data."""
    names = glob.glob(pattern, root_dir=top, recursive=True)  # noqa: PTH207 - it leaves out hidden files
    paths = [top / name for name in sorted(names) if Path(name).name not in NOT_DATA]
    # `datasets` keeps the results of `map` beside the rows, and Excel a lock beside an open workbook.
    return [path for path in paths if not re.fullmatch(r"cache-\w+\.arrow|~\$.*\.xls.", path.name)]


def _data_files(top: Path, pattern: str) -> list[Path]:
    if not (files := [path for path in _matching_paths(top, pattern) if format_of(path.name) and path.is_file()]):
        raise InputError(f"{top / pattern} matches no data file. posttrain reads {READABLE}.")
    return files


def _split_in(name: str) -> str | None:
    """Return the last split that a path names, so that a file's name goes before its folder's."""
    named = [found.lastgroup for found in _SPLIT.finditer(re.sub(r"(?<=[a-z\d])(?=[A-Z])", " ", name).lower())]
    return named[-1] if named else None


def unread_splits_note(written: str, split: str) -> str | None:
    """Return a sentence about the files of a folder that are not read, if there are any."""
    top = Path(written)
    left = (
        sorted(set(_data_files(top, "**/*")) - set(find_files(written, split)))
        if top.is_dir() and not task_folders(written)
        else []
    )
    if not left:
        return None
    return f"{len(left)} files of {top} are not its '{split}' split and are not read, such as {left[0].name}."


def _select_split(files: list[Path], top: Path, split: str) -> list[Path]:
    """Select a split's files, so that a folder that also holds a test set is not trained on whole."""
    found = {path: _split_in(str(path.relative_to(top))) for path in files}
    names = set(found.values())
    if split == "train" and (len(names) == 1 or names == {"train", None}):
        return files
    wanted = [path for path, name in found.items() if name == (_split_in(split) or split)]
    if None in names or not wanted:
        example = {name: path.relative_to(top) for path, name in found.items()}
        held = ", ".join(f"{path} ({name or 'no split'})" for name, path in example.items())
        raise InputError(f"It is not clear which files of {top} are its '{split}' split: {held}. Use a glob or split.")
    return wanted


def read_file(path: Path, label: str, mapped: Collection[str] = (), **options: str | None) -> Iterator[RawRow]:
    """Pass the format's reader those of the options that it has a parameter for."""
    read_rows = FORMATS[inner_suffix(path.name)].read_rows
    taken = {name: value for name, value in options.items() if name in signature(read_rows).parameters}
    with explain_read_errors(label):
        yield from read_rows(path, label, mapped, **taken)


def _read_all(source: Source, files: dict[Path, str]) -> Iterator[RawRow]:
    mapped = [column for column in source.columns.values() if column]
    options = {"encoding": source.encoding, "sheet": source.sheet}
    rows = (row for path, label in files.items() for row in read_file(path, label, mapped, **options))
    return islice(rows, 0, None, source.every)


def read_local(source: Source) -> Iterator[RawRow]:
    if task_folders(source.path or ""):
        return islice(read_tasks(source.path or ""), 0, None, source.every)
    return _read_all(source, {path: str(path) for path in find_files(source.path or "", source.split)})


def read_source(source: Source, fetched: Path) -> Iterator[RawRow]:
    """Read a source from the folder that its fetch step filled."""
    parts = sorted(fetched.glob("part-*"))
    if len(parts) == 1:
        return _read_all(source, {parts[0]: source.label})
    names = read_json(fetched / NAMES) if (fetched / NAMES).exists() else [part.name for part in parts]
    return _read_all(source, {part: f"{source.label} ({name})" for part, name in zip(parts, names, strict=True)})


def find_documents(path: str) -> list[Path]:
    """Return the document files of a file, folder or glob, in reading order."""
    files = _all_files(Path(path))
    if unread := [file for file in files if inner_suffix(file.name) in NEED_CONVERTING]:
        more, suffix = f" (and {len(unread) - 1} more)" if len(unread) > 1 else "", inner_suffix(unread[0].name)
        raise InputError(
            f"{unread[0]}{more}: posttrain does not take text out of {suffix} files. Convert them to "
            f"text, for instance with pdftotext or pandoc, and give a glob such as '*.txt'. "
            f"It reads {READABLE_DOCUMENTS}."
        )
    if not (found := [file for file in files if inner_suffix(file.name) in (*TEXTS, *FORMATS)]):
        raise InputError(f"{path} holds no documents. posttrain reads {READABLE_DOCUMENTS}.")
    return found


def read_documents(folder: Path, encoding: str | None = None, sheet: str | None = None) -> list[Document]:
    """Read the documents that are not empty from the folder that a fetch step filled."""
    parts = sorted(folder.glob("part-*"), key=lambda part: int(part.name.removeprefix("part-").partition(".")[0]))
    documents: list[Document] = []
    for part, name in zip(parts, read_json(folder / NAMES), strict=True):
        if format_of(name):
            documents += row_documents(read_file(part, name, TEXT_COLUMNS, encoding=encoding, sheet=sheet), name)
        else:
            documents.append(_text_document(part, name, encoding))
    return [document for document in documents if document.text]


def _all_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    # The folders that exist are taken literally, whatever characters their names hold.
    top = next(folder for folder in (path, *path.parents) if folder.is_dir())
    pattern = "**/*" if top == path else str(path.relative_to(top))
    if not re.search(r"[*?[]", pattern):
        raise InputError(f"{path} does not exist. Relative paths start at the recipe that names them.")
    return [file for file in _matching_paths(top, pattern) if file.is_file()]


def _cleaned(text: str) -> str:
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").strip()


def _text_document(part: Path, name: str, encoding: str | None) -> Document:
    with explain_read_errors(name), open_decoded(part, encoding) as file:
        text = file.read()
    # A bad byte arrives as a surrogate, and UTF-16 without its mark as zeros.
    if found := re.search("[\0\udc80-\udcff]", text):
        line = text.count("\n", 0, found.start()) + 1
        raise InputError(f"{name}, line {line} is damaged or is not UTF-8 text. {SAVE_OR_NAME}")
    return Document(name, _cleaned(text))


def row_documents(rows: Iterable[RawRow], name: str) -> Iterator[Document]:
    has_column, number = False, 0
    for number, row in enumerate(rows, 1):
        if row.fault or not isinstance(row.value, dict):
            raise InputError(f"{row.place}: {row.fault or 'not an object with a text or content key'}.")
        columns = {str(key).lower(): value for key, value in row.value.items()}
        has_column |= any(column in columns for column in TEXT_COLUMNS)
        text = next((columns[column] for column in TEXT_COLUMNS if columns.get(column)), "")
        if not isinstance(text, str):
            raise InputError(f"{row.place}: a document must be text, not {type(text).__name__}.")
        titles = (" ".join(str(columns[column]).split()) for column in TITLE_COLUMNS if columns.get(column) is not None)
        title = next(filter(None, titles), f"{name}, row {number}")
        if re.search("[\ud800-\udfff]", title + text):
            raise InputError(f"{row.place} holds half of a Unicode character. Remove it.")
        yield Document(title, _cleaned(text))
    if number and not has_column:
        raise InputError(f"{name} has no 'text' or 'content' column. Rename a column, or leave the file out by a glob.")
