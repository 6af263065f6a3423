"""Renders the Jinja templates in this package."""

from functools import cache
from pathlib import Path

import jinja2

from duplex_sim.atomic_write import write_atomically
from scoring.figures import format_cell
from scoring.report.formatting import (
    format_conditions,
    format_interval,
    format_metric,
    format_metric_title,
    format_not_computed_notes,
)


def write_html(template: str, output_directory: Path, **values: object) -> None:
    """Render `template` with `values`, and write it atomically to `report.html`."""
    with write_atomically(output_directory / "report.html") as temporary_path:
        get_template_environment().get_template(template).stream(values).dump(
            str(temporary_path), "utf-8"
        )


@cache
def get_template_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("scoring.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    environment.globals |= {
        "format_metric_title": format_metric_title,
        "format_metric": format_metric,
        "format_interval": format_interval,
        "format_conditions": format_conditions,
        "format_not_computed_notes": format_not_computed_notes,
        "format_cell": format_cell,
    }
    return environment
