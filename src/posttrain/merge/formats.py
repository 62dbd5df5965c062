"""Recognise a checkpoint's format, list what it holds, and check that checkpoints can be merged, without torch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from posttrain.merge.distributed import COMMON_STATE, METADATA, Contents, read_contents
from posttrain.merge.selection import NUMBERED
from posttrain.merge.tensors import StoredTensor, damaged_error, optional_object, read_object, read_shards
from posttrain.sizing.dims import ADAPTER_CONFIG, ADAPTER_WEIGHTS, INDEX, VOCABULARIES, has_tokenizer, side_files
from posttrain.utils.errors import InputError
from posttrain.utils.files import hash_file, hash_json, open_text

CheckpointFormat = Literal["safetensors", "dcp", "megatron"]

MEGATRON_CONFIG = "metadata.json"
# transformers' Trainer, and scripts that save the optimiser separately, put a sharded model in these subfolders.
INNER = ("pytorch_model_fsdp_0", "model")
# They describe one moment of training, or files that a merge does not write.
NOT_CARRIED = ("trainer_state.json", "checkpoint.json", "integrity.json", METADATA)
# With any of these settings, an adapter does more than add a product of two matrices to a weight.
UNSUPPORTED = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "alora_invocation_tokens", "arrow_config"),
    *("layer_replication", "target_parameters"),
)
# These initialisations of an adapter change the base's weights before training.
REWRITING = ("pissa", "olora", "corda", "loftq", "lora_ga")


@dataclass
class Checkpoint:
    folder: Path
    format: CheckpointFormat
    contents: Contents

    @property
    def tensors(self) -> dict[str, StoredTensor]:
        return self.contents.tensors


def format_of(folder: Path) -> CheckpointFormat:
    if not folder.is_dir():
        raise InputError(f"{folder} is a file. Name its folder." if folder.exists() else f"{folder} does not exist.")
    if (folder / INDEX).exists() or any(folder.glob("[!.]*.safetensors")):
        return "safetensors"
    if _is_megatron(folder):
        return "megatron"
    if (_dcp_folder(folder) / METADATA).is_file():
        return "dcp"
    if any(_dcp_folder(folder).glob("*.distcp")):
        raise damaged_error(folder, f"it lacks {METADATA}, which is written last")
    if any(NUMBERED.fullmatch(path.name) for path in folder.iterdir()):
        raise InputError(f"{folder} is a tree of checkpoints. Choose among them with `steps` or `last`.")
    if any(any(folder.glob(pattern)) for pattern in ("*_model*.bin", "mp_rank_*", "model*.pt")):
        raise InputError(f"{folder} holds its weights as pickles, which can run code. Save them as safetensors.")
    raise damaged_error(folder, "it holds neither safetensors files nor a distributed checkpoint")


def _is_megatron(folder: Path) -> bool:
    backend = (folder / MEGATRON_CONFIG).is_file() and read_object(folder / MEGATRON_CONFIG).get("sharded_backend")
    if not backend and not (folder / "common.pt").exists():
        return False
    if backend and backend != "torch_dist":
        raise InputError(f"{folder} is in Megatron's format {backend}. Only torch_dist can be merged.")
    if not backend or not (folder / METADATA).is_file():
        raise damaged_error(folder, f"it lacks {METADATA if backend else MEGATRON_CONFIG}")
    return True


def _dcp_folder(folder: Path) -> Path:
    return next((folder / name for name in INNER if (folder / name).is_dir()), folder)


def open_checkpoint(folder: Path) -> Checkpoint:
    """Read a checkpoint's headers, and raise InputError if it is half-written."""
    kind = format_of(folder)
    if kind == "safetensors":
        contents = Contents(read_shards(folder), {})
    else:
        contents = read_contents(folder if kind == "megatron" else _dcp_folder(folder), kind == "megatron")
    if not contents.tensors:
        raise InputError(f"{folder} holds no weights.")
    if kind == "dcp" and COMMON_STATE in contents.objects:
        raise damaged_error(folder, f"it lacks {MEGATRON_CONFIG}")
    return Checkpoint(folder, kind, contents)


