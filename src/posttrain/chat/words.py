"""Encoding text a word at a time, from memory. Ordinary prose repeats its words."""

import json
import re
from itertools import chain
from typing import Any

MAX_WORDS, MAX_LETTERS = 200_000, 32
# Before a lone space between two visible characters.
_BETWEEN_WORDS = re.compile(r"(?= [\w!-~])(?<=[\w!-~])")
_PROBE = "It's a b c, 1 2 3456 7. (x) - y's é ö 你 好 of the\n\n  z ! ? _ ' s"


def _kinds(component: Any) -> list[dict[str, Any]]:
    state = json.loads(component.__getstate__()) if component else {"pretokenizers": []}
    return list(state.get("pretokenizers", state.get("normalizers", [state])))


def splits_at_words(backend: Any) -> bool:
    """Whether no token can span such a space, or depend on what lies beyond one. Qwen's and GPT-2's cannot."""
    steps, added = _kinds(backend.pre_tokenizer), backend.get_added_tokens_decoder().values()
    if (
        not any(step["type"] == "ByteLevel" for step in steps)
        or any(step["type"] not in ("ByteLevel", "Split", "Digits") or step.get("add_prefix_space") for step in steps)
        or any(step["type"] != "NFC" for step in _kinds(backend.normalizer))
        or any(" " in token.content or token.lstrip or token.rstrip for token in added)
        or getattr(backend.model, "dropout", None)
    ):
        return False

    def pieces(text: str) -> list[str]:
        return [piece for piece, _ in backend.pre_tokenizer.pre_tokenize_str(text)]

    return pieces(_PROBE) == [piece for word in _BETWEEN_WORDS.split(_PROBE) for piece in pieces(word)]


class WordEncoder:
    def __init__(self, backend: Any) -> None:
        self.backend, self.by_word = backend, splits_at_words(backend)
        self.known: dict[str, list[int]] = {}

    def encode(self, text: str) -> list[int]:
        if not self.by_word:
            return self._afresh([text])[0]
        if len(self.known) > MAX_WORDS:
            self.known.clear()
        words = _BETWEEN_WORDS.split(text)
        new = list(set(words).difference(self.known))
        self.known.update(zip(new, self._afresh(new), strict=True))
        ids = list(chain.from_iterable(map(self.known.__getitem__, words)))
        for word in new:
            if len(word) > MAX_LETTERS:
                del self.known[word]
        return ids

    def _afresh(self, texts: list[str]) -> list[list[int]]:
        return [each.ids for each in self.backend.encode_batch_fast(texts, add_special_tokens=False)] if texts else []
