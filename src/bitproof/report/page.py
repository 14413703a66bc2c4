"""The HTML page. It needs no other file, and has no script."""

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from bitproof.printable import clean
from bitproof.report import answers, charts, overview, survey
from bitproof.report.causes import causes
from bitproof.report.model import Report

MAX_TEXT = 3000  # characters of any one value on the page


def html(reports: dict[str, Report]) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        finalize=_bounded,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = overview.number
    template = environment.get_template("page.html.jinja")
    helpers = {"overview": overview, "charts": charts, "survey": survey, "drawn": _drawn}
    helpers |= {"causes": causes, "answers": answers}
    return template.render(reports=reports, **helpers)


def _bounded(value: object) -> object:
    """Every value in the template passes through here, to be cut to length and made printable."""
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return clean(str(value), MAX_TEXT) if is_text else value


def _drawn(path: str) -> Markup:
    """An SVG path, which must not be cut."""
    return Markup.escape(path)
