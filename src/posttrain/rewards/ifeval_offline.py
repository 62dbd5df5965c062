"""Importing this module patches lm-eval's IFEval checkers, nltk and langdetect to be offline and deterministic."""

from functools import partial
from unittest.mock import patch

import langdetect
import nltk
from nltk.tokenize.punkt import PunktParameters, PunktSentenceTokenizer

with patch.object(nltk, "download"), patch("builtins.print"):
    from lm_eval.tasks.ifeval import instructions_registry, instructions_util

__all__ = ["instructions_registry", "instructions_util", "split_sentences"]

# lm-eval would download a trained Punkt model. An untrained one with the usual abbreviations replaces it.
ABBREVIATIONS = (
    "mr mrs ms dr prof sr jr st gen col lt rep sen vs inc ltd co corp bros ave ft u.s u.k u.n u.s.a d.c n.y a.m p.m "
    "ph.d jan feb aug sep sept oct nov dec"
)

_parameters = PunktParameters()
_parameters.abbrev_types = set(ABBREVIATIONS.split())
_splitter = PunktSentenceTokenizer(_parameters)
split_sentences = _splitter.tokenize
_split_words = partial(nltk.word_tokenize, preserve_line=True)
instructions_util._get_sentence_tokenizer = lambda: _splitter
nltk.word_tokenize = lambda text: [word for sentence in _splitter.tokenize(text) for word in _split_words(sentence)]
langdetect.DetectorFactory.seed = 0
