"""What a model folder holds, read without torch."""

from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from posttrain.errors import InputError
from posttrain.files import read_json

INDEX = "model.safetensors.index.json"
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# Settings, tokenizers, templates and licences. Other weight formats and code stay behind.
SIDE_FILES = ("*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model", "LICENSE*")


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(read_json(path))
    except FileNotFoundError:
        raise InputError(f"{path.parent} is not a model folder: it has no {path.name}.") from None
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a JSON object: {error}") from None


def read_config(folder: Path) -> dict[str, Any]:
    return _read(folder / "config.json")


def context_length(folder: Path) -> int | None:
    config = read_config(folder)
    text = config.get("text_config", config)
    length = text.get("max_position_embeddings") or text.get("n_positions")
    return int(length) if length else None


def weight_files(folder: Path) -> list[Path]:
    names = set(_read(folder / INDEX)["weight_map"].values()) if (folder / INDEX).exists() else {"model.safetensors"}
    for name in names:
        if Path(name).name != name or not (folder / name).is_file():
            raise InputError(f"{folder} lacks {name}. posttrain reads weights from safetensors files only.")
    return [folder / name for name in sorted(names)]


def is_model_file(name: str) -> bool:
    """Whether a file of a Hub repository is needed."""
    return "/" not in name and any(fnmatch(name, pattern) for pattern in (*SIDE_FILES, "model*.safetensors"))


def side_files(folder: Path) -> list[Path]:
    return sorted({path for pattern in SIDE_FILES for path in folder.glob(pattern) if path.is_file()})


def model_files(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise InputError(f"The model folder {folder} does not exist.")
    _read(folder / "config.json")
    if not any((folder / name).is_file() for name in VOCABULARIES):
        # transformers would make up an empty tokenizer.
        raise InputError(f"{folder} has no tokenizer.json. Save the tokenizer beside the model.")
    return side_files(folder) + weight_files(folder)
