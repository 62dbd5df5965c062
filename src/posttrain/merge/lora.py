"""This module matches the tensors of a PEFT adapter or a training checkpoint to those of a model folder."""

import math
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from posttrain.merge.arithmetic import LoraDelta, Term, TrainedRows, WeightedSum
from posttrain.merge.formats import Checkpoint, check_tensors, first_few, open_checkpoint, read_adapter_config
from posttrain.merge.tensors import StoredTensor, optional_object
from posttrain.model.save import UNTRAINED, stored_names
from posttrain.sizing.dims import ADAPTER_CONFIG
from posttrain.utils.errors import InputError
from posttrain.utils.patterns import found_in

HEAD = "lm_head.weight"
EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|embed_in)\.weight$")
PREFIX = "base_model.model."
FACTOR = re.compile(r"(.+)\.lora_(?:(?P<linear>[AB])\.weight|embedding_(?P<embedding>[AB]))")
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"


def is_tied(folder: Path) -> bool | None:
    """Return whether the head is the embedding, or None if the config leaves it to the architecture."""
    config = optional_object(folder / "config.json")
    return config.get("tie_word_embeddings", (config.get("text_config") or {}).get("tie_word_embeddings"))


def loaded_names(stored: Iterable[str], loaded: Iterable[str]) -> dict[str, str]:
    """Map stored names to loaded ones. A folder that holds only a model's body lacks its class's prefix."""
    stored, loaded = list(stored), list(loaded)
    return max((stored_names(stored, loaded, prefix) for prefix in ("model", "transformer")), key=len)


def _expert_views(name: str, stacked: StoredTensor) -> dict[str, StoredTensor]:
    owner, _, kind = name.rpartition(".")
    if not (owner.endswith(".experts") and kind in ("gate_up_proj", "down_proj") and len(stacked.shape) == 3):
        return {}
    parts = ["down_proj"] if kind == "down_proj" else ["gate_proj", "up_proj"]
    rows, columns = stacked.shape[1] // len(parts), stacked.shape[2]
    return {
        f"{owner}.{expert}.{part}.weight": replace(stacked, shape=(rows, columns), origin=(expert, at * rows, 0))
        for expert in range(stacked.shape[0])
        for at, part in enumerate(parts)
    }


def match_layout(checkpoint: Checkpoint, like: Checkpoint) -> dict[str, StoredTensor]:
    """Return the checkpoint's tensors under the names in `like`, which supplies those that training never loads."""
    singles = {name: _expert_views(name, stored) for name, stored in checkpoint.tensors.items()}
    views = checkpoint.tensors | {name: view for each in singles.values() for name, view in each.items()}
    names = loaded_names(like.tensors, views)
    placed = set(names.values())
    if HEAD not in like.tensors and is_tied(like.folder) is not False:
        placed.add(HEAD)
    elif HEAD not in names and is_tied(like.folder) and (embeddings := sorted(filter(EMBEDDING.search, placed))):
        names[HEAD] = embeddings[0]
    placed |= {name for name, each in singles.items() if each and each.keys() <= placed}
    if unmatched := checkpoint.tensors.keys() - placed:
        raise InputError(
            f"{checkpoint.folder} holds tensors that {like.folder} has no place for: {first_few(unmatched)}."
        )
    if missing := [name for name in like.tensors if name not in names and not UNTRAINED.search(name)]:
        raise InputError(f"{checkpoint.folder} lacks tensors that {like.folder} has: {first_few(missing)}.")
    return {name: views[names[name]] if name in names else stored for name, stored in like.tensors.items()}


