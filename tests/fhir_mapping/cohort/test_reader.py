import gzip
import json
import random
from datetime import date

import pytest

from cds_service.demo.simulator import Clinic
from fhir_mapping.cohort import partitions, reader
from fhir_mapping.cohort.reader import read_cohort
from fhir_mapping.errors import SourceError
from fhir_mapping.mapping.mapper import Mapper
from fhir_mapping.parsing import files
from fhir_mapping.parsing.saved_pages import SavedPageTracker
from tests.fhir_builders import (
    build_bundle,
    build_dka_stay,
    build_hba1c,
    build_patient,
    build_t1d_condition,
    build_timeline,
)

CHART = [
    build_patient(),
    build_t1d_condition(),
    build_hba1c("a", "2026-11-02", 9),
    *build_dka_stay("e", "2026-08-14", "2026-08-16"),
]
FAILED = {"resourceType": "OperationOutcome", "issue": [{"severity": "error"}]}
TRUNCATED = {"resourceType": "OperationOutcome", "issue": [{"severity": "warning", "code": "too-costly"}]}


def build_entry_bundle(**fields):
    return {"resourceType": "Bundle", "entry": [fields]}


def build_page(resources, **links):
    return build_bundle(resources, "searchset") | {
        "link": [{"relation": name, "url": url} for name, url in links.items()]
    }


def to_ndjson(resources, end="\n"):
    return "".join(json.dumps(resource) + end for resource in resources).encode()


def read_timelines(*paths, **options):
    with read_cohort(paths, Mapper(), **options) as cohort:
        return sorted(
            (result for batch in cohort.map(list) for result in batch), key=lambda result: result.demographics.id
        )


def write_files(directory, contents):
    for name, data in contents.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(data)
    return directory


@pytest.mark.parametrize(
    "contents",
    [
        {"a.json": json.dumps(build_bundle(CHART)).encode()},
        {"a.JSON": b"\xef\xbb\xbf\n" + json.dumps(build_bundle(CHART), indent=2).replace("\n", "\r\n").encode()},
        {"a.json.gz": gzip.compress(json.dumps(build_bundle(CHART), indent=2).encode())},
        {"a.json": json.dumps(build_bundle([build_bundle(CHART[:2]), build_bundle(CHART[2:])])).encode()},
        {"a.ndjson": to_ndjson(CHART).rstrip()},
        {"a.ndjson": to_ndjson([build_page(CHART[2:], self="x?a|b"), build_page(CHART[:2], self="x", next="x?a%7Cb")])},
        {
            "a.ndjson": to_ndjson(
                [build_page(CHART[:2], self="x", next="x?2"), build_page(CHART[2:], self="x", previous="x?1")]
            )
        },
        {"a.ndjson": to_ndjson([build_page(CHART[:2], next="x?2"), build_page(CHART[2:])])},
        {"a.json": b"\xef\xbb\xbf" + to_ndjson(CHART, "\r\n\r\n")},
        {"a.ndjson.gz": gzip.compress(to_ndjson([build_bundle(CHART[:2]), *CHART[2:]]))},
        {"a.ndjson": to_ndjson(CHART), "copy.ndjson": to_ndjson(CHART)},
        {f"inner/{index}.json": json.dumps(resource, indent=1).encode() for index, resource in enumerate(CHART)},
        {
            "a.jsonl": to_ndjson(CHART),
            "manifest.json": b'{\n"output": []}',
            "none.ndjson": b"",
            "._a.json": b"\0",
            "x.md": b"#",
        },
    ],
)
def test_every_file_format_gives_same_timeline(tmp_path, contents):
    assert read_timelines(write_files(tmp_path, contents)) == [build_timeline(CHART)]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"a.ndjson": to_ndjson(CHART)[:-20]}, r"a.ndjson line 5: not FHIR JSON"),
        ({"a.ndjson": b"oops\n" + to_ndjson(CHART)}, r"a.ndjson line 1: not FHIR JSON"),
        ({"a.ndjson": to_ndjson([*CHART, {"id": "x"}])}, r"line 6: .*resourceType"),
        ({"a.json": json.dumps(build_bundle(CHART), indent=1).encode()[:-20]}, "a.json: not FHIR JSON"),
        ({"a.json": json.dumps(build_bundle(CHART)).encode("utf-16")}, "UTF-8"),
        ({"a.ndjson.gz": gzip.compress(to_ndjson(CHART))[:-20]}, "cut short"),
        ({"a.ndjson": to_ndjson(CHART[1:])}, "no Patient"),
        ({"a.ndjson": to_ndjson(CHART), "INCOMPLETE": b""}, "unfinished export"),
        ({"a.ndjson": to_ndjson([*CHART, FAILED])}, "line 6: holds a server's error"),
        ({"a.json": to_ndjson([build_bundle([*CHART, FAILED])])}, "a server's error"),
        (
            {"a.ndjson": to_ndjson([*CHART, build_entry_bundle(response={"status": "403 Forbidden"})])},
            "a server's error",
        ),
        ({"a.ndjson": to_ndjson(CHART).replace(b"laboratory", b"labor\xe4")}, "line 3: .*UTF-8"),
        ({"a.ndjson": to_ndjson([build_bundle([*CHART, TRUNCATED])])}, "a server's error"),
        ({"a.json": to_ndjson([build_page(CHART, next="x?2")])}, "a.json is one page of a search"),
        (
            {
                "a.json": to_ndjson([build_page(CHART[:2], self="y")]),
                "b.json": to_ndjson([build_page(CHART[2:], self="x", next="x?2")]),
            },
            "b.json is one page of a search",
        ),
        ({"a.csv": b"1"}, "holds no"),
    ],
)
def test_invalid_file_error_names_location(tmp_path, contents, message):
    with pytest.raises(SourceError, match=message):
        read_timelines(write_files(tmp_path, contents))


