"""Drivers: each concept's SHAP value, its display text and the supporting facts."""

from collections.abc import Callable, Sequence
from datetime import date
from functools import cached_property, partial

from msgspec import Struct

from fhir_mapping.clinical.facts import UNDATED, Episode, Fact, Measurement
from fhir_mapping.clinical.timeline import PatientSnapshot
from fhir_mapping.terminology.local_inputs import LocalFeature
from models import formatting
from models.assessment import signal_drivers
from models.assessment.driver_text import DriverText, describe_latest_date, format_date_suffix
from models.features import care_gaps, context, supplied
from models.features.catalogue import ANTIBODIES, CONCEPTS, LOCAL_SLOTS, FeatureSpec
from models.features.model_inputs import list_dka_stay_results
from models.published import predictors


class Driver(Struct, frozen=True, dict=True):
    """One concept's contribution to the log-odds of admission. It is an association, not a cause.

    The text is built lazily, because a ranking displays few drivers.
    """

    concept: str
    shap: float
    found: bool  # if False, the value was imputed and `shap` is not specific to this patient
    snapshot: PatientSnapshot
    features: Sequence[FeatureSpec]  # those of the concept that the trees read
    full_snapshot: PatientSnapshot  # `snapshot` plus the records that the models do not read

    @cached_property
    def _text(self) -> DriverText:
        if self.concept == "early_hba1c":
            return _describe_early_hba1c(self.snapshot, self.features)
        if not self.found:
            value = "not read" if self.is_unread else "not found"
            return DriverText(value, f"{self.label}: {value}")
        if self.concept == "hba1c":
            return _describe_hba1c(self.snapshot, list_dka_stay_results(self.full_snapshot, "hba1c"), self.shap)
        if self.concept == "testing":
            return _describe_testing(self.snapshot, list_dka_stay_results(self.full_snapshot, "hba1c"))
        if feature := self._local_feature:
            return signal_drivers.describe_local_feature(self.snapshot, feature)
        if self.concept in signal_drivers.CGM_TRENDS and (
            text := signal_drivers.describe_cgm_trend(self.snapshot, self.concept, self.shap)
        ):
            return text
        describe = _DESCRIBERS.get(self.concept)
        return (describe and describe(self.snapshot)) or _describe_features(self.snapshot, self.features)

    @property
    def _local_feature(self) -> LocalFeature | None:
        features, index = self.snapshot.scope.features, LOCAL_SLOTS.get(self.concept)
        return features[index] if index is not None and index < len(features) else None

    @property
    def is_unread(self) -> bool:
        """Whether the value is missing because its resource type was not read."""
        is_appointment_concept = self.concept in ("missed_appointments", "cancellations")
        return not self.found and is_appointment_concept and "Appointment" in self.snapshot.unread_types

    @property
    def label(self) -> str:
        return (self._local_feature or CONCEPTS[self.concept]).label

    @property
    def value(self) -> str:
        """The text that follows the label: "1 admission, on 14 Aug"."""
        return self._text.value

    @property
    def phrase(self) -> str:
        """The standalone text: "DKA admission on 14 Aug"."""
        return self._text.phrase

    @property
    def facts(self) -> Sequence[Fact | Episode]:
        return self._text.facts

    @property
    def sources(self) -> list[str]:
        source_lists = (fact.sources if isinstance(fact, Episode) else [fact.source] for fact in self.facts)
        return list(dict.fromkeys(source for sources in source_lists for source in sources))

    def __repr__(self) -> str:
        return f"Driver({self.label}: {self.value}, shap={self.shap:+.3f})"


def _describe_features(snapshot: PatientSnapshot, features: Sequence[FeatureSpec]) -> DriverText:
    """Return the default text, built from the labels, values and units of `features`."""
    feature_context, texts = context.FeatureContext(snapshot), {}
    for feature in features:
        if (value := feature.compute(feature_context)) is None:
            continue
        if feature.unit:
            number = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
            texts[feature.label] = f"{number}{'' if feature.unit[0] in '%/' else ' '}{feature.unit}"
        else:
            texts[feature.label] = "yes" if value else "no"
    phrase = "; ".join(f"{label}: {text}" for label, text in texts.items())
    return DriverText("".join(texts.values()) if len(features) == 1 else phrase, phrase)


