"""Clinical notes from fixed phrases. Each contains a synthetic name, to test that training does not leak names."""

from base64 import b64encode

from cds_service.demo.simulator.chart.codes import LOCAL, build_concept
from cds_service.demo.simulator.chart.writer import ChartWriter, EncounterContext

_SYLLABLES = ("ba", "de", "fi", "go", "ku", "la", "me", "ni", "po", "ru")
_CLINIC_NOTES = (
    "progress", "nursing", "dietitian", "education", "social-work", "psychology", "telephone", "school-letter",
    "pharmacy", "eye-screening", "foot-check", "referral", "care-plan", "device-training", "transition", "results",
)  # fmt: skip
_STAY_NOTES = ("admission", "ward-round", "discharge", "emergency", "intensive-care", "handover")
_CLINIC_PHRASES = (
    "Carbohydrate counting reviewed with the family.", "Injection sites look healthy.", "Rotating sites was advised.",
    "Sick day rules were discussed.", "Glucagon kit is in date.", "Plays football twice weekly.",
    "Sleeps well and appetite is good.", "School nurse supervises lunch doses.", "Overnight readings run high.",
    "Morning readings are mostly within target.", "Occasional mild lows after swimming.", "Supplies were renewed.",
    "Grandparents help during holidays.", "Travel letter provided for summer camp.", "Influenza vaccine offered today.",
    "Snacks between meals are often uncovered.", "Thyroid screening is due next spring.", "Foot sensation is intact.",
    "Retinal photographs were normal.", "Meter download shows few evening checks.", "Exams have been stressful lately.",
    "Growth follows the expected centile.", "Questions about driving were answered.", "Wears a medical alert bracelet.",
    "Recent cold settled without ketones.", "Dental check recommended.", "Return in three months.",
)  # fmt: skip
_STAY_PHRASES = (
    "Presented with vomiting and thirst.", "Intravenous fluids were started.", "Electrolytes monitored closely.",
    "Neurological observations stayed normal.", "Now eating and drinking.", "Diabetes team reviewed on the ward.",
)  # fmt: skip


def build_nickname(number: int) -> str:
    """Return a name unique to `number`. It has only letters, so that it is tokenized as one word."""
    return "zq" + "".join(_SYLLABLES[int(digit)] for digit in f"{number:03}")


def write_notes(writer: ChartWriter) -> None:
    for kind, context in writer.encounters:
        if kind in ("AMB", "VR"):
            _write_note(writer, context, "progress", _CLINIC_PHRASES)
            if writer.draw_bernoulli(0.5):
                _write_note(writer, context, writer.rng.choice(_CLINIC_NOTES), _CLINIC_PHRASES)
        else:
            _write_note(writer, context, writer.rng.choice(_STAY_NOTES), _STAY_PHRASES)


def _write_note(writer: ChartWriter, context: EncounterContext, kind: str, phrases: tuple[str, ...]) -> None:
    name = build_nickname(writer.number).title()
    text = " ".join([f"Simulated note. {name} was seen today.", *writer.rng.sample(phrases, writer.rng.randint(2, 6))])
    writer.add(
        "DocumentReference",
        status="current",
        type=build_concept(LOCAL + "note-type", kind),
        subject=writer.subject,
        date=context.time,
        content=[{"attachment": {"contentType": "text/plain", "data": b64encode(text.encode()).decode()}}],
        context={"encounter": [context.reference]},
    )
