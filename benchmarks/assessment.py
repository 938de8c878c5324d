"""Assessing a chart that is already mapped, as the hook, the app and `rank` do."""

import sys

from benchmarks.harness import CLINIC_END, BenchmarkRun, Timing
from fhir_mapping.clinical.timeline import Timeline
from fhir_mapping.cohort.reader import read_cohort
from fhir_mapping.mapping.mapper import Mapper
from models.assessment import details
from models.assessment.assess import assess_patient, assess_timelines
from models.inference.pack import Pack, load_pack

_LOAD_PACK_SCRIPT = "import models.assessment.assess, models.inference.pack as pack; pack.load_pack('starter')"


def run_benchmark(bench: BenchmarkRun) -> None:
    bench.record_timing(
        "load_pack", "the starter, in a new process", bench.time_process([sys.executable, "-c", _LOAD_PACK_SCRIPT])
    )
    pack = load_pack("starter")
    with read_cohort([bench.simulate_clinic(100 if bench.quick else 1000)], Mapper()) as cohort:
        timelines = [
            timeline
            for batch in cohort.map(list)
            for timeline in batch
            if assess_patient(timeline, CLINIC_END, pack).dka
        ]
    timelines.sort(key=_count_facts)
    for timeline in (timelines[len(timelines) // 2], timelines[-1]):
        _time_patient(bench, timeline, pack)
    (batch,) = bench.time_calls(lambda: assess_timelines(timelines, CLINIC_END, pack), repeat=10)
    bench.record_timing(
        "assess_many", f"each of {len(timelines)} simulated children", Timing(batch.seconds / len(timelines))
    )


def _time_patient(bench: BenchmarkRun, timeline: Timeline, pack: Pack) -> None:
    assessment = assess_patient(timeline, CLINIC_END, pack)
    calls = {
        "assess, with its JSON": lambda: assess_patient(timeline, CLINIC_END, pack).to_json(),
        "past_quarters": lambda: details.assess_past_quarters(timeline, CLINIC_END, pack),
        "lstm_curve": lambda: details.compute_lstm_curve(assessment, pack),
        "lstm_shapley": lambda: details.explain_lstm_risk(assessment, pack),
    }
    for name, timing in zip(calls, bench.time_calls(*calls.values()), strict=True):
        bench.record_timing(name, f"a simulated child with {_count_facts(timeline):,} results and codes", timing)


def _count_facts(timeline: Timeline) -> int:
    return len(timeline.coded_events) + sum(map(len, timeline.measurements.values()))
