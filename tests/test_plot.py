"""The performance page's plot reads its ratios from the page's tables."""

import pytest

pytest.importorskip("matplotlib")

from benchmarks.plot import PAGE, ratios_by_section

TABLES = """## Timed

| workload | kgen | floor | eager | compiled | kgen's memory |
| --- | --: | --: | --: | --: | --: |
| ahead | **500** | 1 | 2,000 | 1,000 | 1 |
| behind | 30 | 1 | | **20** | 1 |
| alone | 30 | 1 | | | 1 |

## With no peers

| workload | kgen | floor |
| --- | --: | --: |
| alone | 30 | 1 |
"""


def test_a_ratio_is_to_the_fastest_peer():
    assert ratios_by_section(TABLES) == {"Timed": [0.5, 1.5]}


def test_the_pages_tables_can_be_read():
    sections = ratios_by_section(PAGE.read_text("utf-8"))
    assert {"Products", "Attention", "Gradients", "Serving"} <= {*sections}
