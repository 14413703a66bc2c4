"""`bitproof report`: one HTML page that needs no other file, and a Markdown summary."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from bitproof.errors import BadInput
from bitproof.harness.report import charts, files, overview
from bitproof.harness.report.model import Report, clean
from bitproof.harness.report.summary import markdown

MAX_TEXT = 3000  # characters of any one value on the page


def publish(path: Path) -> int:
    # What went wrong comes first.
    reports = dict(sorted(files.read(path).items(), key=lambda item: overview.passed(item[1])))
    folder = path if path.is_dir() else path.parent
    for name, text in (("report.html", html(reports)), ("summary.md", markdown(reports))):
        try:
            files.replace(folder / name, text.encode())
        except OSError as error:
            raise BadInput(f"cannot write {folder / name}: {error.strerror}") from error
        print(clean(str(folder / name)))
    return 0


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
    return template.render(reports=reports, overview=overview, charts=charts, drawn=_drawn)


def _bounded(value: object) -> object:
    """Every value passes here, so none depends on the template to be cut and scrubbed."""
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return clean(str(value), MAX_TEXT) if is_text else value


def _drawn(path: str) -> Markup:
    """An SVG path, which must not be cut."""
    return Markup.escape(path)
