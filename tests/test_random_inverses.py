"""The gradient of an `.at` with random indices, against adding each reader's share to what it read."""

import random

import numpy as np
import pytest

import kgen
from tests.helpers import formula

MODES = ["0", "'edge'", "'reflect'", "'symmetric'", "'wrap'"]


def index(draw, depth=2):
    terms = [
        f"{draw.choice([1, 1, 1, -1, 2, 3, -2, 'step'])} * {a}"
        for a in draw.sample("hwpr", draw.randint(1, 2))
    ]
    if depth and draw.random() < 0.35:
        inner, by = index(draw, depth - 1), draw.choice([1, 2, 3, 4, "size(h)"])
        forms = [
            f"({inner}) // {by}",
            f"({inner}) % {by}",
            f"({inner}) ^ 1",
            f"clip({inner}, 0, size(h) - 1)",
        ]
        terms = [f"({draw.choice([*forms, 'data', 'data // 2'])})", *terms[: draw.randint(0, 1)]]
    return f"{' + '.join(terms)} + {draw.choice([0, 0, 1, -1, -2, 3, -9])}".removesuffix(" + 0")


def assert_each_reader_is_counted_once(seed, run=kgen.Op.reference):
    draw = random.Random(seed)
    sizes = {axis: draw.choice([1, 2, 3, 5, 6, 11]) for axis in "hwpr"}
    moves = ", ".join(f"{axis}={index(draw)}" for axis in draw.sample("hw", draw.randint(1, 2)))
    inputs = {"x": "float64[h, w]", "data": f"int32[{(along := draw.choice('hp'))}]"}
    text = f"x.at({moves}, outside={draw.choice(MODES)})"
    params = {"step": draw.randint(-1, 3)}
    op = formula(text, "float64[h, w, p, r]", **inputs, sizes=sizes, params=params)
    numbers = np.arange(1.0, 1 + sizes["h"] * sizes["w"]).reshape(sizes["h"], -1)
    data = np.array([draw.randint(-2, 7) for _ in range(sizes[along])], "i4")
    read = op.reference(numbers, data).astype(int)
    shares = np.random.default_rng(seed).integers(1, 99, read.shape).astype(float)
    wanted = np.bincount(read.ravel(), shares.ravel(), numbers.size + 1)[1:].reshape(numbers.shape)
    assert (run(op.backward(), numbers, data, grad_y=shares) == wanted).all(), (seed, text, sizes)
    # The readers of an element then need the value that they read.
    op = formula(f"square({text})", "float64[h, w, p, r]", **inputs, sizes=sizes, params=params)
    assert (run(op.backward(), numbers, data, grad_y=shares) == 2 * numbers * wanted).all(), (
        seed,
        text,
        sizes,
    )


def test_the_derived_program():
    for seed in range(600):
        assert_each_reader_is_counted_once(seed)


@pytest.mark.parametrize("seed", range(600, 620))
def test_its_kernels(run, seed):
    assert_each_reader_is_counted_once(seed, run)
