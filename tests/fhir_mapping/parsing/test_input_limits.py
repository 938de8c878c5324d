import gzip
import json

import pytest

from fhir_mapping.errors import SourceError
from fhir_mapping.parsing import input_limits
from fhir_mapping.parsing.files import read_raw_resources
from tests import fhir_builders

LINE = json.dumps(fhir_builders.build_patient("p1")).encode() + b"\n"
MEGABYTE = 1 << 20


@pytest.mark.parametrize(
    ("prefix", "filler", "expected"),
    [
        (b"", b"x", "a line is longer"),
        (LINE, b"x", "a line is longer"),
        (b"", b"\n", "empty lines"),
        (LINE, b"\r\n", "empty lines"),
        (b'{\n"resourceType": "Bundle",\n', b" \n", "a JSON document is larger"),
    ],
)
def test_file_over_limit_is_refused(tmp_path, monkeypatch, prefix, filler, expected):
    monkeypatch.setattr(input_limits, "MAX_LINE_BYTES", MEGABYTE)
    monkeypatch.setattr(input_limits, "MAX_DOCUMENT_BYTES", MEGABYTE)
    (path := tmp_path / "records.ndjson").write_bytes(prefix + filler * 2 * MEGABYTE)
    with pytest.raises(SourceError, match=f"records.ndjson: .*{expected}"):
        list(read_raw_resources([path]))


def test_gzip_ratio_limit(tmp_path):
    (path := tmp_path / "records.ndjson.gz").write_bytes(gzip.compress(LINE) + gzip.compress(b" " * MEGABYTE) * 6000)
    with pytest.raises(SourceError, match="limit of 200 times"):
        list(read_raw_resources([path]))


def test_double_spaced_ndjson_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(input_limits, "MAX_EMPTY_LINES", 10)
    (path := tmp_path / "records.ndjson").write_bytes((LINE + b"\n") * 5000)
    assert len(list(read_raw_resources([path]))) == 5000


def test_decompress_gzip_joins_members_across_chunks():
    body = gzip.compress(LINE * 5000) + gzip.compress(LINE)
    for chunk_size in (1, 7, len(body)):
        chunks = (body[start : start + chunk_size] for start in range(0, len(body), chunk_size))
        assert b"".join(input_limits.decompress_gzip(chunks)) == LINE * 5001
