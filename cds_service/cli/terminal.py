"""Terminal output: aligned fields and progress bars."""

import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from cds_service.workflows.safe_output import escape_control_characters
from fhir_mapping.progress import Progress

_LINE_WIDTH = 110


def format_fields(rows: Iterable[tuple[str, Iterable[str]]], label_width: int = 20) -> list[str]:
    """Return one line per value, the first with its label. Labels without values are omitted."""
    lines = []
    for label, values in rows:
        for index, value in enumerate(values):
            first_indent = f"  {'' if index else escape_control_characters(label):<{label_width}} "
            text = escape_control_characters(value)
            if len(first_indent) + len(text) <= _LINE_WIDTH:
                lines.append(first_indent + text)
            else:
                hanging_indent = " " * (label_width + 5)
                lines += textwrap.wrap(
                    text,
                    _LINE_WIDTH,
                    initial_indent=first_indent,
                    subsequent_indent=hanging_indent,
                    break_on_hyphens=False,
                )
    return lines


@contextmanager
def report_progress() -> Iterator[Progress]:
    """Yield a callback that draws progress bars on a terminal, and otherwise prints one line per step."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress as ProgressBars
    from rich.progress import TaskID

    console = Console(stderr=True)
    task_ids: dict[str, TaskID] = {}
    with ProgressBars(console=console, transient=True, disable=not console.is_terminal) as progress_bars:

        def report_step(step: str, completed: float, total: float | None) -> None:
            if step not in task_ids:
                task_ids[step] = progress_bars.add_task(escape(step), total=total)
                if not console.is_terminal:
                    console.print(f"{step}…", markup=False, highlight=False)
            progress_bars.update(task_ids[step], completed=completed, total=total)

        yield report_step
