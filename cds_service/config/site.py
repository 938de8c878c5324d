"""Reconcile the settings with the model pack to determine which records are read and how they are mapped."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from cds_service.config.settings import EhrConfig, Settings
from cds_service.errors import ServiceError
from fhir_mapping.inputs import (
    ALL_TYPES,
    BEST_EFFORT_TYPES,
    CGM_KEY,
    DEFAULT_TYPES,
    LOCAL_KEY,
    REQUIRED_TYPES,
    Query,
    build_queries,
)
from fhir_mapping.mapping.mapper import Mapper
from fhir_mapping.terminology.local_inputs import MAX_LOCAL_FEATURES, LocalFeature
from fhir_mapping.terminology.site import SiteMapping
from models.features.catalogue import FEATURE_COLUMNS
from models.inference.pack import Pack, load_pack


@dataclass(frozen=True)
class SiteConfig:
    pack: Pack | None
    mapping: SiteMapping
    types: tuple[str, ...]
    unavailable_types: tuple[str, ...] = ()  # default resource types that the site cannot grant
    added_keys: tuple[str, ...] = ()  # keys of `[mapping]` that the pack was trained without

    @property
    def notice(self) -> str | None:
        """A warning for the operator: the model's validation does not cover records that the added keys map."""
        return (
            f"The model was trained without these settings: {', '.join(self.added_keys)}." if self.added_keys else None
        )

    @cached_property
    def mapper(self) -> Mapper:
        return Mapper(self.mapping, self.types)

    @cached_property
    def queries(self) -> Sequence[Query]:
        model_inputs = self.pack.model.lstm.encoder.period_names if self.pack else ()
        queries = build_queries(self.types, self.mapping, frozenset(model_inputs))
        if self.pack and "cgm_wear" not in (self.pack.model.trees.feature_names or FEATURE_COLUMNS):
            # This pack was fitted before the CGM search existed, whose uncategorized results would change its risks.
            queries = [query for query in queries if query.key != CGM_KEY]
        if not (self.pack and self.pack.mapping.get("features")):  # no risk depends on this search
            queries = [replace(query, is_best_effort=True) if query.key == LOCAL_KEY else query for query in queries]
        return queries


def load_site_config(settings: Settings, model: Path | str | None = None, ehr: EhrConfig | None = None) -> SiteConfig:
    """`model` overrides `settings.model`. Only the string "starter" selects the starter pack; a Path is a directory."""
    name = model or settings.model
    return resolve_site_config(settings, load_pack(name) if name else None, ehr)


def resolve_site_config(settings: Settings, pack: Pack | None, ehr: EhrConfig | None = None) -> SiteConfig:
    unavailable_types = {*settings.unavailable_types, *(ehr.unavailable_types if ehr else ())}
    unavailable = tuple(name for name in DEFAULT_TYPES if name in unavailable_types)
    if pack is None:
        return SiteConfig(
            None,
            _add_local_inputs(settings.mapping, settings, []),
            tuple(name for name in DEFAULT_TYPES if name not in unavailable_types),
            unavailable,
        )
    if missing_types := [name for name in unavailable if name in pack.inputs and name not in BEST_EFFORT_TYPES]:
        raise ServiceError(
            f"the model was trained with {' and '.join(missing_types)}, which the settings list in unavailable_types;"
            " grant access, or train a model with these settings"
        )
    # Care flags read the best-effort types, whatever the pack was trained with.
    needed_types = {*pack.inputs, *REQUIRED_TYPES, *BEST_EFFORT_TYPES}.difference(unavailable)
    types = tuple(name for name in ALL_TYPES if name in needed_types)
    pack_mapping = _parse_pack_mapping(pack)
    trained, local = _dump_explicit_keys(pack_mapping), _dump_explicit_keys(settings.mapping)
    for table in ("codes", "names"):
        _check_term_conflicts(trained.get(table, {}), local.get(table, {}))
    try:
        mapping = SiteMapping.model_validate(_merge_mappings(trained, local, "mapping"))
    except ValidationError as error:
        raise _build_conflict_error(error.errors()[0]["msg"].removeprefix("Value error, ")) from None
    # A narrower search would hide records that the model was trained to expect.
    if set(mapping.observation_codes) != set(trained.get("observation_codes", ())):
        raise _build_conflict_error("mapping.observation_codes differs")
    mapping = _add_local_inputs(mapping, settings, pack_mapping.features)
    added_features = [f"features.{feature.name}" for feature in mapping.features[len(pack_mapping.features) :]]
    return SiteConfig(
        pack, mapping, types, unavailable, (*_list_added_keys(trained, local, "mapping"), *added_features)
    )


