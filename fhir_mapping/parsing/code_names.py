"""Look up the display names of a few codes in FHIR files. Timelines omit the names, to save memory."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, pairwise, product
from pathlib import Path

import msgspec

from fhir_mapping.parsing.files import ALL_BLOCKS, find_files, read_blocks
from fhir_mapping.parsing.resources import CodeableConcept, Coding
from fhir_mapping.terminology.lookup import Terminology

# A code that has no display in this many Codings is taken to have none.
_MAX_ATTEMPT_COUNT = 20
_MAX_NAME_LENGTH = 80
# Common codes occur early in their file, so the start of every file is read before the rest of any.
_BLOCK_RANGES = [ALL_BLOCKS[start:stop] for start, stop in pairwise((0, 8, 64, 512, None))]
_CODE_PATTERN = re.compile(rb'"code"\s*:\s*"([^"]+)"')
_DECODER = msgspec.json.Decoder(Coding)


class CodeNameReader:
    """Reads only `Coding.display`, because `CodeableConcept.text` can be free text about one patient."""

    def __init__(self, paths: Sequence[Path | str], terms: Terminology) -> None:
        self._paths, self._terms = paths, terms
        self._names: dict[str, str | None] = {}

    def find_names(self, tokens: Iterable[str]) -> dict[str, str]:
        """Return the name of each token, as `Terminology.get_token` writes them, that the files name."""
        tokens = set(tokens)
        if pending := tokens - self._names.keys():
            self._names |= dict.fromkeys(pending)
            self._read_names(pending)
        return {token: name for token in tokens if (name := self._names[token])}

    def _read_names(self, pending: set[str]) -> None:
        tokens_by_code: dict[bytes, set[str]] = defaultdict(set)
        for token in pending:
            tokens_by_code[_fold_code(token.partition("|")[2].encode())].add(token)
        files, attempt_counts = find_files(self._paths), Counter[tuple[Path, bytes]]()
        for block_indexes, file in product(_BLOCK_RANGES, files):
            for block in read_blocks(file, block_indexes):
                for code in dict.fromkeys(_CODE_PATTERN.findall(block.data)):
                    is_pending = not pending.isdisjoint(tokens_by_code.get(_fold_code(code), ()))
                    if is_pending and attempt_counts[file.path, code] < _MAX_ATTEMPT_COUNT:
                        attempt_counts[file.path, code] += 1
                        self._add_names(_iter_codings(block.data, code), pending)
                if not pending:
                    return

    def _add_names(self, codings: Iterable[Coding], pending: set[str]) -> None:
        for coding in codings:
            if coding.display and (token := self._terms.get_token(CodeableConcept([coding]))) in pending:
                self._names[token] = " ".join(coding.display.split())[:_MAX_NAME_LENGTH]
                pending.remove(token)


def _fold_code(code: bytes) -> bytes:
    return code.replace(b".", b"").strip().upper()


def _iter_codings(data: bytes, code: bytes) -> Iterator[Coding]:
    """Yield the JSON objects around the first occurrences of `code`."""
    for match in islice(re.finditer(re.escape(b'"%s"' % code), data), _MAX_ATTEMPT_COUNT):
        with suppress(msgspec.DecodeError):
            yield _DECODER.decode(data[data.rfind(b"{", 0, match.start()) : data.find(b"}", match.end()) + 1])
