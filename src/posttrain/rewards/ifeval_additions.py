"""Check the constraints that AllenAI added to IFEval's for training, which Dolci's RL data uses.

Each follows the words that the model is shown. Where AllenAI's own checker asks for more that does not contradict them,
so does this one. A reply that a vacuous reading would pass, such as "a" for a palindrome, does not pass.
"""

import re
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from posttrain.recipe.common import as_list
from posttrain.rewards.content import count_occurrences
from posttrain.rewards.ifeval_offline import split_sentences

_WORD = re.compile(r"[^\W_]+(?:['’-][^\W_]+)*")
_JOINT = re.compile(r"[.!?]+[\"'”’)]?-(?=\S)")
_DIVIDER = re.compile(r"\*\*\*|\* \* \*")
MIN_PALINDROME, MIN_PHRASE_LETTERS, MAX_PHRASE_WORDS = 3, 9, 12


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def _sentences(text: str) -> list[str]:
    """A line break ends a sentence too, or leaving out the full stops would make any text a single one."""
    return [each for line in text.splitlines() for each in split_sentences(line) if _words(each)]


def _keyword(given: Any) -> list[str]:
    """Return the words of a keyword, which some rows hold as a list of one."""
    return _words(str(as_list(given)[0]))


def _has_palindrome(text: str) -> bool:
    """It may be a phrase. A number or one repeated letter, as in "www", is none."""
    words = [word for word in _words(text) if word.isalpha()]
    runs = (
        "".join(words[start : start + size]) for start in range(len(words)) for size in range(1, MAX_PHRASE_WORDS + 1)
    )
    long = [*words, *(run for run in runs if len(run) >= MIN_PHRASE_LETTERS)]
    return any(len(run) >= MIN_PALINDROME and len(set(run)) > 1 and run == run[::-1] for run in long)


def _count(text: str, keyword: Any) -> int:
    return count_occurrences(text, str(as_list(keyword)[0]).strip())


def _is_copy(text: str, original: str) -> bool:
    return text.strip().casefold() == original.strip().casefold()


def _compares(count: int, relation: str, n: int) -> bool:
    return {"at least": count >= n, "less than": count < n}[relation]


def _varies_phrase(text: str, phrase: str, small_n: int) -> bool:
    """Count the runs of words that differ from the phrase in one word, which is neither its first nor its last."""
    wanted, words = _words(phrase), _words(text)
    runs = (words[start : start + len(wanted)] for start in range(len(words) - len(wanted) + 1))
    changes = [sum(map(str.__ne__, run, wanted)) for run in runs if (run[0], run[-1]) == (wanted[0], wanted[-1])]
    return changes.count(1) == small_n and 0 not in changes


def _copies_span(text: str, prompt_to_repeat: str, n_start: int, n_end: int) -> bool:
    """The prompt includes the last index, and AllenAI's checker does not, so either will do."""
    return any(_is_copy(text, prompt_to_repeat[n_start:end]) for end in (n_end, n_end + 1))


def _copies_often(text: str, prompt_to_repeat: str, n: int) -> bool:
    return [_is_copy(part, prompt_to_repeat) for part in text.split("******")] == n * [True]


def _joins_sentences(text: str) -> bool:
    rest, joints = _JOINT.subn(" ", text)
    return bool(joints) and len(_sentences(rest)) == 1 and not re.search(r"[.!?]-\s", text)


def _avoids_next_letter(text: str) -> bool:
    initials = [word[0] for word in _words(text)]
    return not any(one.isalpha() and ord(other) - ord(one) == 1 for one, other in pairwise(initials))


def _wraps_bigrams(text: str) -> bool:
    """A last word that has no partner may stand alone, wrapped or not."""
    pair, last = r"<<[^\s<>]+\s+[^\s<>]+>>[^\w<>]*", r"(?:<<[^\s<>]+>>[^\w<>]*|[^\s<>]+)?"
    return bool(re.fullmatch(f"(?:{pair})+{last}", text))