def attach_adapter(folder: Path, sums: dict[str, WeightedSum], tied: bool | None) -> int:
    """Add a LoRA adapter's changes to the sums, and return how many it changes. Every tensor must find its place."""
    tensors, config = open_checkpoint(folder).tensors, read_adapter_config(folder)
    pairs: dict[str, dict[str, StoredTensor]] = {}
    replaced, rows, embeddings = {}, {}, set()
    for key, stored in tensors.items():
        if found := FACTOR.fullmatch(name := key.removeprefix(PREFIX)):
            pairs.setdefault(f"{found[1]}.weight", {})[found["linear"] or found["embedding"]] = stored
            embeddings |= {f"{found[1]}.weight"} if found["embedding"] else set()
        elif name.endswith(TOKEN_ROWS):
            rows[f"{name.removesuffix(TOKEN_ROWS)}.weight"] = stored
        else:
            # These are `modules_to_save`, trained biases, and the embeddings that PEFT saves beside their adapters.
            replaced[name.replace(".token_adapter.", ".").replace(".base_layer.", ".")] = stored
    wanted = pairs.keys() | replaced.keys()
    if tied or (tied is None and HEAD not in sums):
        if shared := [name for name in wanted if name == HEAD or EMBEDDING.search(name)]:
            raise InputError(
                f"{folder} changes {first_few(shared)}, but the model's head and embedding are one tensor."
            )
        # PEFT trains the rows of both as one.
        rows = {name: stored for name, stored in rows.items() if name != HEAD or HEAD in sums}
    wanted |= rows.keys()
    names = loaded_names(sums, wanted)
    if unmatched := wanted - set(names.values()):
        raise InputError(f"The adapter {folder} is for tensors that the model does not have: {first_few(unmatched)}.")
    for name, loaded in names.items():
        total = sums[name]
        total.adapted = True
        if loaded in replaced:
            check_tensors(folder, {name: replaced[loaded]}, total.terms[-1].folder, {name: total.layout})
            total.terms = [Term(folder, replaced[loaded], 1)]
        if loaded in pairs:
            transposed = loaded in embeddings or bool(config.get("fan_in_fan_out"))
            total.adapter = _lora_delta(
                folder, config, loaded.removesuffix(".weight"), pairs[loaded], total, transposed
            )
        elif loaded in rows:
            total.adapter = _trained_rows(folder, config, loaded.removesuffix(".weight"), rows[loaded], total)
    return len(names)


def _trained_rows(
    folder: Path, config: dict[str, Any], module: str, stored: StoredTensor, total: WeightedSum
) -> TrainedRows:
    indices = config.get("trainable_token_indices")
    if isinstance(indices, dict):
        matching = (each for end, each in indices.items() if module.endswith(end))
        indices = next(matching, next(iter(indices.values()), []))
    fits = isinstance(indices, list) and stored.shape == (len(indices), *total.shape[1:]) and len(total.shape) == 2
    if not (fits and indices and all(isinstance(index, int) and 0 <= index < total.shape[0] for index in indices)):
        raise InputError(f"The trainable_token_indices of the adapter {folder} do not fit {total.name}.")
    return TrainedRows(folder, stored, indices)


def _setting(config: dict[str, Any], key: str, patterns: str, module: str) -> Any:
    """Return a module's setting. As in PEFT, the first pattern that matches the end of its name decides."""
    given = config.get(patterns) or {}
    matching = (value for end, value in given.items() if found_in(rf"^(.*\.)?({end})$", module))
    return next(matching, config.get(key))


def rank_and_scale(
    folder: Path, config: dict[str, Any], module: str, pair: dict[str, StoredTensor]
) -> tuple[int, float]:
    if len(pair) < 2:
        raise InputError(f"The adapter {folder} has only one of the two matrices for {module}.")
    try:
        rank = _setting(config, "r", "rank_pattern", module)
        alpha = _setting(config, "lora_alpha", "alpha_pattern", module)
        return rank, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    except (AttributeError, TypeError, ValueError, ZeroDivisionError, re.error):
        raise InputError(f"{folder / ADAPTER_CONFIG} gives no usable r and lora_alpha for {module}.") from None


def _lora_delta(
    folder: Path,
    config: dict[str, Any],
    module: str,
    pair: dict[str, StoredTensor],
    total: WeightedSum,
    transposed: bool,
) -> LoraDelta:
    rank, scale = rank_and_scale(folder, config, module, pair)
    up, down, shape = pair["B"], pair["A"], total.shape[::-1] if transposed else total.shape
    if len(shape) != 2 or (up.shape, down.shape) != ((shape[0], rank), (rank, shape[1])) or not total.layout.is_float:
        raise InputError(
            f"The adapter {folder} does not fit {total.name}, which is {total.dtype} {[*total.shape]}: "
            f"its matrices are {[*up.shape]} and {[*down.shape]}, and its rank is {rank}."
        )
    return LoraDelta(folder, up, down, scale, transposed)
