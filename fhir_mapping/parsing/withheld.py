"""Decide from a server's OperationOutcome issues whether records that affect the result are missing."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from fhir_mapping.inputs import ALL_TYPES, add_referenced_types
from fhir_mapping.parsing.resources import Issue

_EPIC_WITHHELD_CODE = "59204"
_READABLE_TYPES = frozenset(add_referenced_types(ALL_TYPES))

# Epic names the sub-type only in text: "Client not authorized for Condition - Encounter Diagnosis. Search results..."
_SUBTYPE = re.compile(r"authorized for ([A-Z][A-Za-z]{1,40}) - ([A-Za-z][A-Za-z ,&()-]{0,60})")
# Sub-types from Epic's API catalogue that hold no diabetes diagnosis, laboratory result, vital sign or treatment.
_IRRELEVANT_SUBTYPES = re.compile(
    r"\b(dental( findings?)?|periodontal|genomics?|phenotype|infection|lines, drains, airways|labor and delivery"
    r"|newborn delivery|obstetrics and gynecology|dicom image characteristics|smartdata elements|prior auth"
    r"|(outside record )?(activities of daily living|sexual orientation|pregnancy status|occupation))\b"
)
_BOILERPLATE = re.compile(
    r"(client|user) (is )?not authorized for|(search )?results of this (sub-)?type (have not been|will not be) \w+"
    rf"|\b(no|and|withheld|suppressed|{'|'.join(sorted(_READABLE_TYPES)).lower()})\b|\W"
)


@dataclass(frozen=True, slots=True)
class WithheldType:
    resource_type: str | None  # None if the issue does not name one
    label: str  # such as "Condition - Encounter Diagnosis"; holds no patient data


def find_withheld(
    issues: Iterable[Issue], types: Collection[str] = ALL_TYPES, accepted: Collection[str] = ()
) -> list[WithheldType]:
    """Return the suppressed sub-types of `types` that can affect the result. An unknown sub-type can.

    `accepted` holds the labels of the sub-types that the site does without.
    """
    withheld = []
    for issue in filter(_is_suppression, issues):
        remainder, irrelevant_count = _IRRELEVANT_SUBTYPES.subn(" ", issue.text.lower())
        if irrelevant_count and not _BOILERPLATE.sub("", remainder):
            continue
        subtypes = _SUBTYPE.findall(issue.text)
        if not subtypes:
            withheld.append(WithheldType(None, "an unnamed sub-type"))
        for resource_type, subtype in subtypes:
            if resource_type in add_referenced_types(types):
                withheld.append(WithheldType(resource_type, f"{resource_type} - {subtype.strip()}"))
    accepted_labels = {label.casefold() for label in accepted}
    return [
        item
        for item in dict.fromkeys(withheld)
        if not item.resource_type or item.label.casefold() not in accepted_labels
    ]


def describe_failure(
    issues: Collection[Issue], types: Collection[str] = ALL_TYPES, accepted: Collection[str] = ()
) -> str | None:
    """Return why records of `types` may be missing, or None if `issues` are harmless. The text can be logged."""
    if withheld := find_withheld(issues, types, accepted):
        labels = ", ".join(item.label for item in withheld)
        return f"the server withheld results ({labels}); authorize this client for them in the EHR"
    if any(issue.is_failure and not _is_suppression(issue) for issue in issues):
        return "the server reports that the search failed in part"
    return None


def _is_suppression(issue: Issue) -> bool:
    return issue.code == "suppressed" or (
        issue.details is not None and _EPIC_WITHHELD_CODE in issue.details.get_codes()
    )