def _describe_dka(snapshot: PatientSnapshot) -> DriverText:
    episodes, possible = snapshot.dka_episodes, formatting.describe_possible_dka(snapshot)
    if episodes:
        last = describe_latest_date(episodes, snapshot)
        if len(episodes) == 1:
            value, phrase = f"1 admission, {last}", f"DKA admission {last}"
        else:
            value, phrase = f"{len(episodes)} admissions, {last}", f"{len(episodes)} DKA admissions, {last}"
        suffix = f"; not counting {possible}" if possible else ""
        return DriverText(value + suffix, phrase + suffix, episodes)
    if possible:
        return DriverText(f"not counting {possible}", f"not counting {possible}")
    if snapshot.onset_episode:
        return DriverText("at onset only", formatting.describe_admissions(snapshot), [snapshot.onset_episode])
    if snapshot.onset and not snapshot.onset.confirmed:
        value = (
            f"none since {formatting.format_date(snapshot.onset.event_date, snapshot.as_of)}, earlier history not seen"
        )
        return DriverText(value, formatting.describe_admissions(snapshot))
    return DriverText("none on record", "no earlier DKA admission on record")


def _is_order_known(first: Measurement, second: Measurement) -> bool:
    lower, higher = sorted((first, second), key=lambda result: result.value)
    return lower.bound != ">" and higher.bound != "<"


def _describe_hba1c(snapshot: PatientSnapshot, excluded: Sequence[Measurement], shap: float) -> DriverText:
    """`excluded` holds the HbA1c results from DKA stays. No trend is stated across one of them, or against `shap`."""
    results = snapshot.get_daily_means("hba1c")
    latest, past_year = results[-1], context.filter_past_year(results, snapshot)
    previous = results[-2] if len(results) > 1 else None
    skipped = [result for result in excluded if result.event_date > (previous.event_date if previous else date.min)]
    value = level = formatting.format_hba1c(latest, snapshot.hba1c_unit) + format_date_suffix(latest, snapshot)
    # Beyond a bound such as ">14", the direction of the change may be unknown.
    if previous and (skipped or not _is_order_known(latest, previous)):
        value += (
            f" and {formatting.format_hba1c(previous, snapshot.hba1c_unit)}{format_date_suffix(previous, snapshot)}"
        )
    elif previous and abs(change := latest.value - previous.value) >= 0.25 and change * shap > 0:
        value += f", {'up' if change > 0 else 'down'} from {formatting.format_hba1c(previous, snapshot.hba1c_unit)}"
    # The year's mean counts too, and can pull the other way.
    if (
        len(past_year) > 2
        and abs((mean := sum(result.value for result in past_year) / len(past_year)) - latest.value) >= 1
    ):
        scope = ", outside DKA stays" if context.filter_past_year(excluded, snapshot) else ""
        value += f" (mean {formatting.format_hba1c_level(mean, snapshot.hba1c_unit)} in the past year{scope})"
    if skipped:
        listed = " and ".join(
            formatting.format_hba1c(result, snapshot.hba1c_unit) + format_date_suffix(result, snapshot)
            for result in skipped[-2:]
        )
        value += f"; not counting {listed}, taken during a DKA admission"
    days = {result.event_date for result in (*past_year, *results[-2:])}
    # A card has no room for the list of skipped results.
    phrase = f"HbA1c {level}, outside DKA stays" if skipped else f"HbA1c {value}"
    return DriverText(value, phrase, [result for result in snapshot.hba1c if result.event_date in days])


def _describe_early_hba1c(snapshot: PatientSnapshot, features: Sequence[FeatureSpec]) -> DriverText:
    """Describe only the results in `features`, because the trees read no others."""
    names = {feature.name for feature in features}
    matches = {
        f"at {month} months" if month else "at onset": result
        for month, result in context.get_early_hba1c(snapshot).items()
        if f"hba1c_{month}m" in names
    }
    if "hba1c_first" in names and "at onset" not in matches and snapshot.hba1c:
        matches = {"when first recorded": snapshot.get_daily_means("hba1c")[0]} | matches
    value = ", ".join(
        f"{formatting.format_hba1c(result, snapshot.hba1c_unit)} {timing}" for timing, result in matches.items()
    )
    if not matches:
        value = "none " + " or ".join(feature.label.removeprefix("HbA1c ") for feature in features)
    return DriverText(value, f"HbA1c {value}", list(matches.values()))


