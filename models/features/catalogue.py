"""The feature catalogue. One `FEATURES` entry defines a feature's name, label, concept and computation.

Packs bind features by name, so an entry can be inserted at any index. Never change what an existing name computes:
stored packs were fitted to it. Add a feature with a new name instead.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from fhir_mapping.clinical.facts import Measurement
from fhir_mapping.clinical.timeline import PatientSnapshot
from fhir_mapping.terminology.local_inputs import MAX_LOCAL_FEATURES, LocalFeature
from models.features import care_gaps
from models.features.cgm import get_cgm_trend
from models.features.context import (
    EARLY_MONTHS,
    YEAR,
    YEAR_DAYS,
    FeatureContext,
    count_days_since,
    filter_past_year,
    get_hyperglycaemia_visits,
    get_local_value,
    get_non_dka_acute_care,
    get_raised_ketones,
    get_recent_measurement,
)

#: The cap on DKA intervals. It also encodes "never", so that no admission is not treated as a missing value.
LONG_AGO_DAYS = 3650
ANTIBODIES = {"gad_antibody": "GAD", "ia2_antibody": "IA-2", "insulin_antibody": "insulin"}
RACES = ("white", "black", "asian", "american_indian", "pacific_islander", "other", "multiple")
#: By name and concept, the index in a site's `[[features]]` of each reserved column.
LOCAL_SLOTS = {f"local_{index + 1}": index for index in range(MAX_LOCAL_FEATURES)}
# Without a confirmed onset, duration is a lower bound, and a short one would score a transfer as newly diagnosed.
_MIN_UNCONFIRMED_DURATION_YEARS = 3

#: The input groups of the LSTM explanation. Exact Shapley values cost 2 ** len(GROUPS) predictions.
GROUPS = {
    "dka": "Earlier DKA",
    "hba1c": "HbA1c",
    "child": "Age, sex and diagnosis",
    "care": "Visits and stays",
    "treatment": "Devices and medication",
    "social": "Insurance and household",
    "results": "Other results and vital signs",
    "records": "Diagnoses, answers and notes",
}


class FeatureConcept(NamedTuple):
    """Related features whose SHAP values are summed into one driver. `group` is a key of `GROUPS`."""

    label: str
    group: str


_DECLARED_CONCEPTS = {
    "dka": FeatureConcept("Earlier DKA", "dka"),
    "hba1c": FeatureConcept("Recent HbA1c", "hba1c"),
    "early_hba1c": FeatureConcept("HbA1c in the first two years", "hba1c"),
    "duration": FeatureConcept("Diabetes duration", "child"),
    "age": FeatureConcept("Age", "child"),
    "onset_age": FeatureConcept("Age at onset", "child"),
    "sex": FeatureConcept("Sex", "child"),
    "onset_dka": FeatureConcept("DKA at onset", "child"),
    "c_peptide": FeatureConcept("C-peptide at onset", "results"),
    "antibodies": FeatureConcept("Islet antibodies", "results"),
    "visits": FeatureConcept("Clinic attendance", "care"),
    "testing": FeatureConcept("Time since HbA1c", "care"),
    "acute_care": FeatureConcept("Other hospital care", "care"),
    "pump": FeatureConcept("Insulin pump", "treatment"),
    "cgm": FeatureConcept("Glucose monitor", "treatment"),
    "time_in_range": FeatureConcept("Time in range", "results"),
    "cgm_wear": FeatureConcept("CGM wear", "treatment"),
    "cgm_highs": FeatureConcept("High CGM glucose", "results"),
    "cgm_lows": FeatureConcept("Time below range", "results"),
    "cgm_variation": FeatureConcept("Glucose variability", "results"),
    "missed_appointments": FeatureConcept("Missed appointments", "care"),
    "cancellations": FeatureConcept("Cancelled appointments", "care"),
    "pump_stopped": FeatureConcept("Pump interruption", "treatment"),
    "cgm_stopped": FeatureConcept("CGM interruption", "treatment"),
    "insulin_lapsed": FeatureConcept("Insulin prescription", "treatment"),
    "ketones": FeatureConcept("Raised ketones", "results"),
    "hyperglycaemia": FeatureConcept("Hospital care for hyperglycaemia", "care"),
    "insurance_change": FeatureConcept("Change of insurance", "social"),
    "insurance": FeatureConcept("Insurance", "social"),
    "income": FeatureConcept("Family income", "social"),
    "area_income": FeatureConcept("Area income", "social"),
    "mental_health": FeatureConcept("Mental health", "records"),
    "hypoglycaemia": FeatureConcept("Hypoglycaemia", "records"),
    "autoimmune": FeatureConcept("Coeliac or thyroid disease", "records"),
    "bmi": FeatureConcept("BMI", "results"),
    "heart_rate": FeatureConcept("Heart rate", "results"),
    "iga": FeatureConcept("IgA test", "results"),
    "race": FeatureConcept("Race and ethnicity", "social"),
}


Computation = Callable[[FeatureContext], float | None]


class FeatureSpec(NamedTuple):
    name: str
    label: str
    concept: str  # an undeclared concept takes this feature's label and the group "results"
    compute: Computation = lambda _: None  # returns None if the value is missing
    unit: str = ""  # empty for a boolean feature
    direction: Literal[-1, 0, 1] = 0  # monotone constraint; set only where the direction is clinically certain
    encodes_never: bool = False  # `LONG_AGO_DAYS` also encodes "never"

    def __reduce__(self) -> tuple[Callable[[str], "FeatureSpec"], tuple[str]]:
        """Pickle by name: assessments cross process boundaries, and a lambda cannot be pickled."""
        return get_feature, (self.name,)


def _get_value(result: Measurement | None) -> float | None:
    return result.value if result else None


def _read_recent_value(concept: str) -> Computation:
    """Return a computation of the latest value of `concept`, missing if it is over a year old."""
    return lambda context: _get_value(get_recent_measurement(context.snapshot, concept))


def _read_diagnosis(concept: str) -> Computation:
    return lambda context: bool(context.snapshot.diagnoses.get(concept))


def _read_early_hba1c(month: int) -> Computation:
    return lambda context: _get_value(context.early_hba1c.get(month))


def _read_race(race: str) -> Computation:
    return lambda context: context.demographics.race == race if context.demographics.race else None


def _read_antibody(concept: str) -> Computation:
    def compute_positivity(context: FeatureContext) -> bool | None:
        finding = context.snapshot.get_latest_finding(concept) if context.onset else None
        return finding.value == "positive" if finding and finding.value != "unknown" else None

    return compute_positivity


def _count_days_since_dka(context: FeatureContext) -> float:
    if not (episodes := context.snapshot.dka_episodes):
        return LONG_AGO_DAYS
    return min(count_days_since(episodes[-1].event_date, context.snapshot), LONG_AGO_DAYS)


def _compute_dka_interval(context: FeatureContext) -> float:
    if len(episodes := context.snapshot.dka_episodes) < 2:
        return LONG_AGO_DAYS
    return min((episodes[-1].event_date - episodes[0].event_date).days / (len(episodes) - 1), LONG_AGO_DAYS)


def _compute_mean_hba1c(context: FeatureContext) -> float | None:
    results = filter_past_year(context.hba1c, context.snapshot) or context.hba1c[-1:]
    return sum(result.value for result in results) / len(results) if results else None


def _compute_duration(context: FeatureContext) -> float | None:
    if not (onset := context.onset):
        return None
    years = count_days_since(onset.event_date, context.snapshot) / YEAR_DAYS
    return years if onset.confirmed or years >= _MIN_UNCONFIRMED_DURATION_YEARS else None


def _compute_onset_age(context: FeatureContext) -> float | None:
    onset, birth_date = context.confirmed_onset, context.demographics.birth_date
    return (onset.event_date - birth_date).days / YEAR_DAYS if onset and birth_date else None


def _count_days_since_visit(context: FeatureContext) -> float | None:
    """Count from onset if the patient has no visit."""
    last_event = context.snapshot.visits[-1] if context.snapshot.visits else context.onset
    return count_days_since(last_event.event_date, context.snapshot) if last_event else None


def _read_cgm_level(metric: str) -> Computation:
    return lambda context: trend.level if (trend := get_cgm_trend(context.snapshot, metric)) else None


def _compute_cgm_glucose(context: FeatureContext) -> float | None:
    """Return the mean glucose in mg/dL, or the mean that a reported GMI was computed from."""
    if trend := get_cgm_trend(context.snapshot, "cgm_glucose"):
        return trend.level
    return (trend.level - 3.31) / 0.02392 if (trend := get_cgm_trend(context.snapshot, "gmi")) else None


def _count_missed_visits(snapshot: PatientSnapshot) -> int:
    return len(care_gaps.list_missed_visits(snapshot, snapshot.as_of - YEAR))


def _compute_missed_share(context: FeatureContext) -> float | None:
    if not care_gaps.has_missed_count(snapshot := context.snapshot):
        return None
    missed_count = _count_missed_visits(snapshot)
    total_count = missed_count + len(filter_past_year(snapshot.visits, snapshot))
    return 100 * missed_count / total_count if total_count else None


def _count_cancellations(context: FeatureContext) -> float | None:
    if not care_gaps.has_appointments(snapshot := context.snapshot):
        return None
    return len(care_gaps.list_cancellations(snapshot))


def _read_device_gap(concept: str) -> Computation:
    return lambda context: care_gaps.was_device_interrupted(context.snapshot, concept)


def _read_insurance_event(find_event: Callable[[PatientSnapshot], object]) -> Computation:
    return lambda context: find_event(context.snapshot) is not None if context.snapshot.insurance_periods else None


def _read_local_value(index: int) -> Computation:
    def get_value(context: FeatureContext) -> float | None:
        features = context.snapshot.scope.features
        fact = get_local_value(context.snapshot, features[index]) if index < len(features) else None
        return fact.value if fact else None

    return get_value


# fmt: off
FEATURES = (
    FeatureSpec("dka_count", "Earlier DKA admissions", "dka", lambda c: len(c.snapshot.dka_episodes), "admissions", 1),
    FeatureSpec("dka_past_year", "DKA admissions in the past year", "dka",
                lambda c: len(filter_past_year(c.snapshot.dka_episodes, c.snapshot)), "admissions", 1),
    FeatureSpec("days_since_dka", "Time since the last DKA", "dka", _count_days_since_dka, "days", -1,
                encodes_never=True),
    FeatureSpec("days_between_dka", "Mean time between DKA admissions", "dka",
                _compute_dka_interval, "days", -1, encodes_never=True),
    FeatureSpec("hba1c", "Latest HbA1c", "hba1c", lambda c: c.hba1c[-1].value if c.hba1c else None, "%", 1),
    FeatureSpec("hba1c_year", "Mean HbA1c in the past year", "hba1c", _compute_mean_hba1c, "%", 1),
    FeatureSpec("hba1c_change", "Change in HbA1c", "hba1c",
                lambda c: c.hba1c[-1].value - c.hba1c[-2].value if len(c.hba1c) > 1 else None, "points", 1),
    FeatureSpec("hba1c_first", "First recorded HbA1c", "early_hba1c",
                lambda c: c.hba1c[0].value if c.hba1c else None, "%", 1),
    FeatureSpec("hba1c_0m", "HbA1c at onset", "early_hba1c", _read_early_hba1c(0), "%", 1),
    *(FeatureSpec(f"hba1c_{month}m", f"HbA1c at {month} months", "early_hba1c", _read_early_hba1c(month), "%", 1)
      for month in EARLY_MONTHS),
    FeatureSpec("duration", "Diabetes duration", "duration", _compute_duration, "years"),
    FeatureSpec("onset_confirmed", "Onset seen at this site", "duration",
                lambda c: c.onset.confirmed if c.onset else None),
    FeatureSpec("age", "Age", "age", lambda c: c.snapshot.age, "years"),
    FeatureSpec("onset_age", "Age at onset", "onset_age", _compute_onset_age, "years"),
    FeatureSpec("female", "Female", "sex", lambda c: c.demographics.sex == "female" if c.demographics.sex else None),
    FeatureSpec("onset_dka", "DKA at onset", "onset_dka",
                lambda c: bool(c.snapshot.onset_dka) if c.confirmed_onset else None, direction=1),
    FeatureSpec("c_peptide", "C-peptide at onset", "c_peptide",
                lambda c: _get_value(c.snapshot.get_onset_measurement("c_peptide")), "ng/mL", -1),
    *(FeatureSpec(concept, f"{name[0].upper()}{name[1:]} antibody positive", "antibodies", _read_antibody(concept))
      for concept, name in ANTIBODIES.items()),
    # No monotone constraint: a long absence can also mean a transfer to another site, whose admissions are not seen.
    FeatureSpec("days_since_visit", "Time since the last visit", "visits", _count_days_since_visit, "days"),
    FeatureSpec("visits_past_year", "Visits in the past year", "visits",
                lambda c: len(filter_past_year(c.snapshot.visits, c.snapshot)), "visits"),
    FeatureSpec("days_since_hba1c", "Time since the last HbA1c", "testing",
                lambda c: count_days_since(c.hba1c[-1].event_date, c.snapshot) if c.hba1c else None, "days"),
    FeatureSpec("acute_past_year", "Other emergency visits and stays in the past year", "acute_care",
                lambda c: len(get_non_dka_acute_care(c.snapshot)), "visits"),
    FeatureSpec("pump", "Uses a pump", "pump", lambda c: care_gaps.is_device_used(c.snapshot, "pump")),
    FeatureSpec("cgm", "Uses a CGM", "cgm", lambda c: care_gaps.is_device_used(c.snapshot, "cgm")),
    FeatureSpec("time_in_range", "Time in range", "time_in_range", _read_recent_value("time_in_range"), "%", -1),
    FeatureSpec("time_in_range_mean", "Mean time in range over six months", "time_in_range",
                lambda c: c.time_in_range.mean if c.time_in_range else None, "%", -1),
    FeatureSpec("time_in_range_change", "Change in time in range", "time_in_range",
                lambda c: c.time_in_range.change if c.time_in_range else None, "points", -1),
    FeatureSpec("cgm_wear", "CGM wear", "cgm_wear", lambda c: c.wear.level if c.wear else None, "%", -1),
    FeatureSpec("cgm_wear_mean", "Mean CGM wear over six months", "cgm_wear",
                lambda c: c.wear.mean if c.wear else None, "%", -1),
    FeatureSpec("cgm_wear_change", "Change in CGM wear", "cgm_wear",
                lambda c: c.wear.change if c.wear else None, "points", -1),
    FeatureSpec("time_very_high", "Time very high", "cgm_highs", _read_cgm_level("time_very_high"), "%", 1),
    FeatureSpec("cgm_glucose", "Mean CGM glucose", "cgm_highs", _compute_cgm_glucose, "mg/dL", 1),
    FeatureSpec("time_below_range", "Time below range", "cgm_lows", _read_cgm_level("time_below_range"), "%"),
    FeatureSpec("cgm_variation", "Glucose variability", "cgm_variation", _read_cgm_level("cgm_variation"), "%"),
    FeatureSpec("missed_past_year", "Missed appointments in the past year", "missed_appointments",
                lambda c: _count_missed_visits(c.snapshot) if care_gaps.has_missed_count(c.snapshot) else None,
                "appointments", 1),
    FeatureSpec("missed_share", "Share of appointments missed", "missed_appointments", _compute_missed_share, "%", 1),
    # For a site that records no-shows only as Encounters. Exactly one of this and `missed_past_year` has a value.
    FeatureSpec("no_show_encounters", "No-show encounters in the past year", "missed_appointments",
                lambda c: None if care_gaps.has_missed_count(c.snapshot) else _count_missed_visits(c.snapshot),
                "encounters", 1),
    FeatureSpec("cancelled_past_year", "Cancelled appointments in the past year", "cancellations",
                _count_cancellations, "appointments"),
    FeatureSpec("pump_stopped", "Pump stopped in the past year", "pump_stopped", _read_device_gap("pump")),
    FeatureSpec("cgm_stopped", "CGM stopped or silent in the past year", "cgm_stopped", _read_device_gap("cgm")),
    FeatureSpec("insulin_lapsed", "Insulin prescription lapsed", "insulin_lapsed",
                lambda c: care_gaps.is_insulin_lapsed(c.snapshot)),
    FeatureSpec("ketones_raised", "Days with raised ketones in the past year", "ketones",
                lambda c: len(get_raised_ketones(c.snapshot)), "days", 1),
    FeatureSpec("hyperglycaemia_visits", "Emergency visits and stays for hyperglycaemia in the past year",
                "hyperglycaemia", lambda c: len(get_hyperglycaemia_visits(c.snapshot)), "visits", 1),
    FeatureSpec("insurance_changed", "Insurance changed in the past year", "insurance_change",
                _read_insurance_event(care_gaps.find_insurance_change)),
    FeatureSpec("insurance_lost", "Insurance lost in the past year", "insurance_change",
                _read_insurance_event(care_gaps.find_insurance_loss)),
    FeatureSpec("not_private", "Public or no insurance", "insurance",
                lambda c: c.insurance.kind != "private" if c.insurance else None),
    FeatureSpec("self_pay", "No insurance", "insurance",
                lambda c: c.insurance.kind == "self_pay" if c.insurance else None),
    FeatureSpec("low_income", "Low family income", "income", lambda c: c.income == "low" if c.income else None),
    FeatureSpec("area_income", "Area income", "area_income",
                lambda c: _get_value(c.snapshot.get_latest_measurement("area_income")), "a year"),
    FeatureSpec("mental_health", "Mental health diagnosis", "mental_health",
                _read_diagnosis("mental_health"), direction=1),
    FeatureSpec("hypoglycaemia", "Hypoglycaemia coded in the past year", "hypoglycaemia",
                lambda c: bool(filter_past_year(c.snapshot.diagnoses.get("hypoglycaemia", ()), c.snapshot))),
    FeatureSpec("coeliac", "Coeliac disease", "autoimmune", _read_diagnosis("coeliac")),
    FeatureSpec("thyroid", "Thyroid disease", "autoimmune", _read_diagnosis("thyroid")),
    FeatureSpec("bmi_z", "BMI for age", "bmi",
                lambda c: c.snapshot.compute_bmi_z(c.snapshot.get_latest_measurement("bmi")), "z"),
    FeatureSpec("heart_rate", "Heart rate", "heart_rate", _read_recent_value("heart_rate"), "/min"),
    FeatureSpec("iga_tested", "IgA tested in the past year", "iga",
                lambda c: get_recent_measurement(c.snapshot, "iga") is not None),
    *(FeatureSpec(f"race_{race}", f"Race: {race.replace('_', ' ')}", "race", _read_race(race)) for race in RACES),
    FeatureSpec("hispanic", "Hispanic", "race",
                lambda c: c.demographics.ethnicity == "hispanic" if c.demographics.ethnicity else None),
    *(FeatureSpec(name, f"Local feature {index + 1}", name, _read_local_value(index), "value")
      for name, index in LOCAL_SLOTS.items()),
)
# fmt: on

CONCEPTS = _DECLARED_CONCEPTS | {
    feature.concept: FeatureConcept(feature.label, "results")
    for feature in FEATURES
    if feature.concept not in _DECLARED_CONCEPTS
}
FEATURE_NAMES = tuple(feature.name for feature in FEATURES)
FEATURE_COLUMNS = {name: column for column, name in enumerate(FEATURE_NAMES)}

#: Risk factors that registries and earlier models agree on. Other features need more evidence to be selected.
ESTABLISHED_FEATURES = (
    "dka_count", "dka_past_year", "days_since_dka", "hba1c", "duration", "age", "female", "not_private",
    "mental_health", "days_since_visit", "pump", "cgm",
)  # fmt: skip


def get_feature(name: str) -> FeatureSpec:
    return FEATURES[FEATURE_COLUMNS[name]]


def label_features(definitions: Sequence[LocalFeature]) -> list[FeatureSpec]:
    """Return `FEATURES` with the names, labels and units of a site's `definitions`. For display only."""
    features = list(FEATURES)
    for slot, definition in zip(LOCAL_SLOTS, definitions, strict=False):
        spec = get_feature(slot)
        unit = definition.unit or spec.unit
        features[FEATURE_COLUMNS[slot]] = spec._replace(name=definition.name, label=definition.label, unit=unit)
    return features


def compute_current_features(snapshot: PatientSnapshot) -> dict[str, float]:
    """Return the feature values on the as-of date by name, omitting missing values."""
    context = FeatureContext(snapshot)
    return {feature.name: value for feature in FEATURES if (value := feature.compute(context)) is not None}
