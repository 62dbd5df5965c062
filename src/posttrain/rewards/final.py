"""Finding the mathematics that a reply gives as its final answer. Every pattern here takes linear time."""

import re

MAX_ANSWER = 1000

_NUMBER = r"(?:\d++(?:\.\d++)?|\.\d++)"
_SIGN = r"(?:(?<![\w)\]}])-)?(?:\\?[$€£¥] ?-?)?"
VALUE = re.compile(
    rf"{_SIGN}(?<![\d.a-zA-Z])(?<!not )(?:\d++ \d++/\d++|"
    rf"{_NUMBER}(?:[eE][-+]?\d{{1,3}}\b|(?: ?[/^:,] ?(?<!, )-?{_NUMBER}){{1,20}})?)"
    r"(?: ?\\?%| ?(?:π|\\pi\b|√\d++)| (?:thousand|million|billion)\b)?"
)
# A dollar sign opens a formula only if a closing one follows that does not begin another amount.
_FORMULA = re.compile(
    r"\$\$([^$]{1,1000}+)\$\$|\\\[(.{1,1000}?)\\\]|\\\((.{1,1000}?)\\\)|(?<![\\\d])\$((?:\\\$|[^$\n]){1,500}+)\$(?!\d)",
    re.DOTALL,
)
ANSWER_WORDS = (
    "answer|antwort|ergebnis|réponse|résultat|respuesta|risposta|resposta|antwoord|vastaus|svar(?:et)?|odpowiedź|"
    "odpověď|răspuns(?:ul)?|válasz|απάντηση|відповідь|ответ|答案"
)
IS = r"is|was|(?:would|will|must|should) be|ist|lautet|est|es|è|é|on|är|er|to|je|este|είναι|是"
# GSM8K's two marks also open a heading and a list, so they count only before a lone value and on the last line.
_STATED = re.compile(
    r"####(?= *+[^\s*]{1,40}+(?: [^\W\d]{1,20}+)?[ .]*+$)(?! *+\d++[.)] )|^[ *]*+A:(?=[^\n]*+\s*+\Z)|<answer>|"
    rf"(?<![a-z])(?:{ANSWER_WORDS})[ *\"]{{0,4}}+"
    rf"(?:(?:\w{{1,12}} ){{0,4}}?(?:{IS})(?![a-z])[ *]{{0,4}}+:?|[:：=]|(?=\n))",
    re.IGNORECASE | re.MULTILINE,
)
_LEAD = re.compile(
    r"(?:\n- |[\s*_:≈~`\"“„]|(?i:about|approximately|around|roughly|exactly|therefore|thus|then|indeed|simply|just|"
    r"equal to|also|etwa|donc|de|environ)\b,?){0,40}+"
)
_END = re.compile(r"\n|</answer>|[.!?;](?:\s|$)|\*\*|__|[。`\"”\u2600-\u27bf\U0001f300-\U0001faff]|, \"")
# A long word, a letter that is no variable's, or a short word before a further word or number.
_PROSE = re.compile(
    r"(?<![\\a-zA-Z{])(?!(?:sqrt|sin|cos|tan|log|exp|and|inf)\b)[^\W\d_]{3,}|[^\W\d_a-zA-Zπ]"
    r"|(?<![\\\w])(?!ln|pi|x )(?:[a-zA-Z]{2}|[aAI])[,:]? +(?!and\b)[\w$(]|(?<![\\\w])(?i:is|so)\b"
)
_OR = re.compile(r"\b(?:or|oder|ou|tai|eller)\b")


def boxes(text: str) -> list[tuple[int, int, str]]:
    """The start, end and content of each outermost `\\boxed{}` that is closed."""
    found, depth, start, inside = [], 0, 0, 0
    for token in re.finditer(r"\\(?:boxed|fbox) ?\{|\\.|[{}]", text):
        if not depth and len(token[0]) > 2:
            depth, start, inside = 1, token.start(), token.end()
        elif depth and token[0][:2] not in ("\\{", "\\}"):
            depth += token[0].endswith("{") - (token[0] == "}")
            if not depth:
                found.append((start, token.end(), text[inside : token.start()].strip()))
    return found


