"""Derived gradients under autograd, `torch.compile`, checkpoints, hooks, autocast and the transforms."""

import gc
import runpy
import weakref
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest

import kgen
from kgen import ops
from kgen.runtime import cpu, gpu
from tests.helpers import ROOT, formula
from tests.test_torch import SWIGLU, both_ways, compiled

torch = pytest.importorskip("torch")
close, F, grad = torch.testing.assert_close, torch.nn.functional, torch.autograd.grad
WIDE = {"dtype": torch.float64, "requires_grad": True}
FLOATS = {"T": "floats"}

AFFINE = formula(
    "x * w * s + b", "T[..., k]", x="T[..., k]", w="T[k]", b="T[k]", types=FLOATS, params={"s": 1.0}
)
PAIR = kgen.define(
    "pair",
    types=FLOATS,
    inputs={"x": "T[k]", "w": "T[k]"},
    outputs={"root": "T[k]", "place": "int64[]", "product": "T[k]", "still": "T[k]"},
    compute={
        "root": "sqrt(x)",
        "place": "argmax(x, over=k)",
        "product": "x * w",
        "still": "stop_gradient(x) + w",
    },
)
# Its product is worth keeping, and then its bias is not read.
LAYER = (ops.matmul, [(48, 40), (40, 32), (32,)], {"activation": "gelu"})


def layer(a, b, bias, activation):
    return getattr(F, activation)(a @ b + bias)


@pytest.fixture
def launches(monkeypatch):
    """The outputs of each call that reaches a device, of ops that are first called from now on."""
    seen = []
    for kind in cpu.Launcher, gpu.Launcher:

        def run(self, *args, original=kind.run):
            outputs = original(self, *args)
            seen.append([tuple(output.shape) for output in outputs if output is not None])
            return outputs

        monkeypatch.setattr(kind, "run", run)
    return seen


@contextmanager
def saved_tensors():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        yield saved


def same_gradients(ours, theirs, leaves, **tolerance):
    seed = torch.randn_like(theirs)
    close((ours, *grad(ours, leaves, seed)), (theirs, *grad(theirs, leaves, seed)), **tolerance)


@both_ways
def test_repeats_and_new_layouts_have_their_own_gradients(normal, way):
    for shape in (3, 8), (3, 8), (2, 5, 8), (8,), (0, 8), (3, 8):
        x, w = normal(*shape, **WIDE), normal(16, **WIDE)
        y, expected = way(ops.rms_norm)(x, w[::2]), F.rms_norm(x, [8], w[::2], 1e-5)
        for seed in normal(*shape), normal(*shape, 2, **WIDE)[..., 1], normal(**WIDE).expand(shape):
            close(*(grad(z, (x, w), seed.double(), retain_graph=True) for z in (y, expected)))


@both_ways
def test_every_kind_of_argument_has_its_part_in_the_gradient(normal, way):
    x, affine, s = normal(2, 3, **WIDE), way(AFFINE), normal(dtype=torch.float64)
    for _ in range(2):
        weights = [1.0, 2.0, 3.0]
        y = affine(b=0.5, x=x, w=weights, s=s.add_(1))
        expected = x * x.new_tensor(weights) * s + 0.5
        weights[0] = 9.0
        same_gradients(y, expected, [x])
        same_gradients(way(ops.layer_norm)(x, bias=x[0], eps=0.1), F.layer_norm(x, [3], None, x[0], 0.1), [x])
        same_gradients(way(ops.var)(x, axis=0, keepdims=True), x.var(0, False, True), [x])
        same_gradients(way(ops.sum)(x), x.sum(), [x])
        same_gradients(way(SWIGLU)(x, x), F.silu(x) * x, [x])
    with pytest.raises(kgen.CallError, match="`s` needs a gradient"):
        affine(x, 1, 1, s=s.requires_grad_())


def test_an_array_of_another_library_is_copied():
    x, w = torch.randn(3, **WIDE), np.arange(3.0)
    y = AFFINE(x, w, 0)
    w[:] = 7
    assert grad(y.sum(), x)[0].tolist() == [0, 1, 2]
    with pytest.raises(kgen.CallError, match="`x` decides what the results are"):
        AFFINE(w, x, 0)


