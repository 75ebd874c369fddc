"""Memory and values that a call shares: with other libraries, graphs, streams, threads and GPUs."""

import os
import sys
import threading
import time
import weakref
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import kgen
from kgen import ops
from kgen.runtime import gpu, libraries
from kgen.runtime.executable import Executable
from kgen.runtime.libraries import load_cupy
from tests.helpers import formula, python

ADD = formula("a + b", "T[i, j]", a="T[i, j]", b="T[i, j]", types={"T": "numbers"})
SCALE = formula("x * s", "float32[i]", x="float32[i]", params={"s": 1.0})
on_gpu = pytest.mark.gpu


@pytest.fixture
def cupy():
    return load_cupy()


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def soon(condition):
    deadline = time.monotonic() + 5
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


@contextmanager
def captured(cupy, graphs):
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        try:
            yield
        finally:
            graphs.append(stream.end_capture())


def test_results_are_on_their_gpu_when_pytorch_has_put_off_its_return_to_gpu_0(monkeypatch, torch):
    """CUDA's current GPU is then still 1, but PyTorch's is 0."""
    current = [0]

    @contextmanager
    def on_device(device):
        current.append(device)
        yield
        current.pop()

    def allocate(shape, strides, dtype):
        return SimpleNamespace(device=current[-1])

    fake = SimpleNamespace(
        Tensor=SimpleNamespace(data_ptr=id, get_device=None),
        empty=torch.empty,
        autograd=torch.autograd,
        float32=torch.float32,
        cuda=SimpleNamespace(device=on_device),
        _C=SimpleNamespace(
            _cuda_getDevice=lambda: current[-1],
            _cuda_getCurrentRawStream=lambda device: 0,
            _dynamo=SimpleNamespace(guards=SimpleNamespace(_empty_strided_cuda=allocate)),
        ),
    )
    runtime = SimpleNamespace(getDevice=lambda: 1, setDevice=lambda device: None)
    cuda = SimpleNamespace(runtime=runtime, Device=nullcontext)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", fake)
        library = libraries.PyTorch()
    monkeypatch.setattr(gpu, "load_cupy", lambda: SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(gpu, "library_of", lambda like: library)
    monkeypatch.setattr(gpu, "_device_count", lambda: 2)
    monkeypatch.setattr(gpu, "beside_captures", nullcontext)
    nothing = Executable("", (), (), {"y": ((3,), np.dtype("float32"))}, {}, {})
    assert [out.device for out in gpu.Launcher(nothing, 1).run([])] == [1]


@on_gpu
def test_a_param_on_the_gpu_is_waited_for_but_not_in_a_capture(cupy):
    x, graphs = cupy.ones(2**22, "float32"), []
    with cupy.cuda.Stream(non_blocking=True):
        for n in range(1, 4):
            x = cupy.full(2**22, n, "float32")
            assert SCALE(x, s=ops.max(x))[0].item() == n * n
            assert ops.top_k(x[:9], count=cupy.array(n)).values.shape == (n,)
            assert ops.rms_norm(x[:2], [x[0], 1], eps=0).tolist() == pytest.approx([n, 1])
        s = ops.max(x)
    with pytest.raises(kgen.CallError, match="`s` is read as a number"), captured(cupy, graphs):
        SCALE(x, s=s)


@on_gpu
def test_overlap_is_found_whatever_size_the_memory_claims(cupy):
    """CuPy before 14.2 gives an array from DLPack the sum of its lengths as its size."""
    whole = cupy.arange(2 * 512 * 512, dtype="float32")

    def view(start):
        memory = cupy.cuda.UnownedMemory(whole.data.ptr + 4 * start, 4 * (512 + 512), whole)
        return cupy.ndarray((512, 512), "float32", cupy.cuda.MemoryPointer(memory, 0))

    for start in (512 * 512, 512 * 512, 512 * 100):
        expected = view(0).get().T
        np.testing.assert_array_equal(ops.transpose(view(0), out=view(start)).get(), expected)


@on_gpu
@pytest.mark.parametrize("dtype", ["float32", "uint8", "uint16"])
def test_a_reversed_array_goes_beside_a_tensor(cupy, torch, dtype):
    values = np.arange(12, dtype=dtype).reshape(3, 4)
    a, b, out = torch.from_numpy(values).cuda(), cupy.array(values), cupy.zeros((3, 4), dtype)
    for index in (np.s_[::-1], np.s_[:, ::-1], np.s_[::-1, ::-1]):
        assert ADD(a, b[index]).tolist() == (values + values[index]).tolist()
        ADD(a, a, out=out[index])
        assert out[index].tolist() == (2 * values).tolist()
    assert ADD(a[:1], b[:1][::-1]).tolist() == (2 * values[:1]).tolist()


@on_gpu
def test_a_borrowed_array_is_kept_while_it_is_read_and_no_longer(cupy, torch):
    class Lent:
        def __init__(self, array):
            self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__

    a, lent = torch.ones(8, 8, device="cuda"), Lent(cupy.ones((8, 8), "float32"))
    ADD(a, lent)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1_000_000_000)
        total, alive = ADD(a, lent), weakref.ref(lent)
        del lent
        time.sleep(0.02)
        assert alive() or torch.cuda.current_stream().query()
        assert total.sum().item() == 128
    assert soon(lambda: alive() is None)


