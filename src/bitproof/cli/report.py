"""`bitproof report`: writes one HTML page that needs no other file, and a Markdown summary."""

import os
from argparse import Namespace

from bitproof.errors import BadInput
from bitproof.printable import clean
from bitproof.report import files, overview, terminal
from bitproof.report.folder import PAGES
from bitproof.report.page import html
from bitproof.report.summary import markdown


def run(args: Namespace) -> int:
    found = files.read(args.folder)
    for name, warning in overview.from_other_stacks(found).items():
        found[name].warnings.insert(0, warning)
        terminal.warn([warning])
    failed_first = dict(sorted(found.items(), key=lambda item: overview.passed(item[1])))
    folder = args.folder if args.folder.is_dir() else args.folder.parent
    for page in (folder / name for name in PAGES):
        if os.path.lexists(page) and not files.is_ours(page):
            raise BadInput(f"{page} is not a page that bitproof wrote. Move it, and try again")
    texts = (render(failed_first).encode() for render in (html, markdown))
    files.replace(folder, dict(zip(PAGES, texts, strict=True)))
    for name in PAGES:
        print(clean(str(folder / name)))
    return 0
