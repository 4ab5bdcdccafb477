"""A result as one HTML file, with its pictures inside it and no script."""

import base64
from pathlib import Path

from pyguard_kernels.scanning.summary import Summary
from pyguard_kernels.scanning.views import text


def render(result: Summary, spell: text.Spelling = text.as_keywords, embedded: bool = False) -> str:
    """`embedded` leaves out the document around the report, for a notebook."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = "{:,}".format
    environment.filters["png"] = lambda data: (
        "data:image/png;base64," + base64.b64encode(data).decode()
    )
    return environment.get_template("report.html").render(
        result=result, text=text, spell=spell, embedded=embedded
    )
