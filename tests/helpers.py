import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import kgen
from kgen.call import resolve
from kgen.dtypes import DTYPES
from kgen.planning import plan_call
from kgen.runtime.arrays import phantom
from kgen.schedule.contract import Contract
from kgen.target import Target
from kgen.verify.check import EXAMPLES, Checker
from kgen.verify.devices import find_device

ROOT = Path(__file__).parent.parent
STOCK = dir(kgen.ops)
SPAN = {
    "args": ["x"],
    "empty": {"low": "inf", "high": "-inf"},
    "lift": {"low": "x", "high": "x"},
    "combine": {"low": "minimum(a.low, b.low)", "high": "maximum(a.high, b.high)"},
    "finish": "high - low",
}
# A reducer that does not commute: h = decay * h + x.
LINEAR = {
    "args": ["decay", "x"],
    "empty": {"gain": "1", "value": "0"},
    "lift": {"gain": "decay", "value": "x"},
    "combine": {"gain": "a.gain * b.gain", "value": "a.value * b.gain + b.value"},
    "finish": "value",
}


def formula(expression, result, **inputs):
    """An op with one output `y`. Other keywords are inputs, or the spec's own tables."""
    tables = {key: inputs.pop(key) for key in list(inputs) if not isinstance(inputs[key], str)}
    return kgen.define("formula", inputs=inputs, outputs={"y": result}, compute={"y": expression}, **tables)


def assert_equal(actual, expected):
    np.testing.assert_array_equal(np.array(actual.tolist()), expected)


def array(dtype, *shape):
    return phantom(DTYPES[dtype].numpy, shape)


def plan(op, *args, **keywords):
    return plan_call(resolve(op.spec, args, keywords), Target())


def tiling_of(op, case):
    """That of the first product, or else of the first kernel."""
    tilings = [kernel.tiling for kernel in plan_call(case.call(op.spec), case.target(Target())).kernels]
    return next((tiling for tiling in tilings if isinstance(tiling, Contract)), tilings[0])


def product(device, case, op=kgen.ops.matmul):
    assert tiling_of(op, case).engine == case.toy["engines"][0]
    return find_device(device).run(op.spec, case)[0]


def whole_numbers(dtype, *shape):
    low = 0 if np.dtype(dtype).kind == "u" else -4
    return np.random.default_rng(shape).integers(low, 5, shape).astype(dtype)


def python(program, **environment):
    """What a program prints in a process of its own."""
    command, environment = [sys.executable, "-c", program], os.environ | environment
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


# What depends on a seed's draws can fail after any change to the planner, so only `make fuzz` runs it.
only_in_long_runs = pytest.mark.skipif(
    "config.getoption('hypothesis_profile') != 'long'", reason="for `make fuzz`"
)


@cache
def default_draws(op, device):
    """The calls that a default check picks. Drawing them takes seconds, so tests share them."""
    return Checker(op.spec, find_device(device)).choose(EXAMPLES, seed=0)
