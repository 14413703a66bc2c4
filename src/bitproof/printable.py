"""Makes text from users and backends safe to put in a report or on a terminal."""

import re

MAX_MESSAGE = 8000  # characters
# Control characters other than tab and newline, the rest of what XML 1.0 forbids, and the
# characters that reverse the direction of text.
_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff\u202a-\u202e\u2066-\u2069]"
)


def clean(text: str, limit: int = MAX_MESSAGE) -> str:
    """Replace unprintable characters, and cut out the middle of a text longer than `limit`."""
    if len(text) > limit:
        keep = max(limit - 40, 2) // 2
        text = f"{text[:keep]} [{len(text) - 2 * keep} characters cut] {text[-keep:]}"
    return _UNPRINTABLE.sub("\ufffd", text)


def gist(message: str) -> str:
    """The first line without its numbers. Failures that share a gist are of one kind."""
    return re.sub(r"[-+]?\d[\w.+-]*", "#", message.partition("\n")[0][:300])
