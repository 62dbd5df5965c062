"""This module finds and saves a tokenizer's chat template and stop tokens, and encodes text with it."""

import json
import os
import re
from collections.abc import Callable, Iterable
from functools import cache, cached_property, partial
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from tokenizers import Tokenizer
from transformers.utils.chat_template_utils import _compile_jinja_template

from posttrain.recipe.common import as_list
from posttrain.utils.errors import InputError
from posttrain.utils.files import read_json, write_json, write_text

TURN_END = "<|im_end|>"


@cache
def qwen_template() -> str:
    """Return Qwen3.5's own template as TRL ships it, in which thinking is off unless asked for."""
    return (files("trl") / "chat_templates" / "qwen3_5_nothink.jinja").read_text(encoding="utf-8")


def compile_template(template: str, special_tokens: dict[str, Any]) -> Callable[..., str]:
    """Return a function that renders the template in transformers' own sandbox, with its filters and globals."""
    try:
        return partial(_compile_jinja_template(template).render, **special_tokens)
    except TemplateSyntaxError as error:
        raise InputError(f"The model's chat template is not valid Jinja, at its line {error.lineno}: {error}") from None


def openai_tools(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Wrap each tool as OpenAI's API does, which is how a server will show it to the model."""
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def with_tool_prompt(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Describe the tools in the system message as Qwen3.5 does, for a prompt that has no place for them."""
    text = compile_template(qwen_template(), {})(messages=[{"role": "user", "content": ""}], tools=openai_tools(tools))
    offer = text.partition("\n")[2].rpartition(f"{TURN_END}\n<|im_start|>user")[0]
    own = [message["content"] for message in messages[:1] if message["role"] == "system"]
    return [{"role": "system", "content": "\n\n".join([offer, *own])}, *messages[len(own) :]]


def template_for(tokenizer: Any) -> str:
    """Return the tokenizer's template. A base without one gets Qwen3.5's."""
    return str(tokenizer.get_chat_template()) if tokenizer.chat_template else fitted_qwen_template(tokenizer)


def fitted_qwen_template(tokenizer: Any) -> str:
    """Return Qwen3.5's template, fitted to the tokens that the tokenizer has."""
    template = qwen_template()
    if TURN_END not in tokenizer.get_added_vocab():
        # A new token would change the shape of the base's embedding.
        if not tokenizer.eos_token:
            raise InputError("The model has no chat template and no end-of-text token. Add a chat_template.jinja.")
        template = template.replace(TURN_END, tokenizer.eos_token)
    return "{{- bos_token }}" + template if leading_ids(tokenizer) else template


def leading_ids(tokenizer: Any) -> list[int]:
    """Return the beginning-of-text token if the model expects one."""
    bos = tokenizer.bos_token_id
    return [bos] if bos is not None and tokenizer("a")["input_ids"][:1] == [bos] else []


def declared_stop_ids(folder: Path) -> list[int]:
    config = _read_optional(folder / "config.json")
    places = (_read_optional(folder / "generation_config.json"), config, config.get("text_config", {}))
    return [id for place in places for id in as_list(place.get("eos_token_id")) if id is not None]


def save_chat_settings(folder: Path, template: str, turn_end: str, pad: str, stop_ids: list[int]) -> None:
    """Make the base's files in a folder describe a chat model that stops at the end of its turn."""
    write_text(folder / "chat_template.jinja", template)
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        if name == "tokenizer_config.json" or (folder / name).exists():
            settings = _read_optional(folder / name) | {"eos_token": turn_end, "pad_token": pad}
            settings.pop("chat_template", None)
            write_json(folder / name, settings)
    generation = _read_optional(folder / "generation_config.json") | {"eos_token_id": stop_ids}
    # With this mark, transformers may rebuild the file's settings from config.json.
    generation.pop("_from_model_config", None)
    write_json(folder / "generation_config.json", generation)


def _read_optional(path: Path) -> dict[str, Any]:
    return dict(read_json(path)) if path.exists() else {}


MARK = "\ufdd0"
CACHED_CHARACTERS = 4_000_000
WINDOW = 2**17
"""This many characters are encoded at once. A tokenizer needs some 200 bytes for each."""
OVERLAP = 256
"""This many tokens at the end of a window are encoded again with the next one."""
_MARKED = re.compile(f"{MARK}({MARK}?)")


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(token) for token in sorted(tokens, key=len, reverse=True)) or "(?!)")


