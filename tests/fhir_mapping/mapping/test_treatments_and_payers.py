import pytest

from fhir_mapping.clinical.facts import ExclusionReason
from tests.fhir_builders import build_coverage, build_reference, build_resource, build_snapshot

UPDATED = {"lastUpdated": "2026-10-01T09:00:00Z"}


def build_order(name="Dexcom G7 sensor", **fields):
    defaults = {"status": "active", "subject": build_reference("Patient/p1"), "authoredOn": "2026-06-01"}
    return build_resource("MedicationRequest", "m", defaults, {"medicationCodeableConcept": {"text": name}, **fields})


def build_device(**fields):
    defaults = {"status": "active", "patient": build_reference("Patient/p1"), "manufactureDate": "2026-06-01"}
    return build_resource("Device", "d", defaults, {"type": {"text": "Continuous glucose monitor"}, **fields})


def get_active_treatments(record, as_of="2027-01-02"):
    snapshot = build_snapshot(record, as_of=as_of)
    return [concept for concept in snapshot.treatments if snapshot.get_active_treatment(concept)]


@pytest.mark.parametrize(
    "record",
    [
        build_device(status="inactive", meta=UPDATED),
        build_device(status="inactive", meta=UPDATED, expirationDate="2030-01-01"),
        *(build_order(status=status, meta=UPDATED) for status in ("stopped", "on-hold", "completed")),
        build_order(status="stopped", meta=UPDATED, dispenseRequest={"validityPeriod": {"end": "2027-06-01"}}),
    ],
)
def test_ended_treatment_is_inactive_from_last_update(record):
    assert get_active_treatments(record, "2026-09-30") == ["cgm"]
    assert get_active_treatments(record, "2026-10-01") == []


def test_late_update_does_not_extend_stopped_order():
    assert (
        get_active_treatments(build_order(status="stopped", authoredOn="2020-01-01", meta=UPDATED), "2026-01-01") == []
    )


@pytest.mark.parametrize("record", [build_device(status="inactive"), build_order(status="stopped")])
def test_ended_treatment_without_end_date_is_excluded(record):
    assert get_active_treatments(record) == []
    [excluded] = build_snapshot(record).excluded_records
    assert (excluded.category, excluded.concept) == (ExclusionReason.UNKNOWN_END_DATE, "cgm")


def test_order_completed_on_issue_remains_active():
    assert get_active_treatments(build_order(status="completed", meta={"lastUpdated": "2026-06-01"})) == ["cgm"]


def test_device_without_manufacture_date_counts_from_last_update():
    device = build_device(manufactureDate=None, meta=UPDATED, type=None, manufacturer="Insulet")
    assert get_active_treatments(device, "2026-09-30") == []
    assert get_active_treatments(device, "2026-10-01") == ["pump"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Continuous Blood Gluc Transmit MISC", ["cgm"]),
        ("blood-glucose sensor device", ["cgm"]),
        ("DEXCOM G6 RECEIVER", ["cgm"]),
        ("FreeStyle Libre 3 Plus Sensor", ["cgm"]),
        ("MiniMed Guardian 4 Sensor", ["cgm"]),
        ("Insulin Disposable Pump MISC", ["pump"]),
        ("OMNIPOD 5 DEXCOM G7G6 PODS (GEN 5)", ["pump"]),
        ("t:slim X2 3mL cartridge", ["pump"]),
        ("AutoSoft XC infusion set", ["pump"]),
        ("MiniMed 780G", ["pump"]),
        ("FreeStyle Lite test strips", []),
        ("FreeStyle Precision Neo strips for FreeStyle Libre reader", []),
        ("blood-glucose meter kit", []),
        ("Breast pump", []),
        ("insulin glargine, for pump failure", ["insulin_long"]),
    ],
)
def test_product_names(name, expected):
    assert get_active_treatments(build_order(name)) == expected


@pytest.mark.parametrize(
    ("payer", "plan", "expected"),
    [
        ("AETNA", None, "private"),
        ("Blue Cross and Blue Shield of North Carolina", "Acme Widgets", "private"),
        ("UnitedHealthcare Choice Plus", None, "private"),
        ("BCBS-TX PPO", None, "private"),
        ("Cigna Health and Life Insurance Co.", None, "private"),
        ("Aetna Better Health of Ohio", None, "public"),
        ("UnitedHealthcare Community Plan", None, "public"),
        ("Anthem Blue Cross Medi-Cal", None, "public"),
        ("Humana", "Healthy Horizons", "public"),
        ("Aetna", "Aetna Kids First", None),
        ("Anthem Pathways for Families", None, None),
        ("Health Plan of Ohio", None, None),
    ],
)
def test_payer_names(payer, plan, expected):
    record = build_coverage("c", "", type=None, payor=[{"display": payer}], **{"class": plan and [{"name": plan}]})
    insurance = build_snapshot(record).get_primary_insurance()
    assert (insurance and insurance.kind) == expected


def test_coverage_type_overrides_payer_name():
    assert (
        build_snapshot(build_coverage("c", "2", payor=[{"display": "Aetna"}])).get_primary_insurance().kind == "public"
    )
