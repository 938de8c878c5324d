"""Convert the arguments that analysts pass, such as `str` paths and `pd.Timestamp` dates, to the declared types."""

import inspect
from collections.abc import Callable
from datetime import date, datetime, time
from functools import wraps
from os import PathLike
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar, get_args

from cds_service.errors import ServiceError

R = TypeVar("R")


def convert_arguments(function: Callable[..., R]) -> Callable[..., R]:
    """Convert each argument that is annotated as a path or a date, and the collections `paths` and `directories`."""
    signature = inspect.signature(function)

    @wraps(function)
    def call_function(*args: Any, **kwargs: Any) -> R:
        bound = signature.bind(*args, **kwargs)
        for name, value in bound.arguments.items():
            if value is not None:
                bound.arguments[name] = _convert_value(name, value, signature.parameters[name].annotation)
        return function(*bound.args, **bound.kwargs)

    return call_function


def _convert_value(name: str, value: Any, annotation: Any) -> Any:
    types = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    if name in ("paths", "directories"):
        return [Path(path) for path in ([value] if isinstance(value, str | PathLike) else value)]
    if Path in types and str not in types:  # a model's name stays text, because "starter" is not a path
        return Path(value)
    if datetime in types:
        parsed = _parse_datetime(name, value)
        return parsed if parsed.tzinfo else parsed.astimezone()
    return _parse_datetime(name, value).date() if date in types else value


def _parse_datetime(name: str, value: object) -> datetime:
    if type(value) is date:
        return datetime.combine(value, time.min)
    try:
        # ISO text is common to datetime, pd.Timestamp and np.datetime64, and needs no import of pandas.
        return datetime.fromisoformat(str(value))
    except ValueError:
        raise ServiceError(f"{name}: expected a date such as 2027-01-31, found {value!r}") from None
