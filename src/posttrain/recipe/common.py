"""Define the strict base class of all settings, and the value types that they share."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from posttrain.utils.errors import suggest

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?", re.ASCII)
UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
APPEND = "+"
"""A key with this ending adds to an inherited list."""


class UnknownKeyError(ValueError):
    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def written_keys(cls) -> list[str]:
        return [each.alias or name for name, each in cls.model_fields.items()]

    @classmethod
    def unknown(cls, key: str) -> str:
        return f"unknown key. {suggest(key, cls.written_keys())}"

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        for key in value:
            if str(key).endswith(APPEND) and (plain := key.removesuffix(APPEND)) in cls.written_keys():
                raise UnknownKeyError(key, f"no other layer has a list to add to. Write the whole list as `{plain}`")
            if key not in cls.written_keys():
                raise UnknownKeyError(key, cls.unknown(key))
        return {key: item for key, item in value.items() if item is not None}

    def dump(self, **options: Any) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, **options)


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


def _as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _safe_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.+-]{0,79}", name):
        raise ValueError(f"{name!r} becomes a folder name: use up to 80 letters, digits, '_', '.', '+' and '-'")
    return name


def seconds(duration: str) -> int:
    return sum(int(count) * UNITS[unit] for count, unit in re.findall(r"(\d+)(\w)", duration))


def validate_duration(text: Any) -> Any:
    if not (isinstance(text, str) and re.fullmatch(r"(\d{1,6}[dhms]){1,4}", text) and seconds(text)):
        raise ValueError(f"{text!r} is not a length of time such as 2d, 24h or 1h30m")
    return text


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"is not a regular expression: {error}") from None
    return pattern


def validate_model_name(model: Any) -> str:
    """Accept a Hub id or an absolute path. Loading has already made a folder's path absolute."""
    if not isinstance(model, str) or not (model.startswith("/") or HUB_ID.fullmatch(model)):
        raise ValueError(f"{model!r} is neither an existing folder nor a Hub id such as Qwen/Qwen3.5-2B-Base")
    return model


def one_of(what: str, choices: tuple[str, ...]) -> AfterValidator:
    def validate(word: str) -> str:
        if word not in choices:
            raise ValueError(f"there is no {what} '{word}'. {suggest(word, choices)}")
        return word

    return AfterValidator(validate)


def _flag_means_defaults(value: Any) -> Any:
    return ({} if value else None) if isinstance(value, bool) else value


def as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


OneOrMany = BeforeValidator(as_list)
OrFlag = BeforeValidator(_flag_means_defaults)
Whole = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=0, lt=2**32)]
Count = Annotated[Whole, Field(ge=1)]
Number = Annotated[float, BeforeValidator(_not_a_flag), Field(ge=0)]
Positive = Annotated[Number, Field(gt=0)]
Share = Annotated[Number, Field(le=1)]
Text = Annotated[str, BeforeValidator(_as_text)]
Name = Annotated[Text, AfterValidator(_safe_name)]
Duration = Annotated[str, BeforeValidator(validate_duration)]
Pattern = Annotated[Text, AfterValidator(_compiles)]
Variable = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
RowKind = Literal["sft", "preference", "prompts", "feedback"]


@dataclass(frozen=True, eq=False)
class ByKind(BeforeValidator):
    """This validator picks a class by `kind`. `candidates` lists the classes that unvalidated settings may have."""

    candidates: Callable[[dict[str, Any]], list[type[Settings]]] = field(kw_only=True)


def by_kind(kinds: Mapping[str, type[Settings]], likely: str = "") -> ByKind:
    """Validate a mapping as the class that its `kind` names.

    One layer of a recipe may leave `kind` to another. If the `likely` kind has all of its keys, no other is imported.
    """

    def candidates(value: dict[str, Any]) -> list[type[Settings]]:
        if (kind := str(value.get("kind"))) in kinds:
            return [kinds[kind]]
        return [kinds[likely]] if likely and value.keys() <= {*kinds[likely].written_keys()} else [*kinds.values()]

    def validate(value: Any) -> Any:
        if value is None:
            raise ValueError("has no value, and nothing of this name is inherited to remove. For defaults, write {}.")
        if not isinstance(value, dict):
            return value
        kind = str(value["kind"])
        if kind not in kinds:
            raise ValueError(f"'{kind}' is not a known kind, and `kind` defaults to the name. {suggest(kind, kinds)}")
        return kinds[kind].model_validate(value)

    return ByKind(validate, candidates=candidates)


_NAMES = """
ar ara arb arabic; bg bul bulgarian български; bn ben bengali; bs bos bosnian; ca cat catalan català;
cs ces cze czech čeština; cy cym welsh; da dan danish dansk; de deu ger german deutsch; el ell gre greek ελληνικά;
en eng english; es spa spanish español; et est ekk estonian eesti; eu eus basque euskara; fa fas pes persian;
fi fin finnish suomi; fr fra fre french français; ga gle irish gaeilge; gl glg galician galego; he heb hebrew;
hi hin hindi; hr hrv croatian hrvatski; hu hun hungarian magyar; id ind indonesian; is isl icelandic íslenska;
it ita italian italiano; ja jpn japanese; ko kor korean; lt lit lithuanian lietuvių; lv lav lvs latvian latviešu;
mk mkd macedonian; mt mlt maltese malti; nl nld dut dutch nederlands; no nor nb nob nn nno norwegian norsk;
pl pol polish polski; pt por portuguese português; ro ron rum romanian română; ru rus russian русский;
sk slk slovak slovenčina; sl slv slovenian slovene slovenščina; sq sqi als albanian; sr srp serbian;
sv swe swedish svenska; sw swa swh swahili; te tel telugu; th tha thai; tr tur turkish türkçe;
uk ukr ukrainian українська; vi vie vietnamese; zh zho cmn chinese
"""
LANGUAGE_CODES = {name.casefold(): entry.split()[0] for entry in _NAMES.split(";") for name in entry.split()}


def language_code(name: str) -> str:
    """Return `de` for de-AT, deu_Latn, German or Deutsch. An unknown name is returned in lower case."""
    word = re.split(r"[-_ (]", name.strip().casefold())[0]
    return LANGUAGE_CODES.get(word, word)


def _valid_language(name: str) -> str:
    if not re.fullmatch("[a-z]{2,3}", code := language_code(name)):
        raise ValueError(f"'{name}' is not a language code such as de or fi")
    return code


LanguageCode = Annotated[str, AfterValidator(_valid_language)]
