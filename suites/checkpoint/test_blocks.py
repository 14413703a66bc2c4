"""Each block of the export is as near to the original's as plain rounding would be."""

from bitproof.backends import Unsupported


def test_block(check, gate, block):
    """These cases come first, so that a long run shows its progress."""
    verdict = gate.run.block(block) if gate.run else gate.why_not_run
    if isinstance(verdict, str):
        raise Unsupported(verdict)
    check.notes["input"] = gate.run.source
    verdict.report(check)