def carried_files(folder: Path, megatron: bool = False) -> list[Path]:
    """Return the files that a merge copies with the weights: settings, tokenizers and templates."""
    if megatron:
        found = [path for path in (*folder.glob("*"), *folder.glob("tokenizer/*")) if path.is_file()]
        found = [path for path in found if path.suffix != ".distcp" and "optim" not in path.name]
    else:
        found = side_files(folder) + list(folder.glob("additional_chat_templates/*.jinja"))
    return sorted(path for path in found if path.name not in NOT_CARRIED and not path.name.endswith(".index.json"))


def checkpoint_files(folder: Path) -> list[Path]:
    """Return every file that a merge reads from a checkpoint or an adapter."""
    checkpoint = open_checkpoint(folder)
    pieces = [piece for stored in checkpoint.tensors.values() for piece in stored.pieces]
    weights = {piece.path for piece in (*pieces, *checkpoint.contents.objects.values())}
    lists = {path for path in (folder / INDEX, folder / METADATA, _dcp_folder(folder) / METADATA) if path.is_file()}
    return sorted({*weights, *lists, *carried_files(folder, checkpoint.format == "megatron")})


def read_adapter_config(folder: Path) -> dict[str, Any]:
    """Return a LoRA adapter's config, and raise InputError if it cannot be merged here."""
    if not (folder / ADAPTER_CONFIG).is_file():
        raise InputError(f"{folder} is not a LoRA adapter: it has no {ADAPTER_CONFIG}.")
    config = read_object(folder / ADAPTER_CONFIG)
    uses = [key for key in UNSUPPORTED if config.get(key)]
    uses += [start for start in REWRITING if str(config.get("init_lora_weights")).lower().startswith(start)]
    uses += [str(config["peft_type"])] if config.get("peft_type", "LORA") != "LORA" else []
    if uses:
        raise InputError(
            f"The adapter {folder} uses {uses[0]}, so it is no plain LoRA. PEFT's merge_and_unload can fold it in."
        )
    return config


TOKENIZER_FILES = (*VOCABULARIES, "merges.txt", "added_tokens.json", "tokenizer_config.json")


def check_tokenizers(folders: Iterable[Path]) -> None:
    """Raise InputError unless all tokenizers give text the same ids. Templates and stop tokens may differ."""
    distinct: dict[tuple[str, ...], Path] = {}
    for folder in filter(has_tokenizer, folders):
        files = [folder / name for name in TOKENIZER_FILES if (folder / name).is_file()]
        distinct.setdefault(tuple(map(hash_file, files)), folder)
    if len(distinct) < 2:
        return
    first, *others = distinct.values()
    wanted = _fingerprint(first)
    for folder in others:
        found = _fingerprint(folder)
        shared = [part for part in wanted if part in found]
        if differing := [part for part in shared if wanted[part] != found[part]] if shared else ["formats"]:
            raise InputError(f"The tokenizers of {folder} and {first} differ in their {differing[0]}.")


def _fingerprint(folder: Path) -> dict[str, str]:
    try:
        return {part: hash_json(value) for part, value in _tokenizer_parts(folder).items()}
    except (AttributeError, LookupError, TypeError, ValueError):
        raise damaged_error(folder, "its tokenizer cannot be read") from None


