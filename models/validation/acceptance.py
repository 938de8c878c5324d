"""The acceptance test: local outcomes must not contradict the served model, and the LSTM must beat chance."""

from collections.abc import Mapping

from models.validation.performance import MODEL_NAMES, SERVED_MODEL, ValidationSplit

# A 95% confidence interval would accept one uninformative model in 40, and more in cross-validation, because the
# bootstrap ignores the overlap between the folds' training sets.
MIN_STANDARD_ERRORS = 3
#: With fewer admitted patients, temporal validation is too imprecise to reject a model.
_MIN_TEMPORAL_EVENT_PATIENT_COUNT = 30
#: The lowest AUROC at which a ranking is taken to be useful.
USEFUL_AUROC = 0.7


def find_contradiction(splits: Mapping[str, ValidationSplit]) -> str | None:
    """Return why the outcomes contradict a model that started from a prior, or None.

    Few admissions can neither prove nor refute a ranking. The prior then stands, unless a useful AUROC is excluded.
    """
    primary_split = next(iter(splits.values()))
    if failure := _get_temporal_failure(SERVED_MODEL, splits.get("later")):
        return failure
    auroc = primary_split.models[SERVED_MODEL].auroc
    if auroc and auroc.high is not None and is_inconclusive(auroc.value, auroc.high):
        return None
    return _get_failure_reason(SERVED_MODEL, primary_split, None)


def is_inconclusive(auroc: float, upper_limit: float) -> bool:
    """Return whether an AUROC that is not clearly above chance still allows a useful ranking."""
    return auroc > 0.5 and upper_limit >= USEFUL_AUROC


def find_failures(splits: Mapping[str, ValidationSplit]) -> dict[str, str]:
    """Return the reason for each model that fails. The first split is the primary one."""
    primary_split = next(iter(splits.values()))
    model_keys = [SERVED_MODEL, "lstm"] if "lstm" in primary_split.models else [SERVED_MODEL]
    return {
        model: reason
        for model in model_keys
        if (reason := _get_failure_reason(model, primary_split, splits.get("later")))
    }


def _get_failure_reason(model: str, primary_split: ValidationSplit, temporal: ValidationSplit | None) -> str | None:
    name = f"the {MODEL_NAMES[model]} model"
    auroc = primary_split.models[model].auroc if model in primary_split.models else None
    if auroc is None or auroc.low is None or auroc.high is None:
        return f"{name} cannot be shown to be better than chance: too few children had an admission, or had none"
    if auroc.value - MIN_STANDARD_ERRORS * (auroc.high - auroc.low) / 3.92 <= 0.5:
        return (
            f"{name} validates no better than chance: its AUROC of {auroc.value:.2f} (95% interval {auroc.low:.2f} to "
            f"{auroc.high:.2f}) is not {MIN_STANDARD_ERRORS} standard errors above 0.5"
        )
    return _get_temporal_failure(model, temporal)


def _get_temporal_failure(model: str, temporal: ValidationSplit | None) -> str | None:
    name = f"the {MODEL_NAMES[model]} model"
    if (
        temporal
        and temporal.counts
        and temporal.counts.children_with_event >= _MIN_TEMPORAL_EVENT_PATIENT_COUNT
        and model in temporal.models
    ):
        auroc = temporal.models[model].auroc
        if auroc and auroc.value <= 0.5:
            return (
                f"{name} validates no better than chance in temporal validation: its AUROC there is {auroc.value:.2f}"
            )
    return None
