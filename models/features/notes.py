"""Tokenize a note into unigram and bigram counts."""

import re
from collections import Counter
from functools import lru_cache
from itertools import pairwise

_WORD = re.compile(r"[^\W\d_]+")
_SENTENCE_END = re.compile(r"(?<!\bDr)(?<!\bMr)(?<!\bMs)(?<!\bMrs)[.!?:;\n]")
_WORD_LENGTHS = range(3, 25)
_TITLES = frozenset({"dr", "mr", "ms", "mrs", "prof"})
_ABBREVIATIONS = frozenset({"DKA", "CGM", "HbA", "BG", "ED", "ER", "ICU", "PICU", "IV", "MDI"})

#: The token kind for a word seen in lower case or as a known abbreviation. It is never a model input: training uses it
#: to keep names out of the vocabulary.
PLAIN_TOKEN_KIND = "plain"


@lru_cache(maxsize=32)  # training tokenizes each note at two or more as-of dates
def tokenize_note(kind: str, text: str) -> tuple[tuple[str, int], ...]:
    counts = Counter({f"note|{kind}": 1})
    for sentence in _SENTENCE_END.split(text):
        raw_words = _WORD.findall(sentence)
        words = _redact_names(raw_words)
        for word, raw_word in zip(words, raw_words, strict=True):
            if word and (raw_word == word or raw_word in _ABBREVIATIONS):
                counts[f"{PLAIN_TOKEN_KIND}|{word}"] = 1
        counts[f"note_length|{kind}"] += len(words)
        counts.update(f"word|{word}" for word in words if len(word) in _WORD_LENGTHS)
        # Short words count in pairs: "no ketones" is not "ketones".
        counts.update(f"pair|{first} {second}" for first, second in pairwise(words) if first and second)
    return tuple(counts.items())


def _redact_names(words: list[str]) -> list[str]:
    """Lower-case `words`, replacing likely names with "".

    A clinician's name is frequent enough to enter the vocabulary. A likely name follows a title, or is in title case
    other than at the start of a sentence. "SMITH" and "McDonald" are not detected, but get no `PLAIN` token.
    """
    starts_sentence = len(words) > 1 and not words[1].istitle()
    redacted = []
    for index, word in enumerate(words):
        is_name = (
            (word.istitle() and not starts_sentence)
            if index == 0
            else word.istitle() or words[index - 1].lower() in _TITLES
        )
        redacted.append("" if is_name or len(word) > _WORD_LENGTHS[-1] else word.lower())
    return redacted
