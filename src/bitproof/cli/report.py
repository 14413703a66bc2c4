"""`bitproof report`: writes one HTML page that needs no other file, and a Markdown summary."""

from argparse import Namespace

from bitproof.errors import BadInput
from bitproof.printable import clean
from bitproof.report import files, overview
from bitproof.report.page import html
from bitproof.report.summary import markdown


def run(args: Namespace) -> int:
    found = files.read(args.folder)
    failed_first = dict(sorted(found.items(), key=lambda item: overview.passed(item[1])))
    folder = args.folder if args.folder.is_dir() else args.folder.parent
    for name, render in (("report.html", html), ("summary.md", markdown)):
        try:
            files.replace(folder / name, render(failed_first).encode())
        except OSError as error:
            raise BadInput(f"cannot write {folder / name}: {error.strerror}") from error
        print(clean(str(folder / name)))
    return 0
