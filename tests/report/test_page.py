"""`bitproof report`, and the page that it writes, in a real browser."""

import json
import os
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from helpers import ROOT
from junitparser import JUnitXml
from markdown_it import MarkdownIt
from PIL import Image
from samples import case, hostile, report, saved, training

from bitproof.cli import main
from bitproof.judge.check import Check, Mismatch, map_of
from bitproof.judge.results import MAP_COLUMNS, MAP_ROWS
from bitproof.judge.verdicts import conclude
from bitproof.report import charts, files

ACTIVE = {"script", "img", "iframe", "link", "object", "embed", "form"}
MAP_RED, FIRST_LINE, SECOND_LINE = (0xE5, 0x32, 0x2D), (0x1F, 0x78, 0xD1), (0xE0, 0x86, 0x00)


class Document(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data

    def assert_inert(self):
        assert not ACTIVE & set(self.tags)
        assert self.tags.count("h1") == 1
        for name, value in self.attributes:
            assert not name.startswith("on")
            assert name not in ("href", "src") or value.startswith("#")
        assert "<script>alert(1)</script>" in self.text
        assert "{{ 7 * 7 }}" in self.text
        assert not set("\x00\x1b\r\u202e") & set(self.text)


def published(folder):
    assert main(["report", str(folder)]) == 0
    return [(folder / name).read_bytes().decode() for name in ("report.html", "summary.md")]


@pytest.fixture
def browser(tmp_path):
    program = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    if not program:
        pytest.skip("there is no chromium on the PATH")
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking "
    flags += "--disable-component-update --disable-sync --disable-quic --window-size=1200,1600"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"]

    def visit(page, action):
        command = [program, *flags.split(), *offline, action, page.as_uri()]
        return subprocess.run(command, check=True, capture_output=True, timeout=300).stdout.decode()

    return visit


def wrong_corner():
    """The lower right quarter of a matrix is wrong."""
    check, got = Check(), np.zeros((64, 128), np.uint8)
    got[32:, 64:] = 1
    with pytest.raises(Mismatch) as raised:
        check.same_bits("codes", got, 0 * got)
    return conclude(case(), check, raised.value, [])


def test_a_browser_draws_the_map_and_both_curves(tmp_path, browser):
    published(saved(tmp_path, report(wrong_corner()), training()))
    browser(tmp_path / "report.html", f"--screenshot={tmp_path / 'page.png'}")
    pixels = np.array(Image.open(tmp_path / "page.png").convert("RGB"))
    red, ours, twin = (
        np.argwhere((pixels == c).all(-1)) for c in (MAP_RED, FIRST_LINE, SECOND_LINE)
    )
    assert (np.ptp(red, axis=0) + 1).tolist() == pytest.approx([96, 192], abs=1)
    assert np.ptp(ours[:, 1]) > 400 < np.ptp(twin[:, 1])
    assert len(twin) < len(ours)  # it is dashed


def test_a_browser_finds_hostile_text_inert(tmp_path, browser):
    published(saved(tmp_path, hostile()))
    Document(browser(tmp_path / "report.html", "--dump-dom")).assert_inert()


@pytest.mark.parametrize("count", [3, 900])
def test_hostile_text_leaves_every_format_valid_small_and_inert(tmp_path, count):
    page, summary = published(saved(tmp_path, hostile(count)))
    xml = (tmp_path / "numerics/junit.xml").read_bytes()
    assert JUnitXml.fromstring(xml).failures == count // 3
    Document(page).assert_inert()
    rendered = Document(MarkdownIt().enable("table").render(summary))
    rendered.assert_inert()
    assert "a" not in rendered.tags
    assert rendered.tags.count("h2") == 1
    assert len(summary.encode()) <= 60_000
    assert max(len(xml), len(page)) < (2e5 if count == 3 else 1e7)


def test_the_page_and_the_summary_tell_what_happened(tmp_path):
    cases = [
        wrong_corner().model_copy(update={"repeat": "bitproof check numerics --case x"}),
        case("a/1", verdict="known", message="theirs-1: It rounds twice.", backend="theirs"),
        case("a/2", verdict="skipped", message="no such kernel", recipe="block"),
    ]
    page, summary = published(saved(tmp_path, report(*cases), training()))
    for text in (Document(page).text, summary):
        for fact in (
            "bitproof: failed",
            "2.13.0",
            "1 FAILED",
            "unavailable",
            "2048 of 8192 differ",
        ):
            assert fact in text
        for fact in ("--case x", "theirs-1: It rounds twice.", "no such kernel", "e2e-fp8"):
            assert fact in text
    assert summary.index("## `numerics`") < summary.index("## `e2e-fp8`")
    assert "bitproof: passed" in published(tmp_path / "e2e-fp8")[1]


RIGHT, WRONG, UNSEEN = (case(name, verdict=name) for name in ("passed", "failed", "skipped"))


@pytest.mark.parametrize(
    ("found", "says"),
    [
        (report(RIGHT), "passed 1 of 1 cases Nothing to fix"),
        (report(RIGHT, warnings=["odd"]), "passed 1 of 1 cases Read the warnings"),
        (report(RIGHT, WRONG), "failed 2 of 2 cases Fix the first failure"),
        (report(RIGHT, UNSEEN, status="cannot_run"), "not judged 1 of 2 cases Nothing is known"),
        (report(status="cannot_run", cause="no GPU"), "cannot run 0 of 0 cases Remove the cause"),
        (report(RIGHT, status="incomplete"), "incomplete 1 of 1 cases The run has not ended"),
    ],
)
def test_the_page_begins_with_the_verdict_what_was_judged_and_what_to_do(tmp_path, found, says):
    page = published(saved(tmp_path, found))[0]
    header = page.partition("<header>")[2].partition("</header>")[0].replace("<td>", " ")
    assert says in " ".join(Document(header).text.split())
    assert "2026-01-01 00:00 UTC" in page


def test_a_run_that_was_killed_is_not_green(tmp_path):
    killed = report(case(), status="incomplete", cause="the run did not finish")
    for text in published(saved(tmp_path, killed, training())):
        assert "bitproof: incomplete" in text
        assert "the run did not finish" in text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_makes_a_page_however_it_was_saved(tmp_path, encoding):
    text = (ROOT / "tests/data/report-v1.json").read_text()
    (tmp_path / "report.json").write_text(text, encoding, newline="\r\n")
    assert "wrong code or scale" in published(tmp_path)[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no report.json in"),
        ("", "Expecting value: line 1"),
        ("[" * 10**5, "nested too deeply"),
        ("[]", "the top level"),
        ('{"session": "a"}', "started: Field required"),
        ('{"schema_version": 2}', "schema_version is 2"),
        (" " * 2**20 + "{}", "over the limit of 1 MB"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_bad_report_is_named(tmp_path, capsys, monkeypatch, content, message):
    monkeypatch.setattr(files, "MAX_REPORT_BYTES", 2**20)
    if content is not None:
        (tmp_path / "report.json").write_text(content)
    assert main(["report", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "report.html").exists()


@pytest.mark.parametrize("shape", [(1,), (70_000,), (33, 65), (160, 288), (3, 5, 7), (5000, 3)])
def test_a_map_is_bounded_and_loses_no_element(shape):
    wrong = np.zeros(shape, bool)
    wrong.flat[-1] = True
    where = map_of("x", wrong)
    assert len(where.rows) <= MAP_ROWS
    assert len(where.rows[0]) <= MAP_COLUMNS
    assert "".join(where.rows)[:-1].strip("0") == ""
    assert where.rows[-1][-1] != "0"
    assert set("".join(map_of("x", wrong | True).rows)) == {"9"}


def test_a_map_comes_back_from_a_rank():
    on_rank, leader = Check(), Check()
    on_rank.locate("y", np.eye(2, dtype=bool))
    for exported in (Check().export(), on_rank.export(), Check().export()):
        leader.absorb(json.loads(json.dumps(exported)))
    assert leader.map.rows == ["90", "09"]


def test_a_long_curve_keeps_its_spike_and_its_gap():
    values = [1.0] * 100_000
    values[31_337], values[77_777] = 9.0, None
    ((_, chart),) = charts.of_cases([case(curves={"loss": values})])
    (line,) = chart.lines
    assert line.path.count("L") <= charts.MAX_POINTS
    assert "L144.2 9.1" in line.path
    assert line.gaps == [357.8]