def _tokenizer_parts(folder: Path) -> dict[str, Any]:
    parts: dict[str, Any] = {}
    tokenizer = optional_object(folder / "tokenizer.json")
    model = tokenizer.get("model", {})
    if vocabulary := model.get("vocab") or optional_object(folder / "vocab.json"):
        listed = optional_object(folder / "tokenizer_config.json").get("added_tokens_decoder") or {}
        # A unigram model lists its tokens, each with a score.
        ids = vocabulary if isinstance(vocabulary, dict) else {each[0]: at for at, each in enumerate(vocabulary)}
        ids |= optional_object(folder / "added_tokens.json")
        ids |= {token["content"]: int(at) for at, token in listed.items()}
        parts["tokens"] = ids | {token["content"]: token["id"] for token in tokenizer.get("added_tokens") or []}
        merges = (model.get("merges") or []) if model else _merges(folder / "merges.txt")
        parts["merges"] = [pair if isinstance(pair, str) else " ".join(pair) for pair in merges]
    elif tokenizer:
        parts["contents"] = tokenizer
    elif (folder / "tokenizer.model").is_file():
        parts["tokenizer.model"] = hash_file(folder / "tokenizer.model")
    if model:
        parts["normalisers"] = _flatten(tokenizer.get("normalizer"))
        parts["rules for splitting text"] = _flatten(tokenizer.get("pre_tokenizer"))
    return parts


def _merges(path: Path) -> list[str]:
    if not path.is_file():
        return []
    with open_text(path) as file:
        return [line.rstrip("\n") for line in file if line.strip() and not line.startswith("#version")]


def _flatten(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Flatten a normaliser or pre-tokenizer, ignoring settings that change no id or that only some versions write."""
    if not stage:
        return []
    if stage.get("type") == "Sequence":
        return [part for each in stage.get("normalizers", stage.get("pretokenizers", [])) for part in _flatten(each)]
    return [{"use_regex": True} | {key: value for key, value in stage.items() if key != "trim_offsets"}]


def check_compatible(folders: Iterable[Path]) -> None:
    """Raise the errors that a merge would before it reads a number. Names are compared within each format only."""
    folders = list(folders)
    first: dict[str, Checkpoint] = {}
    for checkpoint in map(open_model, folders):
        other = first.setdefault(checkpoint.format, checkpoint)
        check_formats([*first.values()])
        check_tensors(checkpoint.folder, checkpoint.tensors, other.folder, other.tensors)
    check_tokenizers(folders)


def open_model(folder: Path) -> Checkpoint:
    """Open a checkpoint, and raise InputError if it is an adapter or is quantised."""
    checkpoint = open_checkpoint(folder)
    if (folder / ADAPTER_CONFIG).exists() or (folder / ADAPTER_WEIGHTS).exists():
        raise InputError(f"{folder} is a LoRA adapter. Merge its base model, and name this folder as the `adapter`.")
    if optional_object(folder / "config.json").get("quantization_config"):
        raise InputError(f"{folder} is quantised, so its numbers cannot be averaged. Merge the unquantised models.")
    return checkpoint


def check_formats(checkpoints: list[Checkpoint]) -> None:
    kinds = {each.format == "megatron": each.folder for each in checkpoints}
    if len(kinds) > 1:
        raise InputError(f"{kinds[True]} is Megatron's and {kinds[False]} is not. Convert it first.")


def first_few(names: Iterable[str]) -> str:
    names = sorted(names)
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def check_tensors(
    folder: Path, ours: Mapping[str, StoredTensor], other: Path, theirs: Mapping[str, StoredTensor]
) -> None:
    sides = ((folder, ours.keys() - theirs.keys()), (other, theirs.keys() - ours.keys()))
    if only := [f"Only {where} has {first_few(names)}." for where, names in sides if names]:
        raise InputError(" ".join([f"{folder} and {other} hold different tensors.", *only]))
    for name, stored in ours.items():
        twin = theirs[name]
        if stored.shape != twin.shape:
            raise InputError(f"{name} has the shape {[*stored.shape]} in {folder}, and {[*twin.shape]} in {other}.")
        if stored.dtype != twin.dtype and not (stored.is_float and twin.is_float):
            raise InputError(f"{name} is {stored.dtype} in {folder}, and {twin.dtype} in {other}.")
