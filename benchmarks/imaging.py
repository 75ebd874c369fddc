"""The recipes of the imaging page, each on its example, as `kgen bench` times them."""

import re
from pathlib import Path

import numpy as np

import kgen
from kgen.cli.arguments import parse_arguments
from kgen.runtime.gpu import has_gpu
from kgen.tools.bench import Bench

_PAGE = Path(__file__).parent.parent / "docs" / "imaging.md"
_RECIPE = re.compile(r"^## ([^\n]*)\n(?:(?!^## ).)*?```toml\n(.*?)```", re.M | re.S)


def _turns(count):
    """Up to 17 degrees about the middle of a 1080p image. A random matrix would read little of it."""
    angle = np.linspace(-0.3, 0.3, count)
    turn = np.stack([np.cos(angle), -np.sin(angle), np.sin(angle), np.cos(angle)], 1).reshape(count, 2, 2)
    middle = np.array([[960], [540]])
    return np.concatenate([turn, middle - turn @ middle], 2).astype(np.float32)


RECIPES = dict(_RECIPE.findall(_PAGE.read_text("utf-8")))


def example_of(title):
    """The op, and its arguments."""
    op = kgen.loads(RECIPES[title])
    arguments = parse_arguments(op, op.spec.example, described=True)
    return op, arguments | ({"m": _turns(len(arguments["image"]))} if "m" in arguments else {})


def run(only):
    print("| recipe | image | kgen | floor |\n| --- | --- | --: | --: |")
    for title in (title for title in RECIPES if only in title):
        op, arguments = example_of(title)
        image, found = arguments["image"], Bench(op, arguments, has_gpu()).measure()
        times = f"{found.call_microseconds:,.0f} | {found.limit_microseconds:,.0f}"
        print(f"| {title} | {image.dtype} {list(image.shape)} | {times} |", flush=True)
