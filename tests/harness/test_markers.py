"""CI cannot collect the xla suite, which stops at its start if it uses an unknown marker."""

import re
from configparser import ConfigParser

from helpers import ROOT


def test_each_marker_of_a_suite_is_registered():
    settings = ConfigParser()
    settings.read(ROOT / "suites/pytest.ini")
    registered = set(re.findall(r"^\w+", settings["pytest"]["markers"], re.MULTILINE))
    sources = "".join(path.read_text() for path in (ROOT / "suites").rglob("*.py"))
    used = set(re.findall(r"pytest\.mark\.(\w+)", sources))
    assert used - {"parametrize", "usefixtures", "about", "ranks"} == registered
