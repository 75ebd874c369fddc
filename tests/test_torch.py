"""Tensors in and out, and ops under autograd and `torch.compile`."""

import numpy as np
import pytest

import kgen
from kgen import ops
from tests.helpers import STOCK, formula

torch = pytest.importorskip("torch")
close = torch.testing.assert_close

SWIGLU = formula("silu(gate) * up", "T[...]", gate="T[...]", up="T[...]", types={"T": "floats"})
SWIGLU_BACKWARD = kgen.define(
    "swiglu_backward",
    types={"T": "floats"},
    inputs={"gate": "T[...]", "up": "T[...]", "grad_y": "T[...]"},
    outputs={"grad_up": "T[...]", "grad_gate": "T[...]"},
    compute={
        "grad_up": "grad_y * silu(gate)",
        "grad_gate": "grad_y * up * sigmoid(gate) * (1 + gate * (1 - sigmoid(gate)))",
    },
)


def softmax_backward(y, grad_y, axis):
    return y * (grad_y - (grad_y * y).sum(axis, keepdim=True))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def normal(request):
    torch.manual_seed(0)
    return lambda *shape, **options: torch.randn(shape, device=request.param, **options)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int16", "bool"])
def test_tensors_give_tensors_on_their_device(normal, dtype):
    x = (normal(7, 30) * 9).to(getattr(torch, dtype))
    for view in (x, x, x.T, x[1:, 1::2], x[:1].expand(3, 30), x[:0]):
        close(ops.transpose(view), view.T, rtol=0, atol=0)


def test_several_outputs_and_python_values(normal):
    x = normal(5, 40)
    close(tuple(ops.top_k(x, 3)), tuple(x.topk(3)))
    image = normal(4, 6, 2)
    close(ops.normalize_image(image, [0, 0], 1, torch.bfloat16), (image / 255).permute(2, 0, 1).bfloat16())
    close(torch.from_numpy(np.asarray(ops.sum.reference(x))), x.sum().cpu())


def test_out_is_filled_in_place_and_autograd_notices(normal):
    x, weight, out = normal(8, 8), normal(8, 8, requires_grad=True), normal(8, 8)
    for _ in range(2):
        loss = (out * weight).sum()
        assert ops.transpose(x, out=out) is out
        close(out, x.T)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    ops.transpose(out, out=out)
    close(out, x)


def test_a_gradient_is_never_dropped_silently(normal):
    x = torch.nn.Parameter(normal(9))
    with torch.no_grad():
        close(ops.sum(x), x.sum())
    with pytest.raises(kgen.CallError, match="`x` needs a gradient"):
        ops.sum(x)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        ops.sum.as_torch()(x).backward()


def test_a_lazily_negated_tensor_has_its_values(normal):
    z = normal(6, dtype=torch.complex64)
    close(ops.sum(z.imag), z.imag.sum())
    close(ops.sum(z.conj().imag), -z.imag.sum())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.eye(3).to_sparse(), "takes dense ones"),
        (lambda: torch.ones(3, device="meta"), "on the device `meta`"),
        (lambda: torch.ones(3, dtype=torch.float8_e4m3fn), "float8_e4m3fn"),
    ],
)
def test_other_tensors_are_refused(make, message):
    with pytest.raises(kgen.CallError, match=message):
        ops.sum(make())


def test_opcheck(normal):
    x = normal(6, 10)
    for op, args, keywords in (
        (SWIGLU.as_torch(SWIGLU_BACKWARD), (x.clone().requires_grad_(), x.T.contiguous().T), {}),
        (ops.top_k.as_torch(), (x,), {"count": 2, "axis": [0]}),
        (ops.max_pool2d.as_torch(), (normal(8, 10, 3),), {"window": [3, 3]}),
    ):
        assert set(torch.library.opcheck(op, args, keywords).values()) == {"SUCCESS"}


def test_every_kind_of_argument_passes_through_a_custom_op(normal):
    x = normal(6, 8, 2)
    params = {"gains": [1.0, 2.0], "flags": [True, False], "flag": False, "f": ["abs", "relu"]}
    keys = {"params": params, "types": {"R": "floats"}, "axis": {"name": "k", "default": [0, 1]}}
    op = formula("sum(f(x) * gains[1] * flags[1], over=k) + flag", "R[...]", x="float32[..., k]", **keys)
    keywords = {"gains": [0.0, 3.0], "flags": [False, True], "flag": True, "f": "relu", "R": torch.float64}
    close(op.as_torch()(x, **keywords), (x.double().relu() * 3).sum((0, 1)) + 1)
    close(ops.sum.as_torch()(x), x.sum())
    close(ops.max_pool2d.as_torch()(x, 3, 1), ops.max_pool2d(x, 3, 1))
    assert all(getattr(ops, name).as_torch() for name in STOCK)


def test_a_backward_is_an_op_or_a_function(normal):
    x, y = (normal(3, 4, dtype=torch.float64, requires_grad=True) for _ in range(2))
    assert torch.autograd.gradcheck(SWIGLU.as_torch(SWIGLU_BACKWARD), (x, y))
    softmax = ops.softmax.as_torch(softmax_backward)
    assert torch.autograd.gradcheck(lambda x: softmax(x, axis=0) + softmax(x), (x,))
    with pytest.raises(kgen.Error, match="the backward takes `dy`"):
        ops.softmax.as_torch(lambda dy: dy)


def test_torch_compile_traces_it_whole_and_once_for_all_lengths(normal):
    swiglu, top_k = SWIGLU.as_torch(SWIGLU_BACKWARD), ops.top_k.as_torch()
    backend = "inductor" if normal(1).is_cuda else "aot_eager"
    compiled = torch.compile(
        lambda x: top_k(swiglu(x, x + 1).detach(), count=2)[0].sum() + swiglu(x, x + 1).sum(),
        fullgraph=True,
        dynamic=True,
        backend=backend,
    )
    torch.compiler.reset()
    for i, shape in enumerate([(4, 9), (6, 20)]):
        x = normal(*shape, requires_grad=True)
        y = torch.nn.functional.silu(x) * (x + 1)
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            ours, theirs = compiled(x), y.detach().topk(2).values.sum() + y.sum()
        close((ours, *torch.autograd.grad(ours, x)), (theirs, *torch.autograd.grad(theirs, x)))


@pytest.mark.gpu
def test_it_runs_on_the_current_stream_with_pytorchs_memory():
    x = torch.zeros(2**22, device="cuda")
    ops.cumsum(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        ops.cumsum(x)
        torch.cuda._sleep(200_000_000)
        before = torch.cuda.memory_allocated()
        y = ops.cumsum(x.fill_(1))
        assert not torch.cuda.current_stream().query()
        assert torch.cuda.memory_allocated() - before == y.nbytes
        assert y[-1].item() == 2**22


@pytest.mark.gpu
def test_a_graph_replays_with_new_values():
    def work(x):
        half = x.half()
        return ops.sum(x), ops.sort(x.view(-1)), ops.matmul(half, half), ops.rms_norm(x, [2.0] * 512)

    x, graph = torch.zeros(512, 512, device="cuda"), torch.cuda.CUDAGraph()
    work(x)
    with torch.cuda.graph(graph):
        results = work(x)
    for _ in range(3):
        expected = work(x.normal_())
        graph.replay()
        close(results, expected, rtol=0, atol=0)


@pytest.mark.gpu
def test_tensors_on_two_devices_are_refused():
    with pytest.raises(kgen.CallError, match="`x` is on GPU 0 and `weight` is on the host"):
        ops.rms_norm(torch.ones(3, device="cuda"), torch.ones(3))