@on_gpu
@pytest.mark.parametrize("per_thread", [False, True])
def test_a_borrowed_array_comes_in_stream_order(cupy, torch, per_thread):
    tensor, array = torch.zeros(8, 8, device="cuda"), cupy.zeros((8, 8), "float32")
    ADD(tensor, array), ADD(array, tensor), tensor.fill_(0).sum().item(), array.fill(0), array.sum().item()
    theirs = torch.cuda.Stream()
    with (
        torch.cuda.stream(theirs),
        cupy.cuda.Stream.ptds if per_thread else cupy.cuda.Stream(non_blocking=True),
    ):
        torch.cuda._sleep(200_000_000)
        late = ADD(array, tensor.fill_(1))  # CuPy's stream waits for PyTorch's, so this is late too.
        with torch.cuda.stream(torch.cuda.Stream()):
            assert ADD(torch.zeros_like(tensor), late).sum().item() == 64


@on_gpu
def test_borrowed_arrays_are_captured(cupy, torch):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    frozen = pytest.importorskip("jax").numpy.ones((8, 8))
    tensor, array, out = (
        torch.ones(8, 8, device="cuda"),
        cupy.ones((8, 8), "float32"),
        cupy.zeros((8, 8), "f4"),
    )
    ADD(tensor, array[::-1]), ADD(array, tensor)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ADD(ADD(ADD(tensor, array[::-1]), frozen), array, out=out)
    with captured(cupy, graphs := []):
        other = ADD(ADD(array, tensor), frozen)
    for n in (2, 3):
        tensor.fill_(n), array.fill(10 * n)
        graph.replay(), graphs[0].launch()
        assert (out.mean().item(), other.mean().item()) == (21 * n + 1, 11 * n + 1)


@on_gpu
def test_a_graph_keeps_its_scratch_and_lists_until_it_is_dropped(cupy):
    x, out, graphs = cupy.ones((2**21, 1), "float32"), cupy.zeros((2**21, 1), "float32"), []
    used = cupy.get_default_memory_pool().used_bytes
    ops.sort(x, axis=0, out=out)
    time.sleep(0.6)
    before, op = used(), ADD.with_schedule(threads=64)
    with captured(cupy, graphs):
        ops.sort(x, axis=0, out=out)
        op(x[:2], [[3], [4]], out=out[:2])
    del op
    time.sleep(0.6)
    assert used() - before >= x.nbytes
    out.fill(0)
    graphs.pop().launch()
    assert out[:3, 0].tolist() == [4, 5, 1]
    assert soon(lambda: used() <= before)


@on_gpu
def test_a_dropped_stream_frees_its_workspace(cupy):
    x, used = cupy.ones(2**22, "int32"), cupy.get_default_memory_pool().used_bytes
    before, streams = used(), [cupy.cuda.Stream() for _ in range(20)]
    for i in range(20):
        with streams[i]:
            assert ops.sum(x).item() == len(x)
    assert used() > before
    streams.clear()
    assert used() <= before


@on_gpu
def test_a_new_thread_does_not_inherit_the_workspace_of_an_old_ones_stream(cupy):
    x, totals = cupy.ones(2**26, "int32"), []
    cupy.cuda.Device().synchronize()

    def work():
        with cupy.cuda.Stream.ptds:
            totals.extend(ops.sum(x) for _ in range(30))

    for _ in range(8):
        (thread := threading.Thread(target=work)).start()
        thread.join()
    cupy.cuda.Device().synchronize()
    assert [total.item() for total in totals] == [len(x)] * 240


@on_gpu
@pytest.mark.alone
def test_memory_stays_flat_over_10_000_mixed_calls(torch):
    host, device = map(float, python("from tests.soak import mixed_soak; mixed_soak()").split())
    assert host < 10e6 and device < 8e6
