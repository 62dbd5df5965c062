"""Check that a frozen model, such as a teacher, can read the trained model's tokens. It needs no tokenizer library."""

import re
from pathlib import Path
from typing import Any

from posttrain.recipe.merge import is_external
from posttrain.recipe.stages import STAGE_KINDS, Stage, read_stage
from posttrain.recipe.stages.base import FROZEN
from posttrain.sizing.dims import context_length, read_config
from posttrain.store.results import Store
from posttrain.store.spec import Step
from posttrain.utils.errors import InputError
from posttrain.utils.files import read_json

TOKENIZER = "tokenizer.json"
_TRANSFORMS_LOGITS = re.compile(r"(?!attn)\w*logits?_(scal|soft_?cap)|lm_head_multiplier")
_ADVICE = "A `generate` stage can write its replies for SFT, whatever its tokenizer"


def _tokenizer_config(folder: Path) -> dict[str, Any]:
    return read_json(path) if (path := folder / "tokenizer_config.json").exists() else {}


def _read_tokens(folder: Path) -> tuple[dict[int, str], set[str]]:
    """Return the token of each id, and those tokens that are special."""
    try:
        record: dict[str, Any] = read_json(folder / TOKENIZER)
        # transformers also adds the tokens that only the config lists, as Qwen3's bases do with their think tags.
        listed = _tokenizer_config(folder).get("added_tokens_decoder") or {}
        added = [*(record.get("added_tokens") or []), *(each | {"id": int(id)} for id, each in listed.items())]
        vocabulary = record["model"]["vocab"]
        # A unigram model lists its tokens with their scores.
        pairs = (
            vocabulary.items() if isinstance(vocabulary, dict) else ((own[0], id) for id, own in enumerate(vocabulary))
        )
        tokens = {id: token for token, id in pairs} | {each["id"]: each["content"] for each in added}
        return tokens, {each["content"] for each in added if each.get("special")}
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        raise InputError(
            f"{folder / TOKENIZER} is missing or damaged, so the tokenizers cannot be compared. "
            "Load that tokenizer with transformers, and save it there with `save_pretrained`."
        ) from None


def _templates(folder: Path) -> str:
    own = folder / "chat_template.jinja"
    return own.read_text() if own.exists() else str(_tokenizer_config(folder).get("chat_template", ""))


def tokenizer_difference(one: Path, other: Path) -> str | None:
    """Describe an id that the two read differently. One may have further special tokens that no chat uses."""
    (ours, our_special), (theirs, their_special) = _read_tokens(one), _read_tokens(other)
    templates = _templates(one) + _templates(other)
    unused = {None, *(token for token in our_special ^ their_special if token not in templates)}
    for id in sorted(id for id, _ in ours.items() ^ theirs.items()):
        if not unused.issuperset(pair := (ours.get(id), theirs.get(id))) or None not in pair:
            first, second = ("missing" if token is None else repr(token) for token in pair)
            return f"its token {id} is {first}, and the base's is {second}"
    return None


def _text_config(folder: Path) -> dict[str, Any]:
    config = read_config(folder)
    return dict(config.get("text_config", config))


def _embedding_rows(folder: Path) -> int:
    return int(_text_config(folder).get("vocab_size") or 0)


def frozen_model_fault(frozen: Path, base: Path, stage: Stage) -> str | None:
    """Say why a frozen model cannot score the rows of a model with this base, in words that follow its name."""
    if difference := tokenizer_difference(frozen, base):
        return f"has another tokenizer than the base: {difference}. {_ADVICE}"
    if (own := _embedding_rows(frozen)) < (needed := _embedding_rows(base)):
        return f"has {own:,} rows in its embedding, and the model can sample any of {needed:,} tokens. {_ADVICE}"
    for key, value in _text_config(frozen).items():
        if _TRANSFORMS_LOGITS.match(key) and value not in (None, 0, 1):
            return f"transforms its logits by `{key}`, which posttrain does not support"
    if (context := context_length(frozen)) and context < (limit := stage.length_limit(context_length(base))):
        return f"has a context of {context:,} tokens, and max_length is {limit:,}. Lower max_length"
    return None


def _folder(step: Step, model: object, store: Store) -> Path | None:
    """Return where a model's files are: in the store once it is fetched, or else in the user's folder."""
    if (stored := store.folder(step.id) / "model").is_dir():
        return stored
    return Path(model) if isinstance(model, str) and model.startswith("/") else None


def check_frozen_models(steps: list[Step], base: Step, base_model: object, store: Store) -> None:
    """Check the frozen models from outside the recipe, as far as they and the base are at hand."""
    by_id, ours = {step.id: step for step in steps}, _folder(base, base_model, store)
    for step in (step for step in steps if ours and step.kind in STAGE_KINDS and not store.manifest(step.id)):
        stage = read_stage(step.settings["stage"])
        for name, model in stage.frozen_models.items():
            theirs = model and is_external(model) and _folder(by_id[step.inputs[FROZEN + name]], model, store)
            if ours and theirs and (fault := frozen_model_fault(theirs, ours, stage)):
                raise InputError(f"stages.{step.stage}: the {name} {model} {fault}.")
