"""What only a real GPU can show: huge arrays, streams, graphs, repeatable bits and the sanitizers."""

import re
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kgen
from kgen import ops
from kgen.runtime.libraries import load_cupy
from tests.helpers import ROOT, STOCK
from tests.pages import blocks

pytestmark = pytest.mark.gpu
needs_sanitizer = pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="no compute-sanitizer")


@pytest.fixture
def cupy():
    cupy = load_cupy()
    yield cupy
    cupy.get_default_memory_pool().free_all_blocks()


def normal(cupy, *shape):
    return cupy.asarray(np.random.default_rng(0).standard_normal(shape, np.float32))


@pytest.mark.parametrize("side", [46_349, 65_543], ids=["past 2**31", "past 2**32"])
def test_huge_arrays(cupy, side):
    if cupy.cuda.Device().mem_info[0] < 3 * side**2:
        pytest.skip("too little memory")
    x = cupy.ones((side, side), np.uint8)
    x[-1, -2] = 200
    assert ops.sum(x).item() == side**2 + 199
    assert ops.argmax(x).item() == side**2 - 2
    assert ops.argmax(x, axis=0)[-3:].tolist() == [0, side - 1, 0]
    assert ops.sum(x, axis=1)[-2:].tolist() == [side, side + 199]
    assert ops.min_max_loc(ops.transpose(x)).max_index.item() == side**2 - side - 1
    pooled = ops.max_pool2d(x[..., None], 1, 1)
    assert (pooled[-1, -2].item(), ops.sum(pooled).item()) == (200, side**2 + 199)


@pytest.mark.parametrize("combine", ["last_block", "two_pass", "atomic"])
def test_streams_and_threads_at_once(cupy, combine):
    op = ops.sum.with_schedule(combine=combine)

    def work(number):
        with cupy.cuda.Stream(non_blocking=True) if number < 3 else cupy.cuda.Stream.null:
            x = cupy.full(2**22, number + 1, np.int32)
            return {total.item() for total in [op(x) for _ in range(300)]}

    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(work, range(5))) == [{2**22 * (number + 1)} for number in range(5)]


def test_a_graph_has_its_own_counters(cupy):
    x, out, stream = cupy.ones(2**22, np.float32), cupy.zeros((), np.float32), cupy.cuda.Stream()
    with stream:
        ops.sum(x, out=out)
        stream.begin_capture()
        ops.sum(x, out=out)
        graph = stream.end_capture()
        x.fill(2)
        stream.synchronize()
        other = cupy.cuda.Stream(non_blocking=True)
        totals = [(graph.launch(other), ops.sum(x))[1] for _ in range(100)]
    other.synchronize()
    assert {out.item(), *(total.item() for total in totals)} == {2**23}


@pytest.mark.parametrize(
    ("name", "shape", "axis"),
    [
        ("sum", (2**24,), 0),
        ("var", (2**14, 999), 0),
        ("logsumexp", (7, 10**6), 1),
        ("softmax", (64, 10**5), 1),
        ("cumsum", (2**24 + 4,), 0),
    ],
)
def test_repeat_runs_give_the_same_bits(cupy, name, shape, axis):
    x = normal(cupy, *shape)
    assert len({getattr(ops, name)(x, axis=axis).get().tobytes() for _ in range(20)}) == 1


def test_a_repeated_call_notices_what_changed(cupy):
    x = normal(cupy, 600, 600)
    for view in (x, x, x.T, x[:, 1:], x[:, :-1], x.view(np.int32)):
        assert ops.argmax(view, axis=0).tolist() == view.get().argmax(0).tolist()
    for eps in (1.0, 1.0, 9.0):
        np.testing.assert_allclose(ops.rms_norm(x, eps=eps).get(), ops.rms_norm.reference(x, eps=eps), 1e-5)
    image = cupy.ones((2, 2, 2), np.uint8) * 255
    for mean in ([0, 1], [0, 1], [1, 0]):
        assert ops.normalize_image(image, mean, 1)[:, 0, 0].tolist() == mean[::-1]
    expected = x.get().T
    ops.transpose(x, out=cupy.empty_like(x))
    assert ops.transpose(x, out=x) is x
    np.testing.assert_array_equal(x.get(), expected)


def test_arrays_in_two_places_are_refused(cupy):
    with pytest.raises(kgen.CallError, match="`x` is on GPU 0 and `weight` is on the host"):
        ops.rms_norm(cupy.ones(3), np.ones(3))


def sanitized(tool, *arguments):
    """What Python prints under the tool, which must find nothing."""
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9", sys.executable, *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    findings = Counter(re.findall(r"^\.*=+ (\S.*)", done.stdout, re.M))
    assert done.returncode == 0, f"{findings.most_common(10)}\n{done.stderr[-3000:]}"
    return done.stdout


def check_under(tool, op, examples):
    # With no pool, each array is an allocation of its own, whose ends the sanitizer knows.
    program = f"""
import cupy, kgen
cupy.cuda.set_allocator(None)
print(kgen.check({op}, device="gpu", examples={examples}, seed=2))
"""
    assert "agree with NumPy" in sanitized(tool, "-c", program)


@needs_sanitizer
@pytest.mark.parametrize("name", STOCK)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_finds_nothing(tool, name):
    examples = 240 if name in ("matmul", "conv2d", "attention") else 48
    check_under(tool, f"kgen.ops.{name}", examples)


@needs_sanitizer
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_finds_nothing_in_rings_that_go_round(tool):
    """These tests give each block many tiles, which a check's small calls seldom do."""
    files = ["tests/test_products.py", "tests/test_windows.py", "tests/test_promotion.py"]
    words = "windows or held or in_turn or cluster or power or twin or block_scales"
    chosen = ["-m", "gpu", "-k", words, "--require-gpu"]
    assert " passed" in sanitized(tool, "-m", "pytest", "-q", *chosen, *files)


@needs_sanitizer
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_finds_nothing_in_long_sweeps(tool):
    chosen = ["-k", "results_are_right or masked_nans or (gradients_are_right and 128-128)", "--require-gpu"]
    assert " passed" in sanitized(tool, "-m", "pytest", "-q", *chosen, "tests/test_gpu_sweeps.py")


@needs_sanitizer
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_finds_nothing_in_packed_products(tool):
    chosen = ["-m", "gpu", "-k", "test_random_formats or two_tiles", "--require-gpu"]
    assert " passed" in sanitized(tool, "-m", "pytest", "-q", *chosen, "tests/test_decoded_products.py")


@needs_sanitizer
@pytest.mark.parametrize("words", ["cornerHarris", "MORPH_OPEN", "equal bins", "CSR matrix", "KV cache"])
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_finds_nothing_in_recipes(tool, words):
    """No stock op has a pipeline, a scatter, ragged rows or an update."""
    (text,) = (text for _, text in blocks("toml", ["cookbook", "imaging"]) if words in text)
    check_under(tool, f"kgen.loads({text!r})", 48)