def _describe_duration(snapshot: PatientSnapshot) -> DriverText | None:
    if not (onset := snapshot.onset):
        return None
    value = ("" if onset.confirmed else "at least ") + formatting.format_duration(
        context.count_days_since(onset.event_date, snapshot)
    )
    return DriverText(
        value, f"diabetes for {value}", [Fact(onset.event_date, onset.event_date, source) for source in onset.sources]
    )


def _describe_age(snapshot: PatientSnapshot) -> DriverText:
    years = int(snapshot.age or 0)
    return DriverText(formatting.format_count(years, "year"), f"age {years}")


def _describe_onset_age(snapshot: PatientSnapshot) -> DriverText | None:
    if not (snapshot.onset and snapshot.demographics.birth_date):
        return None
    years = int((snapshot.onset.event_date - snapshot.demographics.birth_date).days / context.YEAR_DAYS)
    return DriverText(formatting.format_count(years, "year"), f"diagnosed at age {years}")


def _describe_sex(snapshot: PatientSnapshot) -> DriverText:
    return DriverText(str(snapshot.demographics.sex), str(snapshot.demographics.sex))


def _describe_onset_dka(snapshot: PatientSnapshot) -> DriverText:
    if episode := snapshot.onset_episode:
        return DriverText(
            f"yes, on {formatting.format_date(episode.event_date, snapshot.as_of)}", "DKA at onset", [episode]
        )
    return DriverText("no", "no DKA at onset")


def _describe_c_peptide(snapshot: PatientSnapshot) -> DriverText | None:
    if not (result := snapshot.get_onset_measurement("c_peptide")):
        return None
    value = f"{result.bound or ''}{result.value:.2g} ng/mL{format_date_suffix(result, snapshot)}"
    return DriverText(value, f"C-peptide at onset {value}", [result])


def _describe_antibodies(snapshot: PatientSnapshot) -> DriverText:
    matches = [finding for concept in ANTIBODIES if (finding := snapshot.get_latest_finding(concept))]
    value = ", ".join(f"{ANTIBODIES[finding.concept]} {finding.value}" for finding in matches)
    return DriverText(value, f"antibodies: {value}", matches)


def _describe_visits(snapshot: PatientSnapshot) -> DriverText:
    if not snapshot.visits:
        return DriverText("no visit on record", "no earlier clinic visit on record")
    last, past_year = snapshot.visits[-1], context.filter_past_year(snapshot.visits, snapshot)
    days = context.count_days_since(last.event_date, snapshot)
    latest_date = describe_latest_date(past_year or [last], snapshot)
    phrase = f"{formatting.format_count(len(past_year), 'clinic visit')} in the past year, {latest_date}"
    is_latest = (snapshot.last_visit or last).event_date == last.event_date
    value = f"{'last' if is_latest else 'previous'} visit{format_date_suffix(last, snapshot)}"
    return DriverText(
        f"{value}; {len(past_year)} in the past year",
        care_gaps.describe_absence(snapshot, last.event_date) if days >= 180 else phrase,
        past_year or [last],
    )


def _describe_testing(snapshot: PatientSnapshot, excluded: Sequence[Measurement]) -> DriverText:
    latest = snapshot.get_daily_means("hba1c")[-1]
    ago = formatting.format_time_ago(latest.event_date, snapshot.as_of)
    if excluded and excluded[-1].event_date > latest.event_date:
        ago += ", apart from during a DKA admission"
    return DriverText(f"last measured {ago}", f"HbA1c last measured {ago}", [latest])


def _describe_acute_care(snapshot: PatientSnapshot) -> DriverText:
    stays = context.get_non_dka_acute_care(snapshot)
    if not stays:
        return DriverText("none in the past year", "no other hospital care in the past year")
    last = f"in the past year, {describe_latest_date(stays, snapshot)}"
    return DriverText(
        f"{len(stays)} {last}", f"{formatting.format_count(len(stays), 'other hospital attendance')} {last}", stays
    )


def _describe_device(concept: str, name: str, snapshot: PatientSnapshot) -> DriverText:
    if not (treatment := snapshot.get_active_treatment(concept)):
        return DriverText("none on record", f"no {name} on record")
    recorded = "" if treatment.source == supplied.SOURCE or treatment.event_date == UNDATED else ", recorded"
    return DriverText(f"in use{recorded}{format_date_suffix(treatment, snapshot)}", f"uses a {name}", [treatment])


def _describe_measurement(concept: str, name: str, unit: str, snapshot: PatientSnapshot) -> DriverText | None:
    if not (result := snapshot.get_latest_measurement(concept)):
        return None
    value = f"{result.bound or ''}{result.value:,.0f}{unit}{format_date_suffix(result, snapshot)}"
    return DriverText(value, f"{name} {value}", [result])


