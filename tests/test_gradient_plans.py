"""The programs that gradients give get quick kernels, and those kernels are right."""

import numpy as np
import pytest

import kgen
from kgen import ops
from kgen.planning import plan_call
from kgen.schedule.contract import Contract
from kgen.schedule.ragged import ShortRows
from kgen.schedule.window_products import WindowProduct
from kgen.verify.devices import find_device
from kgen.verify.toys import TOY
from kgen.verify.trial import Trial
from kgen.verify.views import View
from tests.helpers import array, formula, plan, whole_numbers
from tests.named_calls import NamedCall, call

WARPGROUPS = {"engines": ("warpgroups",)}


def halves(*shape):
    return array("bfloat16", *shape)


def spec(inputs, outputs, **compute):
    return kgen.define("layer", types={"T": "floats"}, inputs=inputs, outputs=outputs, compute=compute)


def products(found):
    return [kernel.tiling for kernel in found.kernels if isinstance(kernel.tiling, Contract)]


def loadings(found):
    return {operand.loading for tiling in products(found) for operand in tiling.operands}


def stored_first(found):
    """The scratch buffers that kernels other than products write."""
    others = (launch.kernel for launch in found.launches if not isinstance(launch.kernel.tiling, Contract))
    return [buffer.name for kernel in others for buffer in kernel.writes if buffer.name in found.scratch]


@pytest.mark.parametrize(("stride", "places"), [(1, 56), (2, 28)])
def test_the_copy_engine_loads_both_gradients_of_a_convolution(stride, places):
    arrays = halves(32, 56, 56, 128), halves(3, 3, 128, 256)
    found = plan(ops.conv2d.backward(), *arrays, stride=stride, pad=1, grad_y=halves(32, places, places, 256))
    assert len(products(found)) == 2 and loadings(found) == {"tensor_map"}


def test_an_image_of_three_channels_gets_its_gradient_from_sliding_windows():
    arrays = halves(32, 224, 224, 3), halves(7, 7, 3, 64)
    found = plan(ops.conv2d.backward(["x"]), *arrays, stride=2, pad=3, grad_y=halves(32, 112, 112, 64))
    assert [type(kernel.tiling) for kernel in found.kernels] == [WindowProduct]


@pytest.mark.parametrize("outside", ["0", "'edge'", "'reflect'"])
def test_the_gradient_of_any_function_of_a_window_is_a_stencil(outside):
    window = f"x.at(h=h + r - 3, w=w + s - 3, outside={outside})"
    types = {"x": "float32[h, w]", "sizes": {"r": 7, "s": 7}}
    op = formula(f"sum(tanh({window}), over=(r, s))", "float32[h, w]", **types).backward()
    image = array("float32", 1000, 1500)
    assert "Stencil" in [type(kernel.tiling).__name__ for kernel in plan(op, image, grad_y=image).kernels]
    assert call(op, x="float32[19, 37]", grad_y="float32[19, 37]").problem() is None


def test_narrow_groups_of_a_filters_gradient_are_multiplied_with_their_neighbours():
    images = halves(32, 56, 56, 256)
    found = plan(
        ops.conv2d.backward(["filter"]), images, halves(3, 3, 8, 256), pad=1, groups=32, grad_y=images
    )
    assert loadings(found) == {"tensor_map"}


@pytest.mark.parametrize(("groups", "channels", "filters"), [(4, 16, 16), (16, 8, 24), (4, 32, 64)])
def test_no_group_takes_anything_from_its_neighbours(groups, channels, filters, device):
    shapes = {
        "x": (2, 6, 7, groups * channels),
        "filter": (3, 2, channels, groups * filters),
        "grad_y": (2, 6, 8, groups * filters),
    }
    inputs = {name: whole_numbers("float16", *shape) for name, shape in shapes.items()}
    inputs["x"][..., channels] = inputs["grad_y"][..., 0] = np.nan
    op, trial = (
        ops.conv2d.backward(["filter"]),
        Trial(inputs, {"pad": 1, "groups": groups}, toy=TOY | WARPGROUPS),
    )
    assert any(name.startswith("all sums") for name in plan_call(*NamedCall(op, trial).planned()).scratch)
    (ours,) = find_device(device).run(op.spec, trial)
    np.testing.assert_array_equal(ours, op.reference(**inputs, **trial.keywords))


def test_a_weights_gradient_fills_the_gpu():
    (launch,) = plan(ops.matmul, halves(8192, 2816).T, halves(8192, 1024)).launches
    assert launch.blocks >= 120


PLANAR = formula(
    "sum(x.at(h=h + r - 1, w=w + s - 1, outside=0) * f, over=(c, r, s))",
    "T[n, o, h, w]",
    x="T[n, c, h, w]",
    f="T[o, c, r, s]",
    types={"T": "floats"},
)


def test_planar_gradients_turn_each_image_once():
    images = halves(32, 128, 56, 56)
    found = plan(PLANAR.backward(), images, halves(128, 128, 3, 3), grad_y=images)
    assert loadings(found) == {"tensor_map"}
    assert sorted(name.partition("_packed")[0] for name in stored_first(found)) == ["f", "grad_y", "x"]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_planar_gradients_are_right(dtype, device):
    shapes = {"x": (2, 64, 6, 7), "f": (64, 64, 3, 2), "grad_y": (2, 64, 6, 7)}
    op, inputs = PLANAR.backward(), {name: whole_numbers(dtype, *shape) for name, shape in shapes.items()}
    trial = Trial(inputs, toy=TOY | WARPGROUPS)
    assert "summed windows" in NamedCall(op, trial).paths()
    for ours, exact in zip(find_device(device).run(op.spec, trial), op.reference(**inputs), strict=True):
        np.testing.assert_array_equal(ours, exact)


