"""Builders of small patient charts, dated in days before `AS_OF`."""

from datetime import date, timedelta

from tests import fhir_builders

AS_OF = date(2027, 1, 2)


def format_days_ago(days):
    return str(AS_OF - timedelta(days))


def build_hba1c(days, percent, **fields):
    return fhir_builders.build_hba1c(f"a{days}-{percent}", format_days_ago(days), percent, **fields)


def build_visit(days, **fields):
    return fhir_builders.build_encounter(f"v{days}", format_days_ago(days), **fields)


def build_dka_stay(days, nights=2, **fields):
    return fhir_builders.build_dka_stay(f"s{days}", format_days_ago(days), format_days_ago(days - nights), **fields)


def build_timeline(*resources, age=14, onset=1500, **patient):
    """Return the timeline of a patient with type 1 diabetes. Lists in `resources` are flattened."""
    flattened = [resource for item in resources for resource in (item if isinstance(item, list) else [item])]
    born = None if age is None else AS_OF.replace(year=AS_OF.year - age).isoformat()
    return fhir_builders.build_timeline(
        [
            fhir_builders.build_patient(birth_date=born, **patient),
            fhir_builders.build_t1d_condition(onset=format_days_ago(onset)),
            *flattened,
        ]
    )


def build_regular_care(percent=8.0, quarters=8):
    return [
        resource
        for quarter in range(quarters)
        for resource in (build_visit(30 + 90 * quarter), build_hba1c(30 + 90 * quarter, percent))
    ]


def build_high_risk_timeline(**options):
    return build_timeline(
        build_regular_care(12.5),
        build_dka_stay(41),
        build_dka_stay(150),
        build_dka_stay(300),
        fhir_builders.build_coverage("c", "2"),
        **options,
    )