def _describe_insurance(snapshot: PatientSnapshot) -> DriverText | None:
    if not (insurance := snapshot.get_primary_insurance()):
        return None
    kind = "no" if insurance.kind == "self_pay" else insurance.kind
    return DriverText(insurance.kind.replace("_", "-"), f"{kind} insurance", [insurance])


def _describe_income(snapshot: PatientSnapshot) -> DriverText:
    income = predictors.get_answer(snapshot, "income")
    facts = [*snapshot.findings.get("income", ())[-1:], *snapshot.diagnoses.get("low_income", ())[-1:]]
    return DriverText(str(income), f"{income} family income", facts)


def _describe_diagnoses(name: str, concepts: Sequence[str], snapshot: PatientSnapshot) -> DriverText:
    matches = [diagnoses[-1] for concept in concepts if (diagnoses := snapshot.diagnoses.get(concept))]
    if not matches:
        return DriverText("none on record", f"no {name} on record")
    recorded = f"recorded{format_date_suffix(max(matches, key=lambda fact: fact.event_date), snapshot)}"
    if not all(chart_names := [diagnosis.name or "" for diagnosis in matches]):
        return DriverText(recorded, name, matches)
    return DriverText(f"{' and '.join(chart_names)}, {recorded}", " and ".join(chart_names), matches)


def _describe_hypoglycaemia(snapshot: PatientSnapshot) -> DriverText:
    matches = context.filter_past_year(snapshot.diagnoses.get("hypoglycaemia", ()), snapshot)
    if not matches:
        return DriverText("none coded in the past year", "no hypoglycaemia coded in the past year")
    return DriverText(
        f"coded{format_date_suffix(matches[-1], snapshot)}",
        f"hypoglycaemia{format_date_suffix(matches[-1], snapshot)}",
        matches,
    )


def _describe_bmi(snapshot: PatientSnapshot) -> DriverText | None:
    if not (bmi := snapshot.get_latest_measurement("bmi")):
        return None
    value = f"{bmi.value:.1f} (z {snapshot.compute_bmi_z(bmi):+.1f}){format_date_suffix(bmi, snapshot)}"
    return DriverText(value, f"BMI {value}", [bmi])


def _describe_iga(snapshot: PatientSnapshot) -> DriverText:
    if test := context.get_recent_measurement(snapshot, "iga"):
        return DriverText(
            f"tested{format_date_suffix(test, snapshot)}", f"IgA tested{format_date_suffix(test, snapshot)}", [test]
        )
    return DriverText("none in the past year", "no IgA test in the past year")


def _describe_race(snapshot: PatientSnapshot) -> DriverText:
    value = ", ".join(
        category.replace("_", " ")
        for category in (snapshot.demographics.race, snapshot.demographics.ethnicity)
        if category
    )
    return DriverText(value, f"recorded as {value}")


# Text per concept. A concept without an entry gets the text of `_describe_features`.
_DESCRIBERS: dict[str, Callable[[PatientSnapshot], DriverText | None]] = {
    "dka": _describe_dka,
    "duration": _describe_duration,
    "age": _describe_age,
    "onset_age": _describe_onset_age,
    "sex": _describe_sex,
    "onset_dka": _describe_onset_dka,
    "c_peptide": _describe_c_peptide,
    "antibodies": _describe_antibodies,
    "visits": _describe_visits,
    "acute_care": _describe_acute_care,
    "pump": partial(_describe_device, "pump", "pump"),
    "cgm": partial(_describe_device, "cgm", "CGM"),
    "time_in_range": partial(_describe_measurement, "time_in_range", "time in range", "%"),
    "insurance": _describe_insurance,
    "income": _describe_income,
    "area_income": partial(_describe_measurement, "area_income", "area income", ""),
    "mental_health": partial(_describe_diagnoses, "mental health diagnosis", ["mental_health"]),
    "hypoglycaemia": _describe_hypoglycaemia,
    "autoimmune": partial(_describe_diagnoses, "coeliac or thyroid disease", ["coeliac", "thyroid"]),
    "bmi": _describe_bmi,
    "heart_rate": partial(_describe_measurement, "heart_rate", "heart rate", "/min"),
    "iga": _describe_iga,
    "race": _describe_race,
    **signal_drivers.DESCRIBERS,
}