RECTIFIED = spec(
    {"x": "T[m, k]", "w": "T[k, n]", "g": "T[m, n]", "keep": "bool[m, n]"},
    {"a": "T[m, k]", "b": "T[k, n]"},
    a="sum(g * w, over=n, where=keep)",
    b="sum(g * x, over=m, where=keep)",
)


def test_two_products_share_a_masked_factor():
    found = plan(RECTIFIED, *[halves(4096, 4096)] * 3, array("bool", 4096, 4096))
    assert loadings(found) == {"tensor_map"} and len(stored_first(found)) == 1


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("view", [View(), View(order=(1, 0))], ids=["alike", "turned"])
def test_a_shared_factor_is_right(dtype, view):
    arrays = {
        "x": f"{dtype}[72, 64]",
        "w": f"{dtype}[64, 80]",
        "g": f"{dtype}[72, 80]",
        "keep": "bool[72, 80]",
    }
    assert call(RECTIFIED, **arrays, views={"g": view}, target=WARPGROUPS).problem() is None


def test_a_factor_is_stored_again_once_a_put_has_changed_it():
    op = kgen.define(
        "changed",
        inputs={"x": "float32[m, k]", "w": "float32[k, n]", "u": "float32[k, o]", "row": "float32[k]"},
        outputs={"before": "float32[m, n]", "changed": "float32[m, k]", "after": "float32[m, o]"},
        compute={
            "first": "x.put(row, m=0)",
            "before": "sum(first * w, over=k)",
            "changed": "first.put(before.at(m=0, n=0) + row, m=1)",
            "after": "sum(changed * u, over=k)",
        },
    )
    arrays = {"x": "float32[64, 32]", "w": "float32[32, 64]", "u": "float32[32, 64]", "row": "float32[32]"}
    named = call(op, **arrays, target=WARPGROUPS)
    assert "stored parts" in named.paths()
    assert named.problem() is None


IGNORING = spec(
    {"x": "T[n, d]", "w": "T[v, d]", "label": "int32[n]"},
    {"y": "T[]"},
    z="sum(x * w, over=d)",
    y="mean(logsumexp(z, over=v) - z.at(v=label, outside=0), over=n, where=label >= 0)",
)


def test_ignored_rows_store_the_gradient_of_the_logits_once():
    found = plan(
        IGNORING.backward(), halves(2048, 2048), halves(32000, 2048), array("int32", 2048), grad_y=1.0
    )
    matrices = [name for name, size in found.scratch.items() if size == 2 * 2048 * 32000]
    assert len(matrices) == 1


def test_ignored_rows_are_right():
    arrays = {"x": "float16[40, 16]", "w": "float16[50, 16]", "label": "int32[40]", "grad_y": "float16[]"}
    assert call(IGNORING.backward(), **arrays, target={"stored_scores_bytes": 2**30}).problem() is None


def test_the_gradient_of_a_stack_is_one_map():
    op = spec(
        {"x": "T[t, (d, pair)]", "c": "T[t, d]"},
        {"y": "T[t, (d, pair)]"},
        y="stack(x.at(pair=0) * c - x.at(pair=1), x.at(pair=0) + x.at(pair=1) * c, into=pair)",
    ).backward(["x"])
    rows = halves(65536, 128)
    (kernel,) = plan(op, rows, halves(65536, 64), grad_y=rows).kernels
    assert not kernel.nest.row
    assert call(op, x="float16[9, 16]", c="float16[9, 8]", grad_y="float16[9, 16]").problem() is None


def test_scatters_with_different_indices_each_follow_their_own_rows():
    op = formula(
        "x.at(h=int32(p * 0.4), outside='edge') * 0.3 + x.at(h=int32(p * 0.4) + 1, outside='edge')",
        "float16[n, p]",
        x="float16[n, h]",
        sizes={"p": "size(h) * 5 // 2"},
    ).backward()
    found = plan(op, array("float16", 2048, 4096), grad_y=array("float16", 2048, 10240))
    assert sum(isinstance(kernel.tiling, ShortRows) for kernel in found.kernels) == 2


@pytest.mark.parametrize(("taps", "each"), [(3, 3), (16, 8)])
def test_a_thread_takes_several_taps_of_a_filters_gradient(taps, each):
    op = formula(
        "sum(x.at(t=p + r) * g, over=(n, p))",
        "float32[r]",
        x="float32[n, t]",
        g="float32[n, p]",
        sizes={"r": taps},
    )
    named = call(op, x=f"float32[20, {taps + 119}]", g="float32[20, 120]")
    (kernel,) = plan_call(*named.planned()).kernels
    assert each in dict(kernel.serial).values()
    assert named.problem() is None


@pytest.mark.parametrize("cpu", [False, True], ids=["emulator", "cpu"])
@pytest.mark.parametrize("side", [12, 13])
def test_overlapping_pools_are_split_by_residues(side, cpu):
    arrays = {
        "x": f"float16[1, {side}, {side}, 8]",
        "grad_y": f"float16[1, {(side - 1) // 2}, {(side - 1) // 2}, 8]",
    }
    assert (
        call(ops.max_pool2d.backward(), **arrays, window=3, target={"launch_cycles": 0}, cpu=cpu).problem()
        is None
    )
