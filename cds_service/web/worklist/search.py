"""Match and sort names regardless of case, accents, apostrophes and name order."""

import re
import unicodedata

# These letters have no Unicode decomposition.
_BASE_LETTERS = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "ð": "d", "ı": "i", "æ": "ae", "œ": "oe", "þ": "th"})
_APOSTROPHES = re.compile("['‘’‛ʼʻʹ`´′＇]")
_WORD = re.compile(r"[^\W_]+")
_PUNCTUATION = re.compile(r"[^\w\s]|_")
# A shorter part of a generated id would match a name or an MRN by chance.
_MIN_PARTIAL_ID_LENGTH = 8


def split_words(text: str) -> list[str]:
    return _WORD.findall(_fold_text(text))


def _fold_text(text: str) -> str:
    text = unicodedata.normalize("NFKD", _APOSTROPHES.sub("", text)).casefold()
    if not text.isascii():
        text = "".join(char for char in text.translate(_BASE_LETTERS) if not unicodedata.combining(char))
    return text


class SearchQuery:
    def __init__(self, text: str) -> None:
        self._words = [word for word in split_words(text) if word != "mrn"]
        self._id = text.strip().casefold().removeprefix("patient/")

    def matches(self, patient_id: str, *values: str | None) -> bool:
        """Return whether the query names `patient_id`, or each of its words occurs in one of `values`."""
        patient_id = patient_id.casefold()
        if self._id == patient_id or (len(self._id) >= _MIN_PARTIAL_ID_LENGTH and self._id in patient_id):
            return True
        # Hyphens are dropped, so that "12345" finds the MRN "12-345".
        text = _PUNCTUATION.sub("", _fold_text(" ".join(filter(None, values))))
        return bool(self._words) and all(word in text for word in self._words)