@both_ways
def test_only_what_is_needed_is_saved_and_worked_out(normal, way, launches):
    affine = way(kgen.define("affine", **AFFINE.spec.keys))
    x, w, b = normal(2, 3, requires_grad=True), normal(3), normal(3)
    with saved_tensors() as saved:
        y = affine(x, w, b)
    assert [tensor.data_ptr() for tensor in saved] == [w.data_ptr()]
    y.backward(torch.ones_like(y))
    assert launches == [[(2, 3)], [(2, 3)]]
    close(x.grad, w.expand(2, 3))


@both_ways
def test_gradients_that_are_the_same_are_not_copied(normal, way):
    rows = dict.fromkeys("abc", "T[..., k]")
    op = way(formula("tanh(a + b) + c", "T[..., k]", **rows, types=FLOATS))
    for shape in (2, 3), (1, 3):
        a, b, c, seed = (
            normal(2, 3, **WIDE),
            normal(*shape, **WIDE),
            normal(*shape, **WIDE),
            normal(2, 3, **WIDE),
        )
        same_gradients(op(a, b, c), (a + b).tanh() + c, [a, b, c])
        pointers = [x.data_ptr() for x in (*grad(op(a, b, c), (a, b, c), seed), seed)]
        assert len({*pointers}) == (2 if shape == (2, 3) else 4)
    same_gradients(op(0.0, 0.0, a), a + 0, [a])
    turned = way(formula("x", "T[j, i]", x="T[i, j]", types=FLOATS))
    same_gradients(turned(square := normal(3, 3, **WIDE)), square.T, [square])


@both_ways
def test_the_graph_holds_no_tensor_but_those_that_it_saved(normal, way):
    x, w = normal(2, 3, requires_grad=True), normal(3)
    hidden, scaled = x * 2, w * 2
    y, alive = way(AFFINE)(hidden, scaled, w), [weakref.ref(hidden), weakref.ref(scaled)]
    gc.disable()
    try:
        del hidden, scaled
        assert alive[0]() is None
        y.sum().backward()
        assert alive[1]() is None
    finally:
        gc.enable()


@both_ways
def test_outputs_that_are_unused_or_cannot_vary_have_no_gradient(normal, way):
    x, w = (-normal(4).abs()).requires_grad_(), normal(4)
    root, place, product, still = way(PAIR)(x, w)
    assert [y.requires_grad for y in (root, place, product, still)] == [True, False, True, False]
    close(grad(product.sum(), x)[0], w)  # Zeros for the root's gradient would have made it NaN.
    assert way(PAIR)(x, w.requires_grad_())[3].requires_grad
    close(way(ops.argmax)(x), x.argmax())


@both_ways
def test_an_input_that_has_changed_is_pytorchs_error(normal, way):
    x, w, b = normal(3, requires_grad=True), normal(3), normal(3)
    y = way(AFFINE)(x, w, b)
    b += 1
    y.relu_().sum().backward(retain_graph=True)
    w += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_repeated_backward_pass_notices_what_has_changed(normal):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Names(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.name())
            return func(*args, **kwargs or {})

    x, w, seen = normal(64, **WIDE), normal(64, **WIDE), []
    seeds = normal(65, dtype=torch.float64)
    for seed in seeds[:-1], seeds[:-1], seeds[1:], torch._neg_view(seeds[:-1]):
        outputs = PAIR(x, w)
        close(grad(outputs.product, (x, w), seed, retain_graph=True), (w * seed, x * seed))
        close(grad(outputs.still, w, seed, retain_graph=True)[0], seed)
    with Names():
        grad(outputs.product, x, seeds[:-1], retain_graph=True)
    assert any(name.startswith("kgen::pair_backward") for name in seen)
    w.data = normal(64, 2, dtype=torch.float64)[:, 0]
    close(grad(outputs.product, x, seeds[:-1])[0], w * seeds[:-1])


