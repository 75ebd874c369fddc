"""What `check` tells its user."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings

import kgen
from kgen.pipeline import plan_call
from kgen.target import Target
from kgen.verify.check import Checker, Trial, judge_of
from kgen.verify.devices import Device
from tests.helpers import formula, python


def reducer_op(empty, combine, lift="x"):
    rules = {
        "args": ["x"],
        "empty": {"v": empty},
        "lift": {"v": lift},
        "combine": {"v": combine},
        "finish": "v",
    }
    return formula("mine(x, over=k)", "float32[i]", x="float32[i, k]", reducers={"mine": rules})


@pytest.mark.parametrize(
    ("law", "empty", "combine"),
    [
        ("identity", "1.0", "a.v + b.v"),
        ("identity", "-1e30", "maximum(a.v, b.v)"),
        ("commutativity", "0.0", "b.v if a.v == 0 else a.v"),
        ("associativity", "0.0", "a.v + b.v + a.v * a.v * b.v * b.v"),
    ],
)
def test_a_broken_law_is_named(law, empty, combine):
    with pytest.raises(kgen.Mismatch, match=f"`mine` breaks the law of {law}"):
        kgen.check(reducer_op(empty, combine), device="emulator")


def test_a_lawful_reducer_that_is_no_plain_sum_passes():
    report = kgen.check(
        reducer_op("0.0", "sqrt(a.v * a.v + b.v * b.v)", "clip(abs(x), 1, 9)"),
        device="emulator",
        examples=100,
    )
    assert report.undecided < report.elements / 100


def test_a_spec_that_says_something_else_than_its_author_meant():
    op = formula("var(x, over=k)", "float32[]", x="float32[k]")
    with pytest.raises(kgen.Mismatch, match=r"(?s)but your reference gives.*x: float32\[[12]\]"):
        kgen.check(op, lambda x: x.var(ddof=1), device="emulator")


def test_an_op_that_rounding_decides_does_not_pass():
    op = formula(
        "sin(sum(x * 1e9 + 0.1, over=k) * 1e9)", "float32[i]", x="float32[i, k]", require=["size(k) > 3"]
    )
    with pytest.raises(kgen.Mismatch, match="cannot be shown to be right"):
        kgen.check(op, device="emulator", examples=60)


def test_a_failure_shrinks_and_says_how_to_see_it_again():
    device = Device(
        "emulator", Target(), edit=lambda source: source.replace("rhs.index < lhs", "rhs.index > lhs")
    )
    with pytest.raises(kgen.Mismatch) as error:
        Checker(kgen.ops.argmax.spec, device).run(300, seed=7)
    report = str(error.value)
    assert all(part in report for part in ("expected = ", "actual = ", "schedule: ", "seed: 7"))
    assert np.prod([int(n) for n in re.search(r"x: \w+\[(.*?)\]", report)[1].split(",")]) <= 20


def test_the_script_reproduces_the_failure():
    with pytest.raises(kgen.Mismatch) as error:
        kgen.check(reducer_op("1.0", "a.v + b.v"), device="emulator")
    script = str(error.value).rpartition("python ")[2]
    with open(script) as file:
        done = subprocess.run([sys.executable, "-"], stdin=file, capture_output=True, text=True, check=False)
    assert "Mismatch: formula: the reducer `mine` breaks the law of identity" in done.stderr


def test_a_pass_says_what_it_covered():
    text = str(kgen.check(kgen.ops.transpose, device="emulator", examples=200))
    assert all(word in text for word in ("200 calls", "bfloat16", "misaligned", "tile", "64-bit indices"))


def test_products_of_tf32_accuracy_fail_even_inside_the_bounds():
    op = formula("sum(a * b, over=k)", "float32[i, j]", a="float32[i, k]", b="float32[j, k]")
    a, b = np.random.default_rng(0).standard_normal((2, 16, 4096), np.float32)
    short_a, short_b = ((x.view(np.uint32) + 0x1000 & 0xFFFFE000).view(np.float32) for x in (a, b))
    judge = judge_of(op, a, b)
    assert judge.fault_in([short_a @ short_b.T]) is None
    assert "RMS error" in judge.inaccuracy_in([short_a @ short_b.T])
    assert judge.inaccuracy_in([op(a, b)]) is None


@pytest.mark.parametrize(
    ("name", "shape", "pattern", "replacement", "fault"),
    [
        ("max", (99,), r"item >= k_size", "item > k_size", "out-of-bounds access .reading byte 396 of `x`"),
        ("max", (2**18,), r"&x\[k\]", "&x[k | 1]", "misaligned access"),
        ("transpose", (512, 512), r"x_tile\[across.*", "x_tile[down][across] = 0;", "uninitialised read"),
        ("transpose", (512, 512), r"__syncthreads\(\);", r"x_tile[0][0] = 0; \g<0>", "shared-memory race"),
        (
            "transpose",
            (512, 512),
            r"__syncthreads",
            "if (threadIdx.x >= 40) return; __syncthreads",
            "divergent barrier",
        ),
    ],
)
def test_the_emulator_names_the_fault_the_thread_and_the_line(name, shape, pattern, replacement, fault):
    device = Device("emulator", Target(), edit=lambda source: re.sub(pattern, replacement, source))
    with pytest.raises(kgen.KernelFault, match=rf"{fault}.* in thread \d+ of block \d+ .*\n  line \d+: \S"):
        device.run(getattr(kgen.ops, name).spec, Trial({"x": np.ones(shape, np.float32)}))
    assert kgen.ops.max(np.float32([1, 2])) == 2


@settings(max_examples=20)
@given(kgen.strategies.calls(kgen.ops.max_pool2d), kgen.strategies.schedules(kgen.ops.max_pool2d))
def test_published_strategies_give_valid_calls(arguments, schedule):
    op = kgen.ops.max_pool2d.with_schedule(**schedule)
    np.testing.assert_array_equal(op(**arguments).tolist(), op.reference(**arguments).tolist())


@given(kgen.strategies.arrays(np.int16, (3, 5)))
def test_published_arrays(x):
    assert (x.dtype, x.shape) == (np.int16, (3, 5))


@pytest.mark.skipif(not shutil.which("clang++"), reason="no clang++")
def test_the_emulator_builds_with_clang():
    command = [sys.executable, "-m", "kgen", "check", "mode", "--device", "emulator", "--examples", "60"]
    done = subprocess.run(
        command, env={**os.environ, "CXX": "clang++"}, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_seed_gives_the_same_calls_whatever_else_is_imported():
    program = """
import kgen, {}
from tests.helpers import python, default_draws
print([trial.views for trial, _ in default_draws(kgen.ops.min, "emulator")])
"""
    assert python(program.format("os")) == python(program.format("kgen.cli.main, kgen.tools.tune"))


def test_a_check_on_a_gpu_spends_no_call_on_a_thousand_launches():
    spec = kgen.ops.mode.spec
    chosen = Checker(spec, Device("gpu", Target())).choose(48, seed=2)
    assert max(len(plan_call(t.call(spec), t.target(Target())).launches) for t, _ in chosen) <= 256
