"""Read the loss flags and quality labels by which a data set says that a reply is not to be learned."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from posttrain.data.values import BOOLEANS, TrackedColumns, as_fields, as_flag, as_word, from_json, maybe_messages
from posttrain.recipe.common import as_list
from posttrain.recipe.source import REPLY_COLUMNS
from posttrain.utils.errors import RowError

_FlagKind = Literal["learned", "skipped", "spans", "mask", "label"]

# Names are matched without their underscores, so that `lossMask` is `loss_mask`.
_FLAG_NAMES: dict[_FlagKind, str] = {
    # OpenAI writes `weight`, ms-swift `loss`, axolotl `train` or `training`, and slime `step_loss_mask`.
    "learned": "weight|supervised?|(is|do|should|has|use|with|compute|calculate|step|(include|use)(in|for))?"
    "(loss|train|training|trainable|learn|learnable)(mask|weight|scale|flag|on|onturn|onthis)?",
    # torchtune writes `masked`.
    "skipped": "(is)?masked|maskout|ignore|(no|not|dont|donot|skip|ignore|mask|disable|exclude)(from|in|for)?"
    "(loss|train|training|trainable)",
    # axolotl can flag ranges of characters.
    "spans": "train(ing)?details?",
    "mask": "mask",
    "label": "label",
}
PARTLY_MASKED = "only a part of a reply is marked for training, and a reply is learned whole or not at all"

LabelMeaning = Literal["quality", "class", "unknown"]

# These say nothing but whether the reply is good.
VERDICTS = ("kto_tag", "kto_label", "desirable", "is_desirable", "is_good", "is_correct", "thumbs_up")
LABELS = (*VERDICTS, "correct", "label")
AMBIGUOUS = (
    "`label` could mark the reply as bad, or name a class: "
    "write `columns: {kto_tag: label}` for the first, or `columns: {label: null}`"
)
NO_RATED_REPLY = (
    "a label could mark `answer` as wrong, or judge a reply that the row does not hold: "
    "select the rows with `where`, or write `columns: {is_correct: null}` with the label's name"
)
_WORDS = {
    **BOOLEANS,
    **dict.fromkeys(("good", "desirable", "chosen", "accepted", "thumbs_up"), True),
    **dict.fromkeys(("bad", "undesirable", "rejected", "thumbs_down"), False),
}
_CLASSES = {"positive": True, "negative": False}
# In a stage that learns from feedback, these columns and words can mean nothing else either.
FEEDBACK = (*VERDICTS, "label", "correct", "feedback", "thumbs", "vote")
_FEEDBACK = {
    **_WORDS,
    **_CLASSES,
    **dict.fromkeys(("up", "thumbsup", "thumb_up", "upvote", "like", "liked", "helpful", "+1", "👍"), True),
    **dict.fromkeys(("down", "thumbsdown", "thumb_down", "downvote", "dislike", "disliked", "unhelpful", "👎"), False),
}
# If this many rows have a single reply for each label, it is no coincidence.
MIN_ROWS = 20


@lru_cache(1024)
def _flag_kind(name: str) -> _FlagKind | None:
    letters = re.sub("[-_ ]", "", name[:100])
    return next((sense for sense, names in _FLAG_NAMES.items() if re.fullmatch(names, letters)), None)


def is_flag(name: str) -> bool:
    """Return whether the name alone says what true and false mean."""
    return _flag_kind(name) in ("learned", "skipped")


def loss_flags(given: dict[str, Any]) -> dict[str, bool]:
    """Return each loss flag of a reply or of one of its parts, with whether it allows training on it."""
    found = {name: _allows_training(name, value) for name, value in given.items() if _flag_kind(name) and value != ""}
    return {name: learned for name, learned in found.items() if learned is not None}


def no_loss_flags(given: dict[str, Any]) -> set[str]:
    """Return the flags that only switch the loss off, as it always is for a turn that is not the assistant's."""
    off = {"learned": [False], "label": [False], "skipped": [True], "mask": [False, True]}
    return {name for name, value in given.items() if as_flag(value) in off.get(_flag_kind(name) or "", [])}


def all_or_none(learned: list[bool]) -> bool:
    """Return whether a reply is learned, given the flags of its parts. Raise `RowError` if they disagree."""
    if len(set(learned)) > 1:
        raise RowError(PARTLY_MASKED)
    return all(learned)


def _allows_training(name: str, value: Any) -> bool | None:
    """Return whether a flag allows training, or None if the field is not a flag after all."""
    if (sense := _flag_kind(name)) == "spans":
        spans = as_list(from_json(value, "a reply's spans") or [])
        entries = [as_fields(span, f"an entry of `{name}`") for span in spans]
        return all_or_none([all(loss_flags(entry).values()) for entry in entries])
    if sense == "label":  # NeMo keeps a description of the reply here.
        return BOOLEANS.get(as_word(value))
    if sense == "mask" and as_word(value) not in BOOLEANS:
        raise RowError("a reply's `mask` could select it for the loss or hide it: name it `loss_mask` or `masked`")
    if (said := as_flag(value)) is not None:
        return said == (sense == "learned")
    try:
        scale = float(as_word(value).replace(",", "."))
    except ValueError:
        scale = -1
    if sense != "learned" or not scale >= 0:
        raise RowError(f"a reply's `{name[:40]}` is neither true nor false")
    # Replies are not weighted, so any other scale is reported as ignored.
    return bool(scale) if scale in (0, 1) else None


