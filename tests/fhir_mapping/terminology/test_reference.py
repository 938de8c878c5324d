from pathlib import Path
from typing import get_args

from fhir_mapping.terminology.reference import render_reference
from fhir_mapping.terminology.site import CONCEPTS, IGNORE, MappedKind

PAGE = Path(__file__).parents[3] / "docs" / "mapping-reference.md"


def test_reference_page_is_current():
    command = "python -m fhir_mapping.terminology.reference > docs/mapping-reference.md"
    assert PAGE.read_text(encoding="utf-8") == render_reference() + "\n", f"the page is outdated; run: {command}"


def test_reference_lists_every_accepted_concept():
    page = render_reference()
    concepts = {*CONCEPTS, *get_args(MappedKind)} - {IGNORE}
    assert [concept for concept in concepts if f"\n| `{concept}` |" not in page] == []
