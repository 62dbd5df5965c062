"""Check the constraints of the `ifeval` reward, in the sandbox.

IFEval's constraints use lm-eval's checkers, without their random defaults. The 25 named constraints of AllenAI's RLVR
sets have their own checkers, because their prompts ask for other things ("exactly", "around", "at most").
"""

import inspect
import random
import re
from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any

import langdetect
from langdetect import detector_factory
from langdetect.detector_factory import init_factory

from posttrain.recipe.common import as_list
from posttrain.rewards.content import count_occurrences, count_words, is_json
from posttrain.rewards.ifeval_additions import ADDED_CHECKS, RENAMED
from posttrain.rewards.ifeval_offline import instructions_registry, instructions_util
from posttrain.utils.errors import RowError

ConstraintCheck = Callable[[str], bool]
# lm-eval reads these arguments as regular expressions.
_REGEX_KEYS = ("keyword", "keywords", "forbidden_words", "section_spliter")
_CAPITALS = re.compile(r"\b[A-Z]+\b")
_count_sentences = instructions_util.count_sentences


def _meets(count: int, n: int, quantifier: str, slack: int | None = None) -> bool:
    near = abs(count - n) <= (slack or max(1, round(n / 10)))
    return {"at least": count >= n, "at most": count <= n, "around": near}[quantifier]


def _count_present(text: str, words: list[str]) -> int:
    return sum(bool(count_occurrences(text, word)) for word in words)


def _is_in_language(text: str, language: str) -> bool:
    init_factory()
    if language not in {code.partition("-")[0] for code in detector_factory._factory.langlist} | {"zh-cn", "zh-tw"}:
        raise RowError(f"the language '{str(language)[:20]}' cannot be detected")
    try:
        found = langdetect.detect(text)
        return language in (found, found.partition("-")[0])
    except langdetect.LangDetectException:
        return False


def _count_parts(text: str, divider: str) -> int:
    parts = text.split(divider)
    return len(parts) if all(part.strip() for part in parts) else 0


def _opens_paragraph(text: str, n: int, first_word: str, i: int) -> bool:
    paragraphs = re.split(r"\n{2,}", text)
    return len(paragraphs) == n and paragraphs[i - 1].lstrip().casefold().startswith(first_word.casefold())


def _two_responses(text: str) -> bool:
    return _count_parts(text, "******") == len({part.strip() for part in text.split("******")}) == 2


_RLVR_CHECKS: dict[str, Callable[..., bool]] = {
    "verify_keywords": lambda text, keyword_list: all(word.casefold() in text.casefold() for word in keyword_list),
    "verify_keyword_frequency": lambda text, word, n: count_occurrences(text, word) == n,
    "validate_forbidden_words": lambda text, forbidden_words: (
        not any(count_occurrences(text, w) for w in forbidden_words)
    ),
    "verify_letter_frequency": lambda text, letter, n: text.casefold().count(letter.casefold()) == n,
    "validate_response_language": _is_in_language,
    "verify_paragraph_count": lambda text, n: _count_parts(text, "* * *") == n,
    "validate_word_constraint": lambda text, n, quantifier: _meets(count_words(text), n, quantifier),
    "verify_sentence_constraint": lambda text, n, quantifier: _meets(_count_sentences(text), n, quantifier, 1),
    "validate_paragraphs": _opens_paragraph,
    "verify_postscript": lambda text, postscript_marker: bool(text.partition(postscript_marker)[2].strip()),
    "validate_placeholders": lambda text, n: len(re.findall(r"\[[^\[\]\n]*\]", text)) >= n,
    "verify_bullet_points": lambda text, n: len(re.findall(r"^[ \t]*[*-] ", text, re.MULTILINE)) == n,
    "validate_title": lambda text: bool(re.search(r"<<[^<>\n]*\w[^<>\n]*>>", text)),
    "validate_choice": lambda text, options: 0 < _count_present(text, options) < max(2, len(options)),
    "validate_highlighted_sections": lambda text, n: len(re.findall(r"\*[^*\s][^*\n]*\*", text)) >= n,
    "validate_sections": lambda text, n, section_splitter: text.count(section_splitter) == n,
    "validate_json_format": is_json,
    "validate_repeat_prompt": lambda text, original_prompt: text.startswith(original_prompt.strip()),
    "validate_two_responses": _two_responses,
    "validate_uppercase": lambda text: text.isupper(),
    "validate_lowercase": lambda text: text.islower(),
    "validate_frequency_capital_words": lambda text, n, quantifier: _meets(len(_CAPITALS.findall(text)), n, quantifier),
    "validate_end": lambda text, end_phrase: text.endswith(end_phrase.strip()),
    "validate_quotation": lambda text: len(text) > 1 and text[0] == text[-1] == '"',
    "validate_no_commas": lambda text: "," not in text,
}


