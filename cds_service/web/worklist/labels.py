"""Display text of the outreach log's codes."""

from cds_service.store.outreach import ContactAction, ContactMethod, ContactResult, EventKind
from models.formatting import LANGUAGES  # noqa: F401 (the templates read it from this module)

METHODS: dict[ContactMethod, str] = {
    "phone": "Phone",
    "text": "Text message",
    "portal": "Portal or email",
    "video": "Video call",
    "in_person": "In person",
    "letter": "Letter",
}
RESULTS: dict[ContactResult, str] = {
    "reached": "Reached",
    "left_message": "Left a message",
    "no_answer": "No answer",
    "wrong_number": "Wrong number",
    "declined": "Family declined",
}
ACTIONS: dict[ContactAction, str] = {
    "sick_day_plan": "Reviewed sick-day plan",
    "insulin_review": "Reviewed insulin use",
    "device_help": "Helped with pump or CGM",
    "supplies": "Arranged supplies",
    "visit_booked": "Booked a visit",
    "referral": "Referred for support",
}
#: Reasons are stored as this text, so a change here does not alter earlier events.
SNOOZE_REASONS = ("Visit is booked", "In hospital", "Family is away", "Family asked to wait", "Other")
CLOSURE_REASONS = (
    "No further need", "Family declined", "Could not be reached", "Moved to another clinic", "Moved to adult care",
    "Followed by another team", "Other",
)  # fmt: skip
EVENT_KINDS: dict[EventKind, str] = {
    "attempt": "attempt",
    "retraction": "withdrawal of an entry",
    "assignment": "assignment",
    "snooze": "snooze",
    "closure": "closure",
    "reopening": "reopening",
    "request": "request",
}
