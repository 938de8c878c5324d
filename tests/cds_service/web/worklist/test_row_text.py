"""The text of a saved row, in the worklist and in the HTML file."""

from datetime import UTC, date, datetime

import pytest
from jinja2 import Environment, PackageLoader

from cds_service.web.worklist.changes import describe_change
from cds_service.web.worklist.list_page import build_tier_labels
from cds_service.workflows.rank import formatting
from cds_service.workflows.rank.html_file import write_html_list
from cds_service.workflows.rank.ranking import RankingRun
from cds_service.workflows.rank.rows import OutreachRow, RunMetadata


def test_change_keeps_the_bound_of_the_previous_hba1c():
    previous = OutreachRow("p", "ranked", hba1c=14, hba1c_bound=">", hba1c_date=date(2026, 1, 5))
    row = OutreachRow("p", "ranked", hba1c=11, hba1c_date=date(2026, 4, 5))
    assert describe_change(row, previous, "%") == "new HbA1c, was >14.0%"


def test_tier_filter_label_has_every_name_in_the_tier():
    tiers = [("high", "repeated DKA"), ("low", "lower HbA1c"), ("high", "higher HbA1c"), ("high", "repeated DKA")]
    rows = [OutreachRow("p", "ranked", tier=tier, tier_name=name) for tier, name in tiers]
    assert build_tier_labels(rows) == {"high": "higher HbA1c / repeated DKA", "low": "lower HbA1c"}


@pytest.mark.parametrize(("risk_upper", "is_shown"), [(None, True), (0.2, False)])
def test_tier_name_is_hidden_beside_a_possible_dka(tmp_path, risk_upper, is_shown):
    name = "no DKA recorded after onset"
    row = OutreachRow("p", "ranked", rank=1, risk=0.02, risk_upper=risk_upper, tier="low", tier_name=name)
    environment = Environment(loader=PackageLoader("cds_service.web.worklist"), autoescape=True)
    macros = environment.get_template("outreach/row.html", globals={"outreach_text": formatting}).module
    assert (name in macros.render_risk(row)) == is_shown

    now = datetime(2026, 4, 5, tzinfo=UTC)
    metadata = RunMetadata(as_of=now.date(), created_at=now, model="pack", simulated=False)
    write_html_list(tmp_path / "list.html", RankingRun(metadata, [row]), None, 0)
    assert (name in (tmp_path / "list.html").read_text(encoding="utf-8")) == is_shown