def encode_in_windows(backend: Tokenizer, text: str) -> list[int]:
    """Encode a text of any length in bounded memory. The ids are those that the tokenizer gives the whole text."""
    ids: list[int] = []
    shared: dict[int, int] = {}  # Equal ids share one int object, which saves memory.
    start = 0
    while len(text) - start > WINDOW:
        window = text[start : start + WINDOW]
        encoded = backend.encode(window, add_special_tokens=False)
        if not (cut := _safe_cut(backend, window, found := encoded.ids, encoded.offsets)):
            break
        ids += map(shared.setdefault, found[: cut[0]], found)
        start += cut[1]
    return ids + _token_ids(backend, text[start:])


def _safe_cut(
    backend: Tokenizer, window: str, ids: list[int], offsets: list[tuple[int, int]]
) -> tuple[int, int] | None:
    """Find a token and character near the window's end from which encoding afresh gives the same tokens."""
    for at in range(len(ids) - OVERLAP, max(0, len(ids) - 2 * OVERLAP), -1):
        # An offset may leave out the space with which a token begins, so the end of the one before is used.
        if (start := offsets[at - 1][1]) and _token_ids(backend, window[start:]) == ids[at:]:
            return at, start
    return None


def _token_ids(backend: Tokenizer, text: str) -> list[int]:
    # Only the batch call can skip the offsets.
    return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids


class Encoder:
    """This encodes text so that a control token typed in a message stays text.

    `escape` puts a Unicode non-character inside each such token before the template sees it. `encode` then finds only
    the template's own control tokens, and takes the marks out again.
    """

    def __init__(self, tokenizer: Any) -> None:
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Its threads would not survive a fork.
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        added = tokenizer.added_tokens_decoder
        special = {token.content for token in added.values() if token.special}
        # Qwen's think and tool tags are added tokens without being marked special.
        self.control: dict[str, int] = {
            token.content: id for id, token in added.items() if token.special or re.fullmatch("<.+>", token.content)
        }
        self.control_pattern = _any_of(self.control)
        self._reply_pattern = _any_of(special | {"<think>", "</think>"})
        # No token spans the start of one of these, so the pieces between them can be encoded apart.
        self._breaks = {
            token.content for token in added.values() if not (token.lstrip or token.single_word or token.normalized)
        }
        self._cache: dict[str, list[int]] = {}
        self._cached = 0

    def escape(self, value: Any, reply: bool = False) -> Any:
        """Mark the control tokens in every string of a JSON value. A reply may keep its tool tags."""
        if isinstance(value, str):
            pattern = self._reply_pattern if reply else self.control_pattern
            return pattern.sub(lambda found: found[0][0] + MARK + found[0][1:], value.replace(MARK, 2 * MARK))
        if isinstance(value, dict):
            return {self.escape(key, reply): self.escape(item, reply) for key, item in value.items()}
        return [self.escape(item, reply) for item in value] if isinstance(value, list) else value

    def encode(self, escaped: str) -> list[int]:
        """Encode escaped text. Each turn of a conversation repeats the earlier ones, so recent pieces are cached."""
        ids: list[int] = []
        starts = [found.start() for found in self.control_pattern.finditer(escaped) if found[0] in self._breaks]
        for start, end in zip([0, *starts], [*starts, len(escaped)], strict=True):
            if (known := self._cache.get(piece := escaped[start:end])) is None:
                if self._cached > CACHED_CHARACTERS:
                    self._cache, self._cached = {}, 0
                known = self._cache[piece] = self._encode_piece(piece)
                self._cached += len(piece)
            ids += known
        return ids

    def far_exceeds(self, escaped: str, limit: int) -> bool:
        """Return whether a mere prefix exceeds the limit. Encoding a whole book would take seconds and gigabytes."""
        size = 8 * (limit + 16)
        while size < len(escaped):
            if len(self._encode_piece(escaped[:size])) > limit + 16:  # The cut may have split a token.
                return True
            size *= 2
        return False

    def _encode_piece(self, escaped: str) -> list[int]:
        if MARK not in escaped:
            return encode_in_windows(self._backend, escaped)
        ids: list[int] = []
        start = 0
        for found in self.control_pattern.finditer(escaped):
            ids += [*self._encode_text(escaped[start : found.start()]), self.control[found[0]]]
            start = found.end()
        return ids + self._encode_text(escaped[start:])

    def decode(self, ids: list[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))

    def _encode_text(self, escaped: str) -> list[int]:
        return encode_in_windows(self._literal, _MARKED.sub(r"\1", escaped))

    @cached_property
    def _literal(self) -> Tokenizer:
        """Return a copy of the tokenizer that encodes control tokens as ordinary text."""
        state = json.loads(self._backend.to_str())
        for token in state["added_tokens"]:
            token["special"] = token["content"] in self.control
        literal = Tokenizer.from_str(json.dumps(state))
        literal.encode_special_tokens = True
        return literal