@pytest.mark.parametrize("name", ["a.ndjson", "a.ndjson.gz"])
@pytest.mark.parametrize("block_bytes", [7, 100, 101, 4096])
def test_shards_read_each_line_once(tmp_path, monkeypatch, name, block_bytes):
    lines = [{"resourceType": "Patient", "id": "x" * (index * 37 % 200) + str(index)} for index in range(60)]
    write_files(tmp_path, {name: gzip.compress(to_ndjson(lines)) if name.endswith("gz") else to_ndjson(lines)})
    monkeypatch.setattr(files, "BLOCK_BYTES", block_bytes)
    monkeypatch.setattr(reader, "BLOCK_BYTES", block_bytes)
    shards = reader.split_into_shards(files.find_files([tmp_path]), 3)
    blocks = [block for shard in shards for piece in shard for block in files.read_blocks(*piece)]
    actual = [resource.id for block in blocks for resource in block.parse_resources(SavedPageTracker())]
    assert len(shards) > 1
    assert sum(any(files.read_blocks(*piece)) for shard in shards for piece in shard) > 1
    assert sorted(actual) == sorted(line["id"] for line in lines)


@pytest.fixture(scope="module")
def shuffled_clinic(tmp_path_factory):
    """A cohort in random order, with results that a later version reassigns to another patient."""
    clinic = Clinic(seed=5, end=date(2026, 12, 31))
    resources = [resource for index in range(20) for resource in clinic.child(index).resources()]
    for index in range(10):
        for version, owner in (("1", index), ("2", index + 1)):
            resources.append(
                build_hba1c(
                    f"moved{index}", "2026-12-30", 13.3, patient=clinic.child(owner).id, meta={"versionId": version}
                )
            )
    random.Random(1).shuffle(resources)
    contents = {"a.ndjson": to_ndjson(resources[::2]), "b.ndjson.gz": gzip.compress(to_ndjson(resources[1::2]), 1)}
    return write_files(tmp_path_factory.mktemp("clinic"), contents)


def test_partitioned_read_equals_in_memory_read(shuffled_clinic, monkeypatch):
    expected = read_timelines(shuffled_clinic)
    monkeypatch.setattr(reader, "IN_MEMORY_BYTES", 0)
    assert len(expected) == 20
    assert read_timelines(shuffled_clinic) == expected


def test_dask_read_equals_in_memory_read(shuffled_clinic):
    from distributed import LocalCluster

    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
        assert read_timelines(shuffled_clinic, scheduler=cluster.scheduler_address) == read_timelines(shuffled_clinic)


def test_sharded_file_error_has_line_number(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "IN_MEMORY_BYTES", 0)
    with pytest.raises(SourceError, match="line 15001"):
        read_timelines(write_files(tmp_path, {"a.ndjson": to_ndjson(CHART) * 3000 + b"{\n" + to_ndjson(CHART)}))


@pytest.mark.parametrize("in_memory_bytes", [0, 10**6])
def test_deletions_apply_and_reused_ids_stay_separate(tmp_path, monkeypatch, in_memory_bytes):
    monkeypatch.setattr(reader, "IN_MEMORY_BYTES", in_memory_bytes)
    others = [
        resource
        for index in range(2, 9)
        for resource in (build_patient(f"p{index}"), build_hba1c("a", "2026-11-02", 5 + index, patient=f"p{index}"))
    ]
    deletion = build_entry_bundle(request={"method": "DELETE", "url": "Condition/e-dka"})
    actual = read_timelines(write_files(tmp_path, {"a.ndjson": to_ndjson([deletion, *CHART, *others])}))
    assert actual[0] == build_timeline(CHART[:-1])
    assert [result.measurements["hba1c"][0].value for result in actual] == [9, *range(7, 14)]


def test_deletions_and_reassignments_apply_across_blocks(tmp_path, monkeypatch):
    """Each patient has so many records that two versions of one resource are never in the same block."""
    monkeypatch.setattr(reader, "IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(partitions, "MAX_PARTITIONS", 1)
    names = ["p1", "p2", "p3"]
    resources = [
        build_hba1c(f"{name}-{index}", "2026-01-05", 7, patient=name) for name in names for index in range(4000)
    ]
    for name, other in zip(names, [*names[1:], names[0]], strict=True):
        resources += [
            build_patient(name),
            build_hba1c(f"{name}-deleted", "2026-03-02", 14, patient=name),
            build_entry_bundle(request={"method": "DELETE", "url": f"Observation/{name}-deleted"}),
            build_hba1c(f"{name}-moved", "2026-04-06", 13, patient=other, meta={"versionId": "1"}),
            build_hba1c(f"{name}-moved", "2026-04-06", 8, patient=name, meta={"versionId": "2"}),
        ]
    actual = read_timelines(write_files(tmp_path, {"a.ndjson": to_ndjson(resources)}))
    assert [[result.value for result in result.measurements["hba1c"]] for result in actual] == [[7, 8]] * 3


def test_oversized_version_id_excludes_only_its_record(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "IN_MEMORY_BYTES", 0)
    observation = build_hba1c("z", "2026-01-01", 8, meta={"versionId": 10**30})
    [actual] = read_timelines(write_files(tmp_path, {"a.ndjson": to_ndjson([*CHART, observation])}))
    assert [record.source for record in actual.excluded_records] == ["Observation/z"]
