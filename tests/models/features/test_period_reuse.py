"""`iter_periods` reuses periods between snapshots, and must give what `build_periods` gives for each alone."""

from dataclasses import fields, replace
from datetime import timedelta

import msgspec
import pytest

from fhir_mapping.clinical.timeline import Timeline
from models.features.model_inputs import filter_model_inputs
from models.features.periods import PERIOD_DAYS, build_periods, iter_periods
from tests.models.patient_builders import AS_OF

SERIES_NAMES = [field.name for field in fields(Timeline) if field.name not in ("demographics", "scope")]


def delay_facts(series):
    """Return `series` with every second fact recorded 200 days late."""
    if isinstance(series, dict):
        return {concept: delay_facts(facts) for concept, facts in series.items()}
    return [
        fact if index % 2 else msgspec.structs.replace(fact, available_date=fact.available_date + timedelta(200))
        for index, fact in enumerate(series)
    ]


@pytest.mark.parametrize("delayed_series", [None, *SERIES_NAMES])
def test_reused_periods_equal_rebuilt_periods(timelines, delayed_series):
    admitted = [timeline for timeline in timelines[:60] if timeline.get_outcome_episodes()]
    for timeline in (*timelines[:4], *admitted[:4]):
        changes = {delayed_series: delay_facts(getattr(timeline, delayed_series))} if delayed_series else {}
        delayed = replace(timeline, **changes)
        dates = [AS_OF - timedelta(PERIOD_DAYS * count) for count in range(24, -1, -1) if count != 10]
        snapshots = [filter_model_inputs(delayed.get_snapshot(as_of), None) for as_of in dates]
        assert list(iter_periods(snapshots)) == [build_periods(snapshot) for snapshot in snapshots]
