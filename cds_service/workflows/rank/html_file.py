"""Write the outreach list as one self-contained HTML file without scripts."""

from collections import Counter
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from cds_service.workflows.rank import formatting
from cds_service.workflows.rank.ranking import RankingRun
from cds_service.workflows.rank.rows import GROUPS

_STYLESHEETS = ("web/smart/static/app.css", "workflows/rank/static/outreach.css")


def write_html_list(path: Path, run: RankingRun, top: int | None, first_admission_capacity: int) -> None:
    environment = Environment(
        loader=PackageLoader("cds_service.workflows.rank"), autoescape=True, undefined=StrictUndefined
    )
    rows = {group: run.get_group(group) for group in GROUPS}
    top_rows, first_admission_rows = run.select_top(top), run.select_first_admission(first_admission_capacity)
    unranked_rows = (row for row in run.rows if row.group != "ranked")
    shown_rows = {row.patient: row for row in (*top_rows, *first_admission_rows, *unranked_rows)}
    flag_counts = Counter((flag.code, flag.label) for row in shown_rows.values() for flag in row.care_flags)
    page = environment.get_template("outreach/file.html").stream(
        about=run.metadata,
        rows=rows,
        top=top,
        top_rows=top_rows,
        first_admission_rows=first_admission_rows,
        flag_counts=sorted(flag_counts.items()),
        groups=GROUPS,
        words=formatting,
        style="".join(files("cds_service").joinpath(name).read_text(encoding="utf-8") for name in _STYLESHEETS),
    )
    page.dump(str(path), encoding="utf-8")