def _appears_as_asked(text: str, prompt: str, keyword: str, frequency: int, relation: str = "") -> bool:
    """The rows name a `relation`, but their prompts ask for an exact count unless they spell it out."""
    stated = relation and re.search(rf"{re.escape(str(keyword))}\W+(\w+ ){{0,3}}{relation} {frequency}\b", prompt)
    return _compares(_count(text, keyword), relation, frequency) if stated else _count(text, keyword) == frequency


def _has_two_paragraphs(text: str, divider: re.Pattern[str]) -> bool:
    parts = divider.split(text)
    return sum(map(bool, map(str.strip, parts))) == 2 and all(map(str.strip, parts[1:-1]))


def _sentences_have(text: str, word: Any, place: int) -> bool:
    return {_words(each)[place] for each in _sentences(text)} == set(_keyword(word))


def _is_composed(text: str, n_sent: int, n_words: int) -> bool:
    shape = [[len(_words(each)) for each in _sentences(part)] for part in _DIVIDER.split(text.strip("* \n"))]
    return shape == 3 * [n_sent * [n_words]]


def _stands_at(text: str, keyword: str, n: int, m: int) -> bool:
    sentences = [_words(each) for each in _sentences(text)][n - 1 : n]
    return [words[m - 1 : m] for words in sentences] == [_keyword(keyword)]


def _ends_as_it_starts(text: str) -> bool:
    return len(words := _words(text)) > 1 and words[0] == words[-1] and text[-1].isalnum()


# A check's first parameter is the reply. `prompt` is the row's, and the others come from its `kwargs`.
ADDED_CHECKS: dict[str, Callable[..., bool]] = {
    "copy:repeat_phrase": _varies_phrase,
    "copy:copy": lambda text, prompt_to_repeat: _is_copy(text, prompt_to_repeat),
    "copy:copying_simple": lambda text, prompt_to_repeat: _is_copy(text, prompt_to_repeat),
    "copy:copying_multiple": _copies_often,
    "new:copy_span_idx": _copies_span,
    "detectable_format:sentence_hyphens": _joins_sentences,
    "detectable_format:square_brackets": lambda text: bool(re.fullmatch(r"(?:\[[^\s\[\]]+\][^\w\[\]]*)+", text)),
    "detectable_format:bigram_wrapping": _wraps_bigrams,
    "keywords:no_adjacent_consecutive": _avoids_next_letter,
    "keywords:word_once": lambda text, keyword: _count(text, keyword) == 1,
    "keywords:word_count_different_numbers": _appears_as_asked,
    "keywords:exclude_word_harder": lambda text, keyword: not _count(text, keyword),
    "keywords:palindrome": _has_palindrome,
    "keywords:keyword_specific_position": _stands_at,
    "keywords:start_end": _ends_as_it_starts,
    "paragraphs:paragraphs": lambda text: _has_two_paragraphs(text, _DIVIDER),
    "paragraphs:paragraphs2": lambda text: _has_two_paragraphs(text, re.compile(r"\n\n")),
    "first_word:first_word_sent": lambda text, first_word: _sentences_have(text, first_word, 0),
    "first_word:first_word_answer": lambda text, first_word: _words(text)[:1] == _keyword(first_word),
    "last_word:last_word_sent": lambda text, last_word: _sentences_have(text, last_word, -1),
    "last_word:last_word_answer": lambda text, last_word: _words(text)[-1:] == _keyword(last_word),
    "punctuation:punctuation_dot": lambda text: "." not in text,
    "punctuation:punctuation_exclamation": lambda text: "!" not in text,
    "count:lowercase_counting": lambda text, n: sum(map(str.islower, _WORD.findall(text))) <= n,
    "count:counting_composition": _is_composed,
    "count:count_unique": lambda text: len(set(words := _words(text))) == len(words),
    "count:count_increment_word": lambda text, keyword1, keyword2: (
        [_count(text, keyword1), _count(text, keyword2)] == [1, 2]
    ),
    "letters:letter_counting": lambda text, n, relation: _compares(sum(map(str.isalpha, text)), relation, n),
}
# This one is IFEval's own under another name.
RENAMED = {"letters:letter_counting2": "keywords:letter_frequency"}