def test_out_takes_no_gradient(normal):
    x, plain = normal(3, requires_grad=True), normal(3)
    for attempt in (
        lambda: ops.softmax(x, out=plain),
        lambda: ops.softmax(plain, out=x * 2),
        lambda: compiled(lambda: ops.softmax(x, out=plain), x, fullgraph=False)(),
    ):
        with pytest.raises(kgen.CallError, match="needs a gradient, which a call with `out=` cannot give"):
            attempt()
    with torch.no_grad():
        close(ops.softmax(x, out=plain), x.softmax(0))
    assert ops.softmax(x, out=None).requires_grad
    assert ops.softmax.source(x) == ops.softmax.source(x.detach())


@both_ways
@pytest.mark.parametrize(
    ("op", "shapes", "keywords"),
    [
        (ops.softmax, [(2, 4)], {}),
        (ops.layer_norm, [(2, 4), (4,), (4,)], {}),
        (ops.top_k, [(5,)], {"count": 2}),
    ],
    ids=["softmax", "layer_norm", "top_k"],
)
def test_to_second_order(normal, way, op, shapes, keywords):
    def work(*leaves):
        return way(op)(*(x * 2 for x in leaves), **keywords)

    leaves = [normal(*shape, **WIDE) for shape in shapes]
    assert torch.autograd.gradcheck(work, leaves, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(work, leaves)


@both_ways
@pytest.mark.parametrize("activation", ["gelu", "sigmoid"], ids=["an extra output", "its own output"])
def test_a_second_derivative_passes_through_what_was_kept(normal, way, activation):
    op, shapes, keywords = *LAYER[:2], {"activation": activation}
    leaves = [normal(*shape, **WIDE) for shape in shapes]

    def penalty(function):
        y = function(*(x / 4 for x in leaves), **keywords)
        return sum(g.square().sum() for g in grad(y.square().sum(), leaves, create_graph=True))

    same_gradients(penalty(way(op)), penalty(layer), leaves)


def test_a_second_derivative_does_not_pass_through_a_stopped_copy(normal):
    op = kgen.define(
        "twice",
        inputs={"a": "float64[m, k]", "b": "float64[k, n]"},
        outputs={"stopped": "float64[m, n]", "y": "float64[m, n]"},
        compute={"z": "sum(a * b, over=k)", "stopped": "stop_gradient(z)", "y": "sin(z)"},
    )
    a, b = (normal(*shape, **WIDE) for shape in LAYER[1][:2])
    ours, theirs = (grad(y.sum(), a, create_graph=True)[0] for y in (op(a, b).y, (a @ b).sin()))
    same_gradients(ours, theirs, [a, b])


@both_ways
def test_the_backward_op_is_an_op_like_any_other(normal, way):
    x, seed, backward = normal(2, 4, **WIDE), normal(2, 4, **WIDE), way(ops.rms_norm.backward())
    (expected,) = grad(F.rms_norm(x, [4], eps=1e-5), x, seed, create_graph=True)
    for call in backward, compiled(lambda x, grad_y: backward(x, grad_y=grad_y), x):
        grad_x, grad_weight = call(x, grad_y=seed)
        assert grad_weight is None
        close(*((g, *grad(g.square().sum(), (x, seed), retain_graph=True)) for g in (grad_x, expected)))


@both_ways
@pytest.mark.parametrize("dynamic", [None, True])
def test_compiled_code_has_both_passes(normal, way, dynamic):
    matmul, norm, top_k, affine = map(way, (ops.matmul, ops.rms_norm, ops.top_k, AFFINE))

    def ours(x, w, b, s):
        return top_k(affine(norm(matmul(x, w, b, "gelu"), b), b, 1.0, s), 3)[0]

    def theirs(x, w, b, s):
        return (F.rms_norm(F.gelu(x @ w + b), b.shape, b, 1e-5) * b * s + 1).topk(3).values

    step = compiled(ours, normal(1), dynamic=dynamic)
    for i, (shape, s) in enumerate([((3, 48, 40), 0.5), ((5, 9, 40), 1.5), ((2, 70, 40), 2.5)]):
        leaves = normal(*shape, **WIDE), normal(40, 32, **WIDE), normal(32, **WIDE)
        with torch.compiler.set_stance("fail_on_recompile" if i > 1 else "default"):
            same_gradients(step(*leaves, s), theirs(*leaves, s), leaves)


def test_a_backward_pass_may_start_inside_compiled_code(normal):
    x = normal(2, 5, **WIDE)
    loss, expected = ops.rms_norm(x)[0, 0], F.rms_norm(x, [5], eps=1e-5)[0, 0]
    compiled(lambda loss: (loss * 2).backward(), x, fullgraph=False)(loss)
    close(x.grad, *grad(expected * 2, x))


@both_ways
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_and_hooks_give_the_same_bits(normal, way, reentrant):
    from torch.utils.checkpoint import checkpoint

    op, shapes, keywords = LAYER

    def work(*leaves):
        return way(ops.softmax)(way(op)(*leaves, **keywords))

    def gradients(function):
        leaves = [x.clone().requires_grad_() for x in inputs]
        function(*leaves).square().sum().backward()
        return [x.grad for x in leaves]

    inputs = [normal(*shape) for shape in shapes]
    expected = gradients(work)
    close(gradients(lambda *x: checkpoint(work, *x, use_reentrant=reentrant)), expected, rtol=0, atol=0)
    with torch.autograd.graph.save_on_cpu():
        close(gradients(work), expected, rtol=0, atol=0)
    # What comes back has other strides.
    with torch.autograd.graph.saved_tensors_hooks(lambda x: torch.stack([x, x], -1), lambda x: x[..., 1]):
        close(gradients(work), expected, rtol=1e-3, atol=1e-4)


@both_ways
@pytest.mark.parametrize("traced", [False, True])
def test_under_autocast_a_gradient_has_its_leafs_dtype(normal, way, traced):
    matmul, swiglu = way(ops.matmul), way(SWIGLU)

    def work(a, b):
        return swiglu(matmul(a, b), a)

    a, b = (normal(8, 8, requires_grad=True) for _ in range(2))
    expected = grad(SWIGLU(ops.matmul(a.bfloat16(), b.bfloat16()).float(), a).sum(), (a, b))
    work(a, b)
    with torch.autocast(a.device.type, torch.bfloat16):
        y = (compiled(work, a) if traced else work)(a, b)
        close(grad(y.sum(), (a, b)), expected, **({"rtol": 0.02, "atol": 0.1} if traced else {}))


@both_ways
def test_the_transforms_agree_with_pytorchs_own_ops(normal, way):
    from torch import func

    norm = way(ops.rms_norm)

    def ours(x, w):
        return norm(x, w).sin()

    def theirs(x, w):
        return F.rms_norm(x, [4], w, 1e-5).sin()

    def total(f):
        return lambda x, w: f(x, w).sum()

    x, w = normal(3, 4, dtype=torch.float64), normal(4, dtype=torch.float64)
    for transform in (
        lambda f: func.grad(total(f), (0, 1)),
        lambda f: lambda x, w: func.vjp(f, x, w)[1](x),
        lambda f: func.jacrev(f, (0, 1)),
        lambda f: func.jacrev(func.jacrev(total(f))),
        lambda f: func.vmap(func.grad(total(f), (0, 1)), (0, None)),
        lambda f: func.grad(total(func.vmap(f, (0, None))), (0, 1)),
        lambda f: lambda x, w: func.vmap(f, (None, 0))(w, x),
        lambda f: lambda *x: torch.autograd.functional.jacobian(f, x, vectorize=True),
        lambda f: compiled(func.grad(total(f), (0, 1)), x),
    ):
        close(transform(ours)(x, w), transform(theirs)(x, w))
    same_gradients(func.vmap(ours, (0, None))(x, w.requires_grad_()), theirs(x, w), [w])
    with pytest.raises(kgen.CallError, match="no forward-mode derivatives"):
        func.hessian(total(ours))(x, w)


@both_ways
def test_a_tangent_on_a_gradient_is_refused(normal, way):
    from torch.autograd import forward_ad

    x, seed = normal(3, requires_grad=True), normal(3)
    y = way(ops.softmax)(x)
    with forward_ad.dual_level(), pytest.raises(kgen.CallError, match="no forward-mode derivatives"):
        grad(y, x, forward_ad.make_dual(seed, seed))


def test_a_given_backward_wins_under_the_transforms_too(normal):
    x, doubled = normal(2, 3), ops.softmax.as_torch(lambda grad_y: 2 * grad_y)
    close(torch.vmap(torch.func.grad(lambda x: doubled(x).sum()))(x), torch.full_like(x, 2))
    derived = ops.softmax.as_torch(ops.softmax.backward())
    same_gradients(derived(x.requires_grad_(), axis=0), x.softmax(0), [x])


@pytest.mark.parametrize(
    ("op", "shapes", "dims", "keywords", "calls"),
    [
        (ops.softmax, [(4, 3, 5)], (1,), {"axis": 0}, 1),
        (ops.var, [(3, 4, 5)], (0,), {}, 1),
        (ops.sum, [(2, 3, 4, 5)], (1,), {"axis": (0, -1), "keepdims": True}, 1),
        (ops.sum, [(3,)], (0,), {}, 1),
        (ops.matmul, [(2, 4, 5), (5, 6, 3), (3, 6)], (None, 2, 0), {}, 1),
        (ops.rms_norm, [(2, 4), (3, 4)], (None, 0), {}, 3),
        (formula("x - mean(x, over=...)", "float64[...]", x="float64[...]"), [(3, 4)], (0,), {}, 3),
    ],
)
def test_vmap_is_one_call_along_the_batch(normal, launches, op, shapes, dims, keywords, calls):
    op = kgen.define("mapped", **op.spec.keys)

    def pulled_back(*inputs):
        y, pull = torch.func.vjp(lambda *inputs: op(*inputs, **keywords), *inputs)
        return y, *pull(y.sin())

    inputs = [normal(*shape, dtype=torch.float64) for shape in shapes]
    results = torch.vmap(pulled_back, dims)(*inputs)
    assert len(launches) == 2 * calls
    for i in range(3):
        example = [x if dim is None else x.select(dim, i) for x, dim in zip(inputs, dims, strict=True)]
        close([result[i] for result in results], [*pulled_back(*example)])


def test_the_transformer_learns_as_pytorchs_does(normal, request):
    # On a busy machine, threads that wait for each other make its small steps a hundred times as slow.
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    example = runpy.run_path(str(ROOT / "examples/transformer.py"))
    setting = example["TINY"], normal().device, torch.float32
    ours, theirs = (
        example["train"](layers, *setting)[0] for layers in (example["SPECS"], example["Plain"]())
    )
    assert len(ours) == 200
    assert ours[-1] < ours[0] / 4
    close(ours, theirs, rtol=0.02, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["reduce-overhead", "graph", "callable"])
def test_both_passes_replay_in_a_cuda_graph(way):
    def work(x, w, gain):
        return ops.softmax(ops.rms_norm(ops.matmul(x, w, gain, "gelu"), gain))

    def step(function):
        y = function(*leaves)
        return y.detach().clone(), *(g.clone() for g in grad(y.square().sum(), leaves))

    shapes = (512, 256), (256, 256), (256,)
    leaves = [torch.randn(shape, device="cuda", requires_grad=True) for shape in shapes]
    if way == "graph":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = step(work)
    elif way == "callable":
        replayed = torch.cuda.make_graphed_callables(
            work, tuple(x.detach().clone().requires_grad_() for x in leaves)
        )
    else:
        replayed = compiled(work, leaves[0], mode=way)
    for _ in range(4):
        leaves[0].detach().normal_()
        if way == "graph":
            graph.replay()
        close(results if way == "graph" else step(replayed), step(work), rtol=0, atol=0)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