def _rlvr_check(constraint: dict[str, Any]) -> ConstraintCheck:
    name = str(constraint["func_name"])
    if name not in _RLVR_CHECKS:
        raise RowError(f"the constraint '{name[:60]}' is not one of the RLVR sets'")
    return _with_arguments(name, _RLVR_CHECKS[name], constraint)


def _with_arguments(name: str, function: Callable[..., bool], given: dict[str, Any]) -> ConstraintCheck:
    wanted = list(inspect.signature(function).parameters.values())[1:]
    if missing := [each.name for each in wanted if each.name not in given and each.default is each.empty]:
        raise RowError(f"the constraint '{name}' lacks {', '.join(missing)}")
    check = partial(function, **{each.name: given[each.name] for each in wanted if each.name in given})
    return lambda reply: check(reply.strip())


def _escaped(value: Any) -> Any:
    return [_escaped(item) for item in value] if isinstance(value, list) else re.escape(str(value).strip())


def _ifeval_check(name: str, options: dict[str, Any], prompt: str) -> ConstraintCheck:
    if name in ADDED_CHECKS:
        return _with_arguments(name, ADDED_CHECKS[name], options | {"prompt": prompt})
    if (name := RENAMED.get(name, name)) not in instructions_registry.INSTRUCTION_DICT:
        raise RowError(f"the constraint '{name[:60]}' is not one of IFEval's, nor one that AllenAI added")
    if name == "language:response_language":
        # lm-eval's checker passes a reply without letters, and lacks Swedish, Dutch and others.
        return _rlvr_check({"func_name": "validate_response_language"} | options)
    checker = instructions_registry.INSTRUCTION_DICT[name](name)
    wanted = checker.get_instruction_args_keys() or []
    given = {key: _escaped(value) if key in _REGEX_KEYS else value for key, value in options.items() if key in wanted}
    given |= {key: [given[key]] for key in ("keywords", "forbidden_words") if isinstance(given.get(key), str)}
    if given.get("postscript_marker") not in (None, "P.S.", "P.P.S"):  # It has patterns of its own for these two.
        given["postscript_marker"] = _escaped(given["postscript_marker"])
    if "prompt_to_repeat" in wanted and prompt:
        given.setdefault("prompt_to_repeat", prompt)
    # The checker puts a random letter in the place of "#" or "ä", and draws whatever else it finds missing or odd.
    symbol = given["letter"].lower() if len(str(given.get("letter", ""))) == 1 else None
    before = random.getstate()
    try:
        checker.build_description(**given | ({"letter": "a"} if symbol else {}))
    except (ValueError, TypeError, AttributeError):
        before = ()
    if random.getstate() != before:
        raise RowError(f"the constraint '{name}' needs valid kwargs for {', '.join(wanted)}")
    if symbol:
        checker._letter = symbol
    if name == "keywords:forbidden_words":  # lm-eval's word boundaries never find "C++".
        words = [str(word).strip() for word in as_list(options["forbidden_words"])]
        return _rlvr_check({"func_name": "validate_forbidden_words", "forbidden_words": words})
    if name == "detectable_format:json_format":
        return lambda reply: is_json(re.sub(r"^```(?:json)?|```$", "", reply.strip(), flags=re.IGNORECASE))
    return checker.check_following


def _checks(asked: dict[str, Any], prompt: str) -> list[ConstraintCheck]:
    if "constraint" in asked:
        return [_rlvr_check(asked["constraint"])]
    if len(asked["instruction_id_list"]) != len(asked["kwargs"]):
        raise RowError("`instruction_id_list` and `kwargs` differ in length")
    return [_ifeval_check(*pair, prompt) for pair in zip(asked["instruction_id_list"], asked["kwargs"], strict=True)]


def load_checker() -> Callable[[dict[str, Any], str, str], float]:
    """Return a function that gives the share of a row's constraints that a reply meets."""
    langdetect.detect("Its profiles load at the first use.")
    return lambda asked, prompt, reply: fmean(bool(check(reply)) for check in _checks(asked, prompt))


def load_validator() -> Callable[[dict[str, Any], str], str | None]:
    def find_fault(asked: dict[str, Any], prompt: str) -> str | None:
        """Return why a row's constraints cannot be checked, or None if they can."""
        try:
            for check in _checks(asked, prompt):
                check("A reply.")
        except RowError as error:
            return str(error)
        return None

    return find_fault