def final_maths(reply: str) -> str | None:
    """The last box, else the last stated answer, else the last number or formula."""
    if boxed := [box for box in boxes(reply) if box[2]]:
        return _last_boxes(reply, boxed)
    for marker in reversed(list(_STATED.finditer(reply))[-20:]):
        if stated := _stated(reply[marker.end() : marker.end() + MAX_ANSWER]):
            return stated
    return _last_value(reply.strip())


def _last_boxes(reply: str, boxed: list[tuple[int, int, str]]) -> str:
    """Boxes that stand together are one answer: all the roots, or a hedge."""
    together = [boxed.pop()]
    while boxed and re.fullmatch(
        r"(?:[\s$,;]|\\[()\[\], ]|\\quad|\\text\{|\}|and|or|\w ?=)*+", reply[boxed[-1][1] : together[0][0]]
    ):
        together.insert(0, boxed.pop())
    return ", ".join(dict.fromkeys(content for _, _, content in together))


def _formulas(text: str) -> list[re.Match[str]]:
    return [found for found in _FORMULA.finditer(text) if not (found[4] and _PROSE.search(found[4]))]


def _content(formula: re.Match[str]) -> str:
    return next(group for group in formula.groups() if group).strip().rstrip(".")


def _stated(after: str) -> str | None:
    """The value that directly follows a phrase such as "the answer is"."""
    lead = _LEAD.match(after)
    after = after[lead.end() if lead else 0 :]
    if lead and "\n" in lead[0] and re.match(r"\d+[.)] +\S", after):
        return None  # Numbered steps
    formulas = _formulas(after)
    if formulas and formulas[0].start() == 0:
        together = formulas[:1]
        for formula in formulas[1:]:
            if not re.fullmatch(r"[\s,]*(?:and|or)?\s*", after[together[-1].end() : formula.start()]):
                break
            together.append(formula)
        return ", ".join(map(_content, together))
    sentence = _END.split(after, maxsplit=1)[0].strip()
    if _is_maths(sentence):
        return _OR.sub(",", sentence)
    if not (first := VALUE.match(sentence)):
        return None
    if (hedge := _OR.search(sentence, first.end(), first.end() + 20)) and (
        other := VALUE.search(sentence, hedge.end())
    ):
        return f"{first[0]}, {other[0]}"
    worked = re.match(r"\s*[-+*×x/÷][^=]*=", sentence[first.end() :]) and VALUE.search(sentence.rpartition("=")[2])
    return (worked or first)[0]


def _is_maths(text: str) -> bool:
    return (
        any(map(str.isalnum, text))
        and len(text) <= MAX_ANSWER // 4
        and "\n" not in text
        and not _PROSE.search(_OR.sub(",", text))
    )


def _last_value(reply: str) -> str | None:
    line = reply.rpartition("\n")[2].strip(" *").rstrip(".")
    if _is_maths(line) and not _formulas(line) and (line == reply.strip(" *").rstrip(".") or "\\" in line):
        return _OR.sub(",", line)
    bold = [text for text in re.findall(r"\*\*([^*\n]{1,100})\*\*", reply.rpartition("\n")[2]) if VALUE.search(text)]
    text = bold[0] if len(bold) == 1 else re.sub(r"<<[^<>\n]{1,200}>>", "", reply[-20 * MAX_ANSWER :])
    formulas, values = _formulas(text), list(VALUE.finditer(text))
    # In "18 such $n$", the number is the answer.
    formulas = [
        formula for formula in formulas if not (values and len(_content(formula)) == 1 and _content(formula).isalpha())
    ]
    if formulas and (not values or formulas[-1].end() >= values[-1].end()):
        return _content(formulas[-1])
    if not values:
        return None
    if latex := re.search(r"-?[\d.]{0,20}(?:\\[a-z]+(?:\{[^{}]{0,50}\}){1,2})+$", text[: values[-1].end() + 1][-200:]):
        return latex[0]
    hedged = len(values) > 1 and _OR.fullmatch(text[values[-2].end() : values[-1].start()].strip())
    return ", ".join(value[0] for value in values[-2 if hedged else -1 :])
