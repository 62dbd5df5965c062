"""Languages by their two-letter code, however a recipe or a row names them."""

import re
from typing import Annotated

from pydantic import AfterValidator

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
CODES = {name.casefold(): entry.split()[0] for entry in _NAMES.split(";") for name in entry.split()}


def language_code(name: str) -> str:
    """`de` for de-AT, deu_Latn, German or Deutsch. An unknown name stays, in lower case."""
    word = re.split(r"[-_ (]", name.strip().casefold())[0]
    return CODES.get(word, word)


def _checked(name: str) -> str:
    if not re.fullmatch("[a-z]{2,3}", code := language_code(name)):
        raise ValueError(f"'{name}' is not a language code such as de or fi")
    return code


Language = Annotated[str, AfterValidator(_checked)]