def _add_local_inputs(
    mapping: SiteMapping, settings: Settings, trained_features: Sequence[LocalFeature]
) -> SiteMapping:
    """The pack's features come first, because it reads them by index. The settings may change only their labels."""
    if settings.mapping.features or settings.mapping.subgroups:
        raise ServiceError("write [[features]] and [[subgroups]] as top-level tables, not under [mapping]")
    features = {feature.name: feature for feature in trained_features}
    for feature in settings.features:
        trained = features.get(feature.name)
        if trained is None and feature.name in FEATURE_COLUMNS:
            raise ServiceError(f"[[features]] name {feature.name!r} is that of a built-in feature; choose another")
        if trained and trained.model_dump(exclude={"label"}) != feature.model_dump(exclude={"label"}):
            raise _build_conflict_error(f"features.{feature.name} has another definition")
        features[feature.name] = feature
    if len(features) > MAX_LOCAL_FEATURES:
        raise _build_conflict_error(f"together they have more than {MAX_LOCAL_FEATURES} [[features]]")
    # Subgroups and accepted sub-types are the current site's choice, whatever the pack was trained with.
    local_keys = {"subgroups": settings.subgroups, "accepted_withheld": settings.mapping.accepted_withheld}
    return mapping.model_copy(update={"features": list(features.values()), **local_keys})


def _parse_pack_mapping(pack: Pack) -> SiteMapping:
    try:
        return SiteMapping.model_validate(pack.mapping)
    except ValidationError:
        raise ServiceError("the model's [mapping] is not one that this release can read; train it again") from None


def _dump_explicit_keys(mapping: SiteMapping) -> dict[str, Any]:
    return mapping.model_dump(
        mode="json", exclude_defaults=True, exclude={"features", "subgroups", "accepted_withheld"}
    )


def _merge_mappings(trained: Any, local: Any, key: str) -> Any:
    """Return the union of both mappings. Raise ServiceError if they give `key` different scalar values."""
    if isinstance(trained, dict) and isinstance(local, dict):
        shared = {
            name: _merge_mappings(trained[name], local[name], f"{key}.{name}") for name in trained if name in local
        }
        return trained | local | shared
    if isinstance(trained, list) and isinstance(local, list):
        return trained + [item for item in local if item not in trained]
    if trained != local:
        raise _build_conflict_error(f"{key} is {local!r} here and was {trained!r}")
    return trained


def _check_term_conflicts(trained: Mapping[str, list[str]], local: Mapping[str, list[str]]) -> None:
    for concept, terms in local.items():
        for term in terms:
            trained_concepts = [name for name in trained if term.casefold() in map(str.casefold, trained[name])]
            if trained_concepts and concept not in trained_concepts:
                raise _build_conflict_error(f"{term!r} is {concept} here and was {trained_concepts[0]}")


def _list_added_keys(trained: Mapping[str, Any], local: Mapping[str, Any], key: str) -> Iterator[str]:
    for name, value in local.items():
        if isinstance(value, dict):
            yield from _list_added_keys(trained.get(name, {}), value, f"{key}.{name}")
        elif name not in trained or (isinstance(value, list) and any(item not in trained[name] for item in value)):
            yield f"{key}.{name}"


def _build_conflict_error(difference: str) -> ServiceError:
    return ServiceError(
        f"the settings contradict the mapping that the model was trained with ({difference});"
        " remove that setting, or train again"
    )
