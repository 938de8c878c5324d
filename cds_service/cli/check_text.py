"""Format the result of the `check` command."""

from collections.abc import Iterable, Iterator

from cds_service.workflows.check.files import FileFindings
from cds_service.workflows.check.findings import CheckResult
from cds_service.workflows.check.patients import INPUTS, PatientFindings
from cds_service.workflows.check.suggestions import MAX_SUGGESTION_COUNT, build_mapping_lines, list_most_common
from cds_service.workflows.rank.formatting import APPOINTMENTS_NOT_READ
from cds_service.workflows.safe_output import escape_control_characters
from fhir_mapping.mapping.unmapped import UnmappedCode, UnmappedKind
from models.assessment.care_flags import CARE_FLAG_LABELS
from models.training.sample_size import MIN_EVENT_PATIENT_COUNT, Sufficiency

_MAX_ERROR_COUNT = 20
_HEADINGS: dict[UnmappedKind, str] = {
    "diagnosis": "Diagnoses in no known code system",
    "class": "Encounter classes in no known system",
    "encounter_type": "Encounter types to map, where the class does not show whether the child was seen",
    "unit": "Units that are not known, so these results are excluded",
    "cover": "Insurance that says neither public nor private",
    "result": "Results with no concept (only the sequence model can learn from these)",
    "uncategorised": "Results in no category that the hook searches; list their codes in observation_codes",
}


def format_findings(findings: CheckResult, *, validated: bool) -> str:
    sections = [_format_counts("Resources", findings.files.resources.most_common(), None)]
    if patients := findings.children:
        sections += [_format_statuses(patients, findings), _format_possible_dka(patients), *_format_merges(findings)]
        sections += [_format_coverage(patients), _format_care_flags(patients, findings)]
        sections += [_format_sample_size(findings.sufficiency), _format_exclusions(patients)]
    for kind, heading in _HEADINGS.items():
        sections.append(
            _format_counts(
                heading,
                [
                    (_describe_code(entry), count)
                    for entry, count in list_most_common(findings.files.unmapped_codes, kind)
                ],
            )
        )
    sections.append(list(_format_errors(findings.files, validated)))
    if lines := build_mapping_lines(findings.files.unmapped_codes):
        instructions = [
            "# Lines for your settings file. Check each one; complete and uncomment those you need.",
            "# Where the file already has a table or key, add to it.",
        ]
        sections.append([*instructions, *lines])
    return "\n\n".join("\n".join(map(escape_control_characters, lines)) for lines in sections if lines) + "\n"


def _format_counts(
    heading: str, counts: Iterable[tuple[str, int]], max_count: int | None = MAX_SUGGESTION_COUNT
) -> list[str]:
    lines = [f"{count:>11,}  {name}" for name, count in counts]
    return [heading, *_truncate_lines(lines, max_count)] if lines else []


def _truncate_lines(lines: list[str], max_count: int | None) -> list[str]:
    if max_count and len(lines) > max_count:
        return [*lines[:max_count], f"{'':>11}  and {len(lines) - max_count:,} more"]
    return lines


def _format_statuses(patients: PatientFindings, findings: CheckResult) -> list[str]:
    counts = sorted(patients.statuses.items(), key=lambda pair: (pair[0][0] != "assessed", -pair[1], pair[0]))
    labelled_counts = [
        (status.replace("_", " ") + (f": {reason}" if reason else ""), count) for (status, reason), count in counts
    ]
    heading = f"Patients as of {findings.as_of}: {patients.assessed:,} of {patients.statuses.total():,} can be assessed"
    return _format_counts(heading, labelled_counts, None)


def _format_possible_dka(patients: PatientFindings) -> list[str]:
    if not patients.with_possible_dka:
        return []
    return [
        f"Patients with possible DKA: {patients.with_possible_dka:,}. The chart has a dated sign of DKA and no"
        " confirmed admission; `rank` lists each with both risks."
    ]


