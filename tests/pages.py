"""The README and the docs, and the blocks of code in them."""

import re

from tests.helpers import ROOT

PAGES = {page.stem: page.read_text("utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(language, pages=PAGES):
    return [
        (page, text) for page in pages for text in re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.S)
    ]