class _Labelled(NamedTuple):
    label: str
    reply: str
    column: str


def is_bad(given: TrackedColumns, meaning: LabelMeaning | None) -> bool:
    """Return whether a label marks the row's reply as bad, as in KTO sets. `meaning` is that of `label`."""
    for name in given.filled(VERDICTS):
        if (good := _is_good(given[name])) is None:
            raise RowError(f"`{name}` is neither true nor false")
        if not good:
            return True
    # Anything else under this name is the right answer.
    if as_word(given.peek("correct")) in BOOLEANS and "correct" not in given.mapped and not as_flag(given["correct"]):
        return True
    if (good := _is_good(given.peek("label"))) is None or not _may_rate_reply(given):
        return False
    meaning = meaning or label_meaning([given])
    if meaning == "unknown" and not good:
        raise RowError(AMBIGUOUS)
    return meaning != "class" and not _is_good(given["label"])


def says_bad(value: Any) -> bool:
    return _is_good(value) is False


def is_desirable(given: TrackedColumns) -> bool:
    """Return what a row of feedback says of its reply. Raise `RowError` if it says nothing clear."""
    if not (names := given.filled(FEEDBACK)):
        raise RowError("no `label` that marks the reply as good or bad (`columns: {label: NAME}` can name it)")
    # A comment may stand under `feedback` beside the verdict, and a class under `label`.
    said = {
        name: _feedback(given[name]) for name in names if name in VERDICTS or _feedback(given.peek(name)) is not None
    }
    if unclear := [name for name, value in said.items() if value is None] if said else names:
        raise RowError(f"`{unclear[0]}` is neither good nor bad, as true and false, 1 and 0, or up and down would be")
    if len(by_verdict := {value: name for name, value in said.items()}) > 1:
        raise RowError(f"`{by_verdict[True]}` and `{by_verdict[False]}` disagree")
    return True in by_verdict


def _feedback(value: Any) -> bool | None:
    word = re.sub(r"[ -](?=[a-z])", "_", re.sub("[\ufe0f\U0001f3fb-\U0001f3ff]", "", as_word(value)))
    return _FEEDBACK.get(word, _is_good(value))


def is_masked_row(given: TrackedColumns) -> bool:
    """Return whether a flag masks the whole row. Only `weight` may be a number, as others could be measurements."""
    flags = [name for name in given if is_flag(name) and (name == "weight" or as_word(given.peek(name)) in BOOLEANS)]
    usable = {name: given[name] for name in flags if as_flag(given.peek(name)) is not None}
    return not all(loss_flags(usable).values())


def label_meaning(rows: Iterable[TrackedColumns]) -> LabelMeaning | None:
    """Infer whether `label` names a class, from which the reply follows, or rates the reply's quality."""
    if not (found := [each for row in rows if (each := _labelled(row))]):
        return None
    if 10 * sum(_is_good(each.label) is None for each in found) > len(found):
        return "class"
    worded, many = any(each.label in _WORDS for each in found), len(found) >= MIN_ROWS
    as_in_kto = all(each.column in ("completion", "messages", "conversations") for each in found)
    if all(_restates_label(each) for each in found):
        return "unknown" if worded and as_in_kto and not many else "class"
    labels = len({each.label for each in found})
    follows = labels == len({(each.label, each.reply) for each in found})
    if worded:
        return "class" if follows and many and not as_in_kto else "quality"
    if follows:
        return "class" if many or (len(found) > labels and not as_in_kto) else "unknown"
    # TRL's KTO rows have a `completion`. Beside messages, 0 and 1 are as likely to be classes.
    return "quality" if all(each.column == "completion" for each in found) else "unknown"


def _is_good(value: Any) -> bool | None:
    return False if as_word(value) in ("-1", "-1.0") else _WORDS.get(as_word(value), as_flag(value))


def _may_rate_reply(given: TrackedColumns) -> bool:
    """Return whether `label` may rate the reply. Beside options, a number or letter names the right one."""
    beside_options = given.filled(("choices", "options")) and as_word(given.peek("label")) not in _WORDS
    return "label" not in given.mapped and not beside_options


def _labelled(given: TrackedColumns) -> _Labelled | None:
    if not (label := as_word(given.peek("label"))) or not _may_rate_reply(given):
        return None
    if not (holders := given.filled((*REPLY_COLUMNS, "messages", "conversations"))):
        return None
    reply = maybe_messages(given.peek(holders[0]))
    reply = reply[-1] if isinstance(reply, list) and reply else reply
    reply = reply.get("content", reply.get("value")) if isinstance(reply, dict) else reply
    return _Labelled(label, str(reply).strip().lower(), holders[0])


def _restates_label(row: _Labelled) -> bool:
    first = re.split(r"[^\w-]", row.reply[:20])[0]
    return _CLASSES.get(first, as_flag(first)) == _is_good(row.label)
