"""Ops inside other programs: foreign arrays, imports, pickles, forks and Dask."""

import inspect
import os
import pickle
from array import array
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kgen
from kgen import ops
from kgen.runtime.libraries import load_cupy
from tests.helpers import assert_equal, formula, python

X = np.arange(12, dtype=np.float32).reshape(3, 4)


class Foreign:
    """An array that has nothing but DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def test_an_array_comes_in_through_dlpack():
    out = Foreign(np.zeros(3, np.float32))
    assert ops.sum(Foreign(X), axis=1, out=out) is out
    assert_equal(out.array, [6, 22, 38])
    assert_equal(ops.sum(Foreign(X.T), axis=1), [12, 15, 18, 21])


def test_what_is_no_array_is_refused():
    with pytest.raises(kgen.CallError, match="but got array"):
        ops.sum(array("f", [1]))


@pytest.mark.gpu
def test_jax_arrays_give_jax_arrays_in_stream_order():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    # This returns long before its result is written.
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 200, lambda _, y: y[::-1] + 1, x))
    with load_cupy().cuda.Stream(non_blocking=True):
        for start in range(3):
            result = ops.min_max(slow(jax.numpy.full((4096, 4096), start, "float32")))
            assert isinstance(result.min, jax.Array)
            assert (result.max + result.min).item() == 2 * (start + 200)
    halves = ops.transpose(jax.numpy.asarray(X, "bfloat16"))
    assert (halves.dtype.name, halves.tolist()) == ("bfloat16", X.T.tolist())
    with pytest.raises(kgen.CallError, match="read-only"):
        ops.transpose(halves, out=jax.numpy.zeros((3, 4), "bfloat16"))


@pytest.mark.gpu
def test_numba_arrays_come_in_stream_order():
    cuda = pytest.importorskip("numba.cuda")
    cupy, stream = load_cupy(), cuda.stream()
    x, out = cuda.device_array(2**26, np.int32, stream=stream), cuda.device_array(1, np.int64)
    with cupy.cuda.Stream(non_blocking=True):
        for value in range(1, 4):
            with cuda.pinned(host := np.full(2**26, value, np.int32)):
                x.copy_to_device(host, stream)
                assert ops.sum(x, keepdims=True, out=out) is out
                assert out.copy_to_host() == value * 2**26


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_memory_stays_flat_over_100_000_calls_from_8_streams(library):
    pytest.importorskip(library)
    host, device = map(float, python(f"from tests.soak import soak; soak({library!r})").split())
    assert host < 30e6 and device < 8e6


def test_the_import_is_light():
    modules = python("import kgen, sys; kgen.ops.sum([1.0]); print(*sys.modules)").split()
    assert "kgen.api.op" in modules and not {"cupy", "torch", "hypothesis", "jax", "ml_dtypes"} & set(modules)


def test_an_op_has_a_signature_and_a_docstring():
    assert str(inspect.signature(ops.top_k)) == "(x, count=1, axis=-1, *, out=None)"
    assert ops.top_k.spec.doc in inspect.getdoc(ops.top_k) and "T[..., k]" in inspect.getdoc(ops.top_k)


def test_ops_and_results_pickle():
    own = formula("x * scale", "float32[...]", x="float32[...]", params={"scale": 2.0})
    stock, own, result = pickle.loads(
        pickle.dumps([ops.min_max, own.with_schedule(threads=64), ops.min_max(X)])
    )
    assert stock(X) == result == (0, 11) and result.max == 11
    assert_equal(own(X), 2 * X)
    assert "__launch_bounds__(64)" in own.source(X)


def test_threads_call_one_op_at_once():
    def work(n):
        return [ops.sum(np.ones((n, length), np.int32)).item() for length in range(100_000, 100_020)]

    with ThreadPoolExecutor(4) as pool:
        totals = list(pool.map(work, range(2, 10)))
    assert_equal(np.array(totals), np.outer(range(2, 10), range(100_000, 100_020)))


def test_a_forked_worker_runs_after_its_parent_has_used_threads():
    program = """
import multiprocessing, numpy, kgen
x = numpy.ones((64, 100_000), "int32")
kgen.ops.sum(x)
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(*pool.map_async(kgen.ops.sum, [x, 2 * x]).get(60))
"""
    assert python(program).split() == ["6400000", "12800000"]