def _format_merges(findings: CheckResult) -> Iterator[list[str]]:
    """Yield one section for merges, and one for merges whose surviving Patient is absent."""
    absent_ids = set(findings.missing_survivors.values())
    merged = [
        f"{', '.join(retired)} merged into {survivor}"
        for survivor, retired in sorted(findings.merges.items())
        if survivor not in absent_ids
    ]
    absent = [f"{retired} merged into {survivor}" for retired, survivor in sorted(findings.missing_survivors.items())]
    for heading, lines in (("Merged patients", merged), ("Merged into a Patient that is not in the files", absent)):
        if lines:
            yield [
                f"{heading}: {len(lines):,}",
                *_truncate_lines([f"{'':>13}{line}" for line in lines], MAX_SUGGESTION_COUNT),
            ]


def _format_exclusions(patients: PatientFindings) -> list[str]:
    counts = sorted(patients.exclusion_counts.items(), key=lambda pair: (-pair[1], pair[0]))
    labelled = [(f"{label}, such as: {patients.exclusion_examples[label]}", count) for label, count in counts]
    return _format_counts("Excluded records", labelled, None)


def _format_coverage(patients: PatientFindings) -> list[str]:
    if not patients.assessed:
        return []
    cells = [f"{patients.input_counts[name] / patients.assessed:>5.0%}  {name:<27}" for name in INPUTS]
    row_count = -(-len(cells) // 3)
    return ["Coverage among them", *(f"  {''.join(cells[row::row_count])}".rstrip() for row in range(row_count))]


def _format_care_flags(patients: PatientFindings, findings: CheckResult) -> list[str]:
    if not (active_count := patients.active_count):
        return []
    lines = [
        f"Care flags: {patients.with_care_flag:,} of {active_count:,} children seen in the past 18 months have at"
        " least one. Set the thresholds in [care_flags]"
    ]
    for code, label in CARE_FLAG_LABELS.items():
        count = patients.care_flag_counts[code]
        share = "off" if code in findings.disabled_care_flags else f"{count / active_count:.0%}"
        lines.append(f"{count:>11,}  {share:>4}  {label} ({code})")
    return [*lines, APPOINTMENTS_NOT_READ] if "Appointment" in findings.unread_types else lines


def _format_sample_size(sufficiency: Sufficiency | None) -> list[str]:
    if sufficiency is None:
        return []
    event_count = sufficiency.population.children_with_event
    counts = (
        f"{event_count:,} children were admitted with DKA within 180 days of a quarterly row;"
        f" {MIN_EVENT_PATIENT_COUNT} are needed."
    )
    if sufficiency.refusal is None:
        return [f"Training: enough events. {counts}", "`train` still refuses a model that these outcomes contradict."]
    verdict = "too few events" if event_count < MIN_EVENT_PATIENT_COUNT else "not possible yet"
    return [f"Training: {verdict}. {counts}", f"`train` would refuse: {sufficiency.refusal}."]


def _describe_code(entry: UnmappedCode) -> str:
    if entry.kind in ("unit", "uncategorised"):
        return f"{entry.code[:60]} for {entry.system}" if entry.code else entry.system
    parts = [f"{entry.system[:120]}|{entry.code[:60]}" if entry.code else "(no code)", entry.name[:60]]
    if entry.guess:
        parts.append(
            f"(read as {entry.guess})" if entry.kind in ("class", "encounter_type") else f"(looks like {entry.guess})"
        )
    return "  ".join(filter(None, parts))


def _format_errors(files: FileFindings, validated: bool) -> Iterator[str]:
    if files.errors or validated:
        yield f"Invalid resources: {files.errors.total():,}"
    for error, count in sorted(files.errors.items(), key=lambda pair: (-pair[1], pair[0]))[:_MAX_ERROR_COUNT]:
        yield f"{count:>11,}  {error}"
        yield from (f"{'':>15}{location}" for location in files.format_locations(error))
    if len(files.errors) > _MAX_ERROR_COUNT:
        yield f"{'':>11}  and {len(files.errors) - _MAX_ERROR_COUNT:,} more kinds"
