"""Multiple choice: 1 if the reply settles on the right letter."""

import re

from posttrain.chat.think import Reply
from posttrain.data.normalise import Row
from posttrain.errors import RowError
from posttrain.recipe.rewards import Reward
from posttrain.rewards.base import Grader
from posttrain.rewards.final import ANSWER_WORDS, IS

_OPEN = r"(?:\\boxed\{|\\text(?:bf)?\{|\\\(|[\s*_$(\[\"'`“]){0,20}+"
# A lone "a" or "I" is usually a word, so a letter counts only where it is marked as the answer or stands alone.
_NO_WORD = r"(?![-'’]| (?!because|since|as\b|is\b|or\b|and\b|which|with)[a-z])"
_LETTER = rf"([B-H]\b(?![-'’]\w)|[A-Z]\b{_NO_WORD}|[a-z](?=[)\]]|[ .*]*+$))"
_STATED = re.compile(
    rf"(?i:\b(?:{ANSWER_WORDS}|option|choice)\b[ *]{{0,4}}+"
    rf"(?:(?:(?!not\b)\w{{1,12}} ){{0,4}}?(?:{IS})\b|[:=]|(?=\n))[\s:*]*+"
    rf"(?:(?:therefore|thus|clearly|definitely|probably|likely|most|option|choice|letter)\b,? )*+){_OPEN}{_LETTER}"
    rf"|(?:\\boxed\{{|<answer>|####){_OPEN}([A-Za-z])(?=[)}}*.:<]| *+$)"
    r"|\b([A-Z])[)*]*+ is (?:the )?(?:correct|right|best|answer)\b",
    re.MULTILINE,
)
_LEADING = re.compile(rf"{_OPEN}(?:([A-Za-z])[\s.:)\]*_$\"'`]*+$|([A-Z])[.:)](?![A-Za-z]\.)|([a-z])\))")
_MARKED = re.compile(
    r"\(([A-Z])\)|\*\*([A-Z])[.)]?\*\*|\b(?i:option|choice|choose|pick|select|go with) ([A-Z])\b|\b([B-HJ-Z])\.?\s*+$"
)
_SECOND = re.compile(
    r"[)*\s]*+(?:or|and|/|,(?= [A-Z](?:,| or\b| and\b|\.?$)))[\s(*]*+[A-Z]\b(?!'| (?!or\b|and\b)[a-z])"
)


def _letter(found: re.Match[str]) -> str:
    return next(group for group in found.groups() if group).upper()


def chosen_letter(reply: str) -> str | None:
    """The last stated answer, else the one letter that the reply marks. Hedging between two chooses neither."""
    reply = re.sub(r"\s{3,}", lambda gap: "\n" if "\n" in gap[0] else " ", reply)
    if stated := list(_STATED.finditer(reply)):
        return None if _SECOND.match(reply, stated[-1].end()) else _letter(stated[-1])
    leading = {_letter(found) for line in reply.splitlines() if (found := _LEADING.match(line))}
    letters = leading | {_letter(found) for found in _MARKED.finditer(reply)}
    hedged = re.search(r"\b[A-Z][)*]* (?:or|and) [(*]*[A-Z]\b", reply)
    return letters.pop() if len(letters) == 1 and not hedged else None


class Implementation(Grader[Reward]):
    def check(self, row: Row) -> None:
        if "answer" not in row:
            raise RowError("no answer to score against")
        if not isinstance(row["answer"], str) or chosen_letter(row["answer"]) is None:
            raise RowError("the answer is not a letter, which the choice reward needs")

    def score(self, reply: Reply, row: Row) -> float:
        return chosen_letter(reply.answer) == chosen_letter(row["answer"])
