import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cds_service.config.settings import (
    PUBLIC_FHIR_SANDBOXES,
    EhrConfig,
    Settings,
    build_sandbox_settings,
    load_settings,
)
from cds_service.errors import ServiceError

EHR = """
[[ehr]]
issuer = "https://ehr.example.org"
jwks = "keys/ehr.json"
fhir_server = "https://ehr.example.org/fhir/"
"""
COMPLETE_FILE = f'public_url = "https://cds.example.org/"\nmodel = "packs/2027-01"\n{EHR}'


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("settings") / "settings.toml"


def load_text(file, text, encoding="utf-8"):
    file.write_bytes(text.encode(encoding))
    return load_settings(file)


def test_defaults_have_no_model_and_no_ehr():
    settings = load_settings(None)
    assert (settings.model, settings.ehr, settings.sandbox, settings.retention_days) == (None, [], False, None)


def test_paths_are_relative_to_the_file(file):
    settings = load_text(file, COMPLETE_FILE)
    assert settings.model == str(file.parent / "packs/2027-01")
    assert settings.ehr[0].jwks == str(file.parent / "keys/ehr.json")
    assert settings.database_url == f"sqlite:///{file.parent}/t1d-cds.db"
    assert load_text(file, 'database = "sqlite:////var/lib/cds.db"').database_url == "sqlite:////var/lib/cds.db"
    assert load_text(file, 'model = "starter"').model == "starter"


def test_file_with_only_mapping_loads(file):
    settings = load_text(file, '[mapping.systems]\n"http://example.org/icd" = "http://hl7.org/fhir/sid/icd-10-cm"')
    assert settings.mapping.systems == {"http://example.org/icd": "http://hl7.org/fhir/sid/icd-10-cm"}


def test_bom_and_crlf_are_accepted(file):
    assert load_text(file, COMPLETE_FILE.replace("\n", "\r\n"), "utf-8-sig") == load_text(file, COMPLETE_FILE)
    with pytest.raises(ServiceError, match="save it as UTF-8"):
        load_text(file, COMPLETE_FILE, "utf-16")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sandbox = true", "unknown key sandbox"),
        ('modle = "starter"', "unknown key modle"),
        (EHR + 'jwk = "x"', r"unknown key ehr\[1\].jwk"),
        (EHR + "silent = true", "silent belongs above the first table"),
        ("[mapping]\nsystem = {}", "unknown key mapping.system"),
        ('silent = "no"', "silent: expected a valid boolean"),
        ("retention_days = 0", "retention_days: expected greater than or equal to 1"),
        ("hba1c_target = 58", "hba1c_target: expected less than or equal to 10"),
        ("deadline_seconds = nan", "deadline_seconds: expected a finite number"),
        ('public_url = "http://cds.example.org"', "loopback alone"),
        ('public_url = "http://127.0.0.1.example.org"', "loopback alone"),
        ('public_url = "cds.example.org"', "starts with https://"),
        ('public_url = "https://cds.example.org/?a=b"', "no query"),
        ('browser_origins = ["*"]', "starts with https://"),
        ('unavailable_types = ["Condition"]', "expected one of Coverage"),
        (EHR.replace('"keys/', '"http://ehr.example.org/'), "jwks: plain http"),
        (EHR.replace('jwks = "keys/ehr.json"', ""), "issuer and jwks go together"),
        (EHR + 'outreach_users = ["Patient/1"]', "expected Practitioner/ID"),
        (EHR.replace("[[ehr]]", "[ehr]"), "double brackets"),
        (EHR + EHR, "two .* have the fhir_server"),
        ("model = starter", r"not valid TOML.*line 1"),
    ],
)
def test_invalid_setting_is_named(file, text, message):
    with pytest.raises(ServiceError, match=message):
        load_text(file, text)


def test_environment_secret_is_read_lazily(file, monkeypatch):
    monkeypatch.delenv("CDS_DATABASE", raising=False)
    settings = load_text(file, 'database = { env = "CDS_DATABASE" }')
    with pytest.raises(ServiceError, match="CDS_DATABASE, which is not set"):
        _ = settings.database_url
    monkeypatch.setenv("CDS_DATABASE", "postgresql:///cds")
    assert settings.database_url == "postgresql:///cds"


def test_secrets_are_absent_from_repr_and_errors(file):
    assert "hunter2" not in repr(load_text(file, EHR + 'client_secret = "hunter2"'))
    for text in (EHR + 'client_secrte = "hunter2"', 'public_url = "http://me:hunter2@example.org"'):
        with pytest.raises(ServiceError) as raised:
            load_text(file, text)
        assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("https://hapi.fhir.org/baseR4/", True),
        ("https://launch.smarthealthit.org/v/r4/sim/WzAsIiJd/fhir", True),
        ("https://launch.smarthealthit.org/v/r4/sim/../fhir", False),
        ("https://hapi.fhir.org.example.org/baseR4", False),
        ("http://127.0.0.1:8080/fhir", False),
    ],
)
def test_sandbox_finds_only_configured_servers(tmp_path, url, allowed):
    assert (
        bool(build_sandbox_settings("http://127.0.0.1:8000", PUBLIC_FHIR_SANDBOXES, tmp_path).find_ehr(url)) == allowed
    )


strings = st.text(max_size=12) | st.text("htps:/@[]?#.1l~\\ %", max_size=12).map("https://{}".format) | st.just("~x/y")
values = st.one_of(strings, st.integers(), st.booleans(), st.lists(strings, max_size=2))


def test_mutated_file_loads_or_raises_service_error(file):
    outcomes = set()

    @given(st.integers(0, len(COMPLETE_FILE)), st.binary(max_size=4))
    def load_mutated_file(index, junk):
        file.write_bytes(COMPLETE_FILE.encode()[:index] + junk + COMPLETE_FILE.encode()[index + 1 :])
        try:
            outcomes.add(type(load_settings(file)))
        except ServiceError:
            outcomes.add(ServiceError)

    load_mutated_file()
    assert outcomes == {Settings, ServiceError}


@pytest.mark.parametrize(("section", "header"), [(Settings, ""), (EhrConfig, "[[ehr]]")])
def test_any_value_loads_or_raises_a_one_line_error(file, section, header):
    required = {"fhir_server": "https://a.example.org", "issuer": "a", "jwks": "a.json"} if header else {}
    error_line_counts = set()

    @given(st.sampled_from(list(section.model_fields)), values)
    def load_value(key, value):
        lines = [
            f"{name} = {json.dumps(entry, ensure_ascii=False)}" for name, entry in (required | {key: value}).items()
        ]
        try:
            load_text(file, "\n".join([header, *lines]))
            error_line_counts.add(0)
        except ServiceError as error:
            error_line_counts.add(len(str(error).splitlines()))

    load_value()
    assert error_line_counts == {0, 1}
