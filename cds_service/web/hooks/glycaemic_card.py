"""The glycaemic control card: measured control and its trend, then one line of the published profile."""

from collections.abc import Sequence

from cds_service.config.settings import Settings
from cds_service.web.hooks import markdown
from cds_service.web.hooks.cards import Card
from models.assessment import display
from models.assessment.results import Assessment
from models.published import profile_text
from models.published.measured import compute_measured_control
from models.published.profile import build_glycaemic_profile


def build_glycaemic_card(assessment: Assessment, settings: Settings, *, warnings: Sequence[str] = ()) -> Card:
    snapshot, published, probability = assessment.snapshot, "", None
    if assessment.status == "assessed":
        profile = build_glycaemic_profile(snapshot, target=settings.hba1c_target)
        measured, probability, published = (
            profile.measured,
            profile.probability,
            profile_text.summarize_profile(profile),
        )
    else:
        measured = compute_measured_control(snapshot, settings.hba1c_target)
    lines = {
        "Recent results": profile_text.describe_recent_results(measured),
        "Mean": profile_text.describe_mean(measured),
        "Published profile": published,
        "Excluded": ", ".join(display.describe_material_exclusions(snapshot, {"hba1c"})),
    }
    band = "Poor" if measured.latest_is_poor else "AboveTarget" if measured.above_target else ""
    return Card(
        summary=profile_text.describe_latest_result(measured) + (f"; trend {measured.trend}" if measured.trend else ""),
        detail=markdown.join_paragraphs(
            "Only one follow-up result, so no trend yet." if measured.result_count == 1 else "",
            *(markdown.format_labelled_line(label, [text]) for label, text in lines.items() if text),
            markdown.describe_server_warnings(warnings),
        ),
        indicator="info",
        topic=f"GlycaemicControl{band}",
        extension={
            "latest_hba1c": measured.latest.value if measured.latest else None,
            "mean_hba1c": measured.mean,
            "target": measured.target,
            "poor_control_probability": probability,
        },
    )
