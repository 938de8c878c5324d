"""The `[model_facts]` table."""

from cds_service.config.sections import SettingsSection, Text


class ModelFactsSection(SettingsSection):
    """The source attributes of the model facts label that only the site knows."""

    developer: Text | None = None
    contact: Text | None = None
    funding: Text | None = None
    external_validation: Text | None = None
    outcome_evidence: Text | None = None
