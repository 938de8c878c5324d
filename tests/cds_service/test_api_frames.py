"""The API's DataFrames, and the argument types that analysts pass."""

import subprocess
import sys
from datetime import date

import numpy as np
import pandas as pd
import pytest

from cds_service import api
from cds_service.demo.simulator import Clinic, write_clinic

END = pd.Timestamp("2026-12-31")
CLINIC = Clinic(seed=1, end=END.date(), leavers=False)
SETTINGS = """
[[features]]
name = "household"
label = "Household size"
codes = ["http://loinc.org|63512-8"]
max_age_days = 36500

[[subgroups]]
name = "language"
label = "Language"
"""


@pytest.fixture(scope="module")
def clinic_path(tmp_path_factory):
    write_clinic(CLINIC, 25, path := tmp_path_factory.mktemp("api") / "clinic")
    return str(path)


def test_features_equal_served_inputs_and_labels_equal_admissions(clinic_path, tmp_path):
    (tmp_path / "site.toml").write_text(SETTINGS)
    frame = api.load_features(clinic_path, api.load_settings(str(tmp_path / "site.toml")), today=END)
    assert frame.columns.is_unique
    assert not frame.duplicated(["patient", "as_of"]).any()
    assert frame["label"][frame["as_of"] > END - pd.Timedelta(days=180)].isna().all()
    for row in frame.dropna(subset="label").itertuples():
        days = [(day - row.as_of.date()).days for day in CLINIC.find_patient(row.patient).admissions]
        assert row.label <= any(0 < day <= 180 for day in days)
    assert frame["label"].sum() > 0
    assert frame["local_household"].dropna().between(2, 7).all() and frame["local_household"].notna().any()
    assert "en" in set(frame["subgroup_local_language"])

    latest = frame[frame["as_of"] == frame["as_of"].max()].set_index("patient")
    served = api.Assessor("starter").files(clinic_path, frame["as_of"].max())
    hba1c = {item.patient: item.dka.features["hba1c"] for item in served if item.patient in latest.index}
    assert hba1c == pytest.approx(latest["hba1c"].to_dict(), nan_ok=True)


def test_assessment_and_ranking_frames_agree(clinic_path, tmp_path):
    assessments = api.Assessor("starter").files([clinic_path], END).to_frame().set_index("patient")
    log_odds = assessments["baseline_log_odds"] + assessments.filter(like="shap_").sum(axis=1)
    assert (1 / (1 + np.exp(-log_odds))).tolist() == pytest.approx(assessments["risk"].tolist(), nan_ok=True, abs=1e-6)

    out = str(tmp_path / "list.csv")
    run = api.rank_files(clinic_path, api.load_settings(None), now=END, as_of=END, model="starter", out=out)
    ranked = run.to_frame().dropna(subset="rank")
    assert ranked["risk"].tolist() == pytest.approx(assessments["risk"][ranked["patient"]].tolist(), abs=1e-6)
    assert ranked["patient"].tolist() == pd.read_csv(out).dropna(subset="rank")["patient"].tolist()
    assert (ranked["as_of"] == END).all()
    assert ranked["mrn"].str.isdigit().all()


def test_empty_list_has_columns():
    assert {"patient", "risk"} <= set(api.AssessmentList().to_frame())


@pytest.mark.parametrize(
    "as_of", [pd.Timestamp("2025-03-04 23:30", tz="America/Chicago"), np.datetime64("2025-03-04"), "2025-03-04"]
)
def test_date_types_are_accepted(as_of):
    bundle = {"resourceType": "Bundle", "entry": [{"resource": CLINIC.child(0).resources()[0]}]}
    assert api.Assessor().bundle(bundle, as_of)[0].as_of == date(2025, 3, 4)


def test_missing_date_is_a_service_error(clinic_path):
    with pytest.raises(api.ServiceError, match="as_of: expected a date"):
        api.Assessor().files(clinic_path, pd.NaT)


def test_serving_and_help_load_no_table_library():
    code = (
        "import sys, cds_service.api, cds_service.web.app, cds_service.cli.main as cli; cli.build_app();"
        "assert not {'pandas', 'pyarrow', 'openpyxl'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
