"""Did it predict? Discrimination, calibration, reach and lead time of the predictions that were served."""

from datetime import date
from math import fsum

import numpy as np
import pandas as pd
from msgspec import Struct
from msgspec.structs import replace

from models.monitoring.programme import HORIZON, TOO_RECENT, JoinedProgramme, thin_predictions
from models.validation import metrics
from models.validation.resampling import Estimate, Resamples, compute_estimate, compute_share_estimate
from models.validation.suppression import pool_small_groups

_CALIBRATION_CUTS = (0.02, 0.05, 0.1, 0.2)


class ListOutcome(Struct, frozen=True):
    """The ranked children of one saved run."""

    as_of: date
    patient_count: int
    expected_count: float | None  # the sum of the risks; None without a model
    observed_count: int | None  # admitted within the horizon; None until it has passed
    censored_count: int | None  # not seen to be admitted, with an unknown outcome; they are in `expected_count`
    model: str


class AdmissionAccuracy(Struct, frozen=True):
    """Every estimate is None if too few children were admitted."""

    kind: str  # all, first or repeat
    patient_count: int | None = None
    admitted_patient_count: int | None = None
    auroc: Estimate | None = None
    observed_over_expected: Estimate | None = None
    calibration_slope: Estimate | None = None
    selected_share: Estimate | None = None  # of predictions
    reach: Estimate | None = None  # the share selected, of predictions that an admission followed
    lead_days: tuple[float, float, float] | None = None  # quartiles, from the first selection within the horizon


class CalibrationBand(Struct, frozen=True):
    label: str
    expected: float
    observed: Estimate | None


class SourceAccuracy(Struct, frozen=True):
    source: str
    model: str
    has_risks: bool
    first_date: date
    last_date: date
    kinds: list[AdmissionAccuracy]  # all, first and repeat
    calibration: list[CalibrationBand]


def summarise_lists(programme: JoinedProgramme) -> list[ListOutcome]:
    by_list, results = programme.rows.groupby("list_index").indices, []
    for index, served_list in enumerate(programme.record.lists):
        rows = programme.rows.iloc[by_list.get(index, np.array([], int))]
        is_mature, is_admitted = served_list.as_of + HORIZON <= programme.end, rows["days_to_admission"].notna()
        results.append(
            ListOutcome(
                served_list.as_of,
                len(rows),
                None if rows["risk"].isna().any() else round(fsum(rows["risk"]), 6),
                rows["patient"][is_admitted].nunique() if is_mature else None,
                int((~rows["is_labelled"] & ~is_admitted).sum()) if is_mature else None,
                served_list.model,
            )
        )
    return results


def count_censored_patients(programme: JoinedProgramme) -> dict[str, int]:
    """Count, by reason, the patients with a prediction that is old enough and still has no known outcome."""
    rows = programme.served
    censored = rows[~rows["is_labelled"] & (rows["outcome"] != TOO_RECENT)].drop_duplicates("patient")
    return {str(reason): int(count) for reason, count in censored["outcome"].value_counts().items()}


def measure_sources(programme: JoinedProgramme, seed: int, min_count: int) -> list[SourceAccuracy]:
    """Measure each source and model apart. The most relevant is first: measurable, then a list, then the latest."""
    results = [
        _measure_source(str(source), str(model), rows, seed, min_count)
        for (source, model), rows in programme.served.groupby(["source", "model"])
    ]
    return sorted(
        results, key=lambda item: (item.kinds[0].auroc is None, item.source != "lists", -item.last_date.toordinal())
    )


def _measure_source(source: str, model: str, rows: pd.DataFrame, seed: int, min_count: int) -> SourceAccuracy:
    thinned, has_risks = thin_predictions(rows), bool(rows["risk"].notna().all())
    labelled = thinned[thinned["is_labelled"]]
    overall = _measure_kind("all", labelled, rows, seed, min_count)
    kinds = [
        _measure_kind(
            kind, labelled[labelled["has_earlier_dka"] == flag], rows[rows["has_earlier_dka"] == flag], seed, min_count
        )
        for kind, flag in (("first", False), ("repeat", True))
    ]
    if any(kind.auroc is None for kind in kinds):  # subtraction from the total would give the small count
        kinds = [replace(kind, patient_count=None, admitted_patient_count=None) for kind in kinds]
    calibration = _measure_calibration(labelled, seed, min_count) if has_risks and overall.auroc else []
    dates = rows["as_of"].dt.date
    return SourceAccuracy(source, model, has_risks, dates.min(), dates.max(), [overall, *kinds], calibration)


def _count_smaller_side(rows: pd.DataFrame) -> int:
    return min(rows["patient"][rows["label"]].nunique(), rows["patient"][~rows["label"]].nunique())


def _measure_kind(
    kind: str, labelled: pd.DataFrame, rows: pd.DataFrame, seed: int, min_count: int
) -> AdmissionAccuracy:
    if _count_smaller_side(labelled) < min_count:
        return AdmissionAccuracy(kind)
    label, risk, is_selected = (labelled[name].to_numpy() for name in ("label", "risk", "is_selected"))
    resamples, has_risks = Resamples(labelled["patient"].to_numpy(), seed), not np.isnan(risk).any()
    ranking = metrics.RankedList(risk if has_risks else labelled["score"].to_numpy(), label, resamples)
    admitted_count = resamples.count_patients(label)
    result = AdmissionAccuracy(
        kind,
        labelled["patient"].nunique(),
        admitted_count,
        auroc=compute_share_estimate(ranking.compute_auroc(), admitted_count),
    )
    if rows["is_selected"].any():
        result = replace(
            result,
            selected_share=resamples.estimate_share(is_selected),
            reach=resamples.estimate_share(is_selected, label),
            lead_days=_measure_lead_days(rows, min_count),
        )
    if not has_risks:
        return result
    return replace(
        result,
        observed_over_expected=compute_estimate(metrics.compute_observed_over_expected(risk, label, resamples)),
        calibration_slope=compute_estimate(metrics.compute_calibration_slope(risk, label, resamples)),
    )


def _measure_lead_days(rows: pd.DataFrame, min_count: int) -> tuple[float, float, float] | None:
    """Lead time is conditional on an admission, so it uses every prediction, however recent."""
    warned = rows[rows["is_selected"] & rows["days_to_admission"].notna()]
    if warned["patient"].nunique() < min_count:
        return None
    admission_date = warned["as_of"] + pd.to_timedelta(warned["days_to_admission"], unit="D")
    lead_days = warned.groupby(["patient", admission_date])["days_to_admission"].max()
    low, median, high = lead_days.quantile([0.25, 0.5, 0.75]).round().tolist()
    return low, median, high


def _measure_calibration(rows: pd.DataFrame, seed: int, min_count: int) -> list[CalibrationBand]:
    band = np.searchsorted(_CALIBRATION_CUTS, rows["risk"], "right").astype(str)
    pools = pool_small_groups(
        map(str, range(len(_CALIBRATION_CUTS) + 1)),
        lambda names: _count_smaller_side(rows[np.isin(band, names)]),
        ordered=True,
        min_count=min_count,
    )
    resamples, limits = Resamples(rows["patient"].to_numpy(), seed), (0, *_CALIBRATION_CUTS, 1)
    return [
        CalibrationBand(
            f"{limits[int(pool[0])]:.0%} to {limits[int(pool[-1]) + 1]:.0%}",
            round(float(rows["risk"][np.isin(band, pool)].mean()), 4),
            resamples.estimate_share(rows["label"].to_numpy(), np.isin(band, pool)),
        )
        for pool in pools
    ]
