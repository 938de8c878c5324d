"""Render a report as HTML and JSON."""

from typing import Any

import msgspec
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from models.reporting.formats import FILTERS


def render_report(package: str, template: str, *shared_packages: str, **values: Any) -> str:
    """Render a template from the package's `templates` directory. It may extend base.html and import parts.html.

    It may also use the templates of `shared_packages`.
    """
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(name) for name in (package, *shared_packages, "models.reporting")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(FILTERS)
    return environment.get_template(template).render(values)


def encode_json(results: object) -> bytes:
    """Encode results, including dataclasses and NumPy values. NaN and infinity become null."""
    return msgspec.json.format(msgspec.json.encode(results, enc_hook=lambda value: value.tolist()), indent=1) + b"\n"
