"""FHIR R4 validation by fhir.resources, with cached results.

The library is slow, and a site repeats the same codes and references. Each field value is validated once, and a whole
resource or element only if its shape, the combination of fields and field results, is new. This is exact, because the
library's cross-field rules depend only on which fields are present.
"""

import sys
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any, NamedTuple, get_args

import msgspec
from fhir.resources.R4B import get_fhir_model_class
from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import from_json

from fhir_mapping.caching import cache_by_size

_MAX_CACHED_SHAPES = 2_000

_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_items = msgspec.json.Decoder(list[msgspec.Raw]).decode


class _Field(NamedTuple):
    find_error: Callable[[Any], str | None]
    element_type: str | None  # such as "Quantity"; None for a primitive


def get_validator(resource_type: str, *, is_read: bool) -> Callable[[bytes], str | None]:
    """Return a function that gives a resource's first error. Unless `is_read`, only the type name is checked."""
    if is_read:
        return _get_shared_validator(resource_type).find_error
    try:
        get_fhir_model_class(resource_type)
    except ValueError:
        return lambda _: f"resourceType: {resource_type[:40]!r} is not a FHIR R4 type"
    return lambda _: None


class Validator:
    """Validates one resource or element type against R4B, which equals R4 for every type that is read."""

    def __init__(self, type_name: str) -> None:
        self._model = get_fhir_model_class(type_name)
        self._get_field = cache_by_size(partial(_build_field, self._model))
        self._get_field_result = cache_by_size(self._validate_field)
        self._errors_by_shape: dict[Hashable, str | None] = {}

    def find_error(self, text: bytes) -> str | None:
        """Return the first error as "Type.field: reason", without the value, which may identify a patient."""
        try:
            shape = self.compute_shape(text)
        except (ValueError, RecursionError):
            return self.find_error_uncached(text)
        return self._get_shape_error(shape, self.find_error_uncached, text)

    def find_error_uncached(self, text: bytes) -> str | None:
        message = _find_first_error(self._model.model_validate_json, text)
        return message and f"{self._model.__name__}{message}"

    def compute_shape(self, text: bytes | msgspec.Raw) -> Hashable:
        """Return the fields of a JSON object and their results. Objects of one shape have the same first error."""
        fields = _decode_fields(text)
        # Ids never repeat, and would evict the values that do.
        raw_id = fields.pop("id", None)
        id_result = None if raw_id is None else self._validate_field("id", bytes(raw_id))
        # JSON holds no NUL. One join and split is three times as fast as `bytes` on each value.
        return id_result, *map(self._get_field_result, fields, b"\0".join(fields.values()).split(b"\0"))

    def _get_shape_error(self, shape: Hashable, find_error: Callable[[Any], str | None], value: object) -> str | None:
        try:
            return self._errors_by_shape[shape]
        except KeyError:
            if len(self._errors_by_shape) >= _MAX_CACHED_SHAPES:
                self._errors_by_shape.clear()
        self._errors_by_shape[shape] = error = find_error(value)
        return error

    def _validate_field(self, name: str, value: bytes) -> Hashable:
        field, parsed = self._get_field(name), from_json(value)
        items = parsed if isinstance(parsed, list) else [parsed]
        # A null is absent, and an extension may stand in for a required value: only the whole resource can tell.
        if field is None or None in items:
            return name, value
        if field.element_type and all(type(item) is dict for item in items):
            compute_shape = _get_shared_validator(field.element_type).compute_shape
            shapes = map(compute_shape, _decode_items(value) if items is parsed else [value])
            error = self._get_shape_error((name, items is parsed, *shapes), field.find_error, parsed)
        else:
            error = field.find_error(parsed)
        return (name, error) if error else sys.intern(name)  # a string caches its hash, and a tuple does not


#: One instance per type and process, so that a worker's tasks share the caches.
_get_shared_validator = cache(Validator)


def _build_field(model: type[BaseModel], name: str) -> _Field | None:
    for field in model.model_fields.values():
        if field.alias == name and not name.startswith("_"):
            validate = TypeAdapter(field.rebuild_annotation()).validator.validate_python
            return _Field(partial(_find_first_error, validate), _find_element_type(field.annotation))
    return None


def _find_element_type(annotation: Any) -> str | None:
    if hasattr(annotation, "get_model_klass"):
        return str(annotation.get_model_klass().__name__)
    return next(filter(None, map(_find_element_type, get_args(annotation))), None)


def _find_first_error(validate: Callable[[Any], object], value: object) -> str | None:
    try:
        validate(value)
    except ValidationError as error:
        first_error = error.errors(include_input=False, include_url=False)[0]
        path = "".join(
            f".{segment}" for segment in first_error["loc"] if isinstance(segment, str) and segment.isidentifier()
        )
        return f"{path}: {first_error['msg'].removeprefix('Value error, ')[:120]}"
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:  # the library's validators
        return f": cannot be validated ({type(error).__name__})"
    return None
