"""Each command that takes a spec takes its gradient too."""

import numpy as np
import pytest
from typer.testing import CliRunner

import kgen
from kgen.cli.main import app
from kgen.cli.terminal import described_call
from kgen.cli.timing import write_schedule
from kgen.target import Target
from kgen.tools import tune
from tests.helpers import array

SPEC = """example = ["x=float16[64,32]", "power=3"]
params = { power = 2 }
types = { T = ["float32", "float16", "int32"] }
inputs = { x = "T[i, j]", w = { type = "T[j]", default = 1 } }
outputs = { y = "T[i]" }
compute = { y = "sum(x ** power * w, over=j)" }
"""
X = np.float32([[1, 2, 3], [4, 5, 6]])


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "op.toml").write_text(SPEC)
    np.save("x.npy", X)


def command(line):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_the_example_serves_the_gradient():
    source = command("gen op.toml --backward")
    assert source == kgen.load("op.toml").backward().source(
        array("float16", 64, 32), power=3, grad_y=array("float16", 64)
    )
    assert "grad_x" in command("explain op.toml --backward --arch sm_90 grad_y=1")
    assert "grad_grad_y" in command("explain op.toml --backward --backward --passes")


def test_run_writes_the_gradients_that_the_call_has():
    command("run op.toml --backward x=x.npy grad_y=[1,10] --device cpu -o one.npy")
    np.testing.assert_array_equal(np.load("one.npy"), 2 * X * [[1], [10]])
    command("run op.toml --backward x=x.npy w=[1,1,2] grad_y=1 --device cpu -o both.npz")
    np.testing.assert_array_equal(np.load("both.npz")["grad_w"], (X * X).sum(0))
    command("run op.toml --wrt w x=x.npy w=[1,1,2] grad_y=1 --device cpu -o w.npy")
    np.testing.assert_array_equal(np.load("w.npy"), (X * X).sum(0))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run op.toml --backward x=x.npy -o zeros.npy", "every result is 0.*grad_y=1"),
        ("gen op.toml --backward x=int32[4,4]", "passes no floats for `x` or `w`"),
        ("gen op.toml --wrt x,z", "but got 'z'"),
        ("gen op.toml --backward grad_y=float16[3]", r"`grad_y` needs shape \(64,\)"),
        ("check quantized_reduce --backward", "no input is a float"),
    ],
)
def test_mistakes_are_named(line, message):
    with pytest.raises(kgen.CallError, match=message):
        command(line)


def test_check_bench_and_export(tmp_path):
    assert "agrees with differences" in command("check op.toml --wrt x --device cpu --examples 4")
    assert "op_backward on the CPU" in command("bench op.toml --backward --device cpu")
    command("export op.toml --backward --arch sm_90 -o out")
    assert "const void* x, const void* grad_y, void* grad_x," in " ".join(
        (tmp_path / "out/op_backward.h").read_text().split()
    )


def test_a_gradients_schedule_leaves_the_forward_one_alone(tmp_path):
    pytest.importorskip("tomlkit")
    for backward, threads in ((0, 96), (1, 64), (1, 160)):
        op, arguments = described_call("op.toml", [], backward, None)
        write_schedule(
            tmp_path / "op.toml", tune.with_condition({"threads": threads}, op.resolve(**arguments))
        )
    calls = [described_call("op.toml", [], backward, None) for backward in (0, 1)]
    assert [op.resolve(**arguments).schedule.threads for op, arguments in calls] == [96, 160]
    assert len(kgen.load("op.toml").spec.schedules) == 2


def test_a_gradient_is_tuned_only_with_axes_that_a_schedule_can_name():
    a, b = array("float16", 8, 4, 256, 256), array("float16", 8, 1, 256, 256)
    call = kgen.ops.matmul.backward("b").resolve(a, b, grad_c=a)
    named = {axis for keys in tune.candidates(call, Target()) for axis in keys.get("tile", ())}
    assert named and named <= {"m", "n", "k"}
