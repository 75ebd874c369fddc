"""Updates of tensors: versions, autograd's rules, `torch.compile` and CUDA graphs."""

import pytest

import kgen
from tests.test_updates import ROWS, recipe, updating

torch = pytest.importorskip("torch")
close = torch.testing.assert_close

SCALE = updating("x * w", "T[i]", w="T[i]", types={"T": "floats"})


def test_autograd_notices_that_a_saved_tensor_has_changed(normal):
    for change in SCALE, SCALE, SCALE.as_torch(), *[lambda x, _: kgen.ops.softmax(x, out=x)] * 2:
        x, weight = normal(5), normal(5, requires_grad=True)
        loss, version = (x * weight).sum(), x._version
        assert change(x, normal(5)) is x
        assert x._version > version
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("op", [SCALE, SCALE.as_torch()], ids=["plain", "custom"])
def test_autograd_s_rules_hold(normal, op):
    weight, w = torch.nn.Parameter(normal(4)), normal(4)
    old = weight.detach().clone()
    with torch.no_grad():
        assert op(weight, w) is weight
    for x in weight, weight[:]:
        with pytest.raises(kgen.CallError, match="is a leaf that needs a gradient"):
            op(x, w)
    close(weight.detach(), old * w)
    with torch.inference_mode():
        op(frozen := normal(4), w)
    with pytest.raises(kgen.CallError, match="made in inference mode"):
        op(frozen, w)
    with pytest.raises(kgen.CallError, match="overlaps itself"):
        op(normal(1).expand(4), w)


@pytest.mark.parametrize(
    "scale",
    [SCALE, SCALE.as_torch(), SCALE.as_torch(lambda x, w, grad_y: (grad_y * w, grad_y * x))],
    ids=["plain", "custom", "given"],
)
def test_gradients_pass_through_an_update(normal, scale):
    def model(x, w):
        hidden = x + 1
        assert scale(hidden, w) is hidden
        scale(hidden[1:3], w[:2])
        scale(hidden, hidden)
        return hidden.sin()

    leaves = [normal(4, dtype=torch.float64, requires_grad=True) for _ in "xw"]
    assert torch.autograd.gradcheck(model, leaves)
    assert torch.autograd.gradgradcheck(model, leaves)
    close(torch.func.jacrev(model, (0, 1))(*leaves), torch.autograd.functional.jacobian(model, tuple(leaves)))


def test_old_values_are_copied_only_if_the_backward_reads_them(normal):
    cache, v, saved = normal(9, 4), normal(2, 4, requires_grad=True), []
    place = torch.tensor([7, 1], device=cache.device)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        assert ROWS(cache, place, v) is cache
    assert [x.data_ptr() for x in saved] == [place.data_ptr()]
    close(torch.autograd.grad(cache.square().sum(), v)[0], 2 * v)


@pytest.mark.parametrize("traced", [False, True])
def test_a_running_statistic_stays_out_of_the_graph(normal, traced):
    centre = kgen.define(
        "centre",
        inputs={"running": "float32[c]", "x": "float32[n, c]"},
        outputs={"y": "float32[n, c]", "new": {"type": "float32[c]", "updates": "running"}},
        compute={"y": "x - running", "new": "(running + stop_gradient(mean(x, over=n))) / 2"},
    )
    running, x = normal(3), normal(5, 3, requires_grad=True)
    torch.compiler.reset()
    step = torch.compile(lambda *x: centre(*x).y, fullgraph=True, backend="aot_eager") if traced else centre
    for _ in range(3):
        expected = x - running, (running + x.mean(0)) / 2
        y = step(running, x) if traced else step(running, x).y
        close((y, running), expected)
        assert not running.requires_grad
        y.sum().backward()
    close(x.grad, torch.full_like(x, 3))


def test_autocast_never_updates_a_copy(normal):
    x, w = normal(4, dtype=torch.bfloat16), normal(4)
    expected = x * w.bfloat16()
    with torch.autocast(x.device.type, torch.bfloat16):
        assert SCALE(x, w) is x
    close(x, expected)


@pytest.mark.parametrize("custom", [False, True])
def test_compiled_code_sees_the_update(normal, custom):
    write = ROWS.as_torch() if custom else ROWS

    def step(cache, place, v):
        before = cache.sum(0)
        written = write(cache[1], place, v * 2)
        return before, cache.sum(0), written + 1

    torch.compiler.reset()
    cache, expected = normal(2, 9, 4), normal(2, 9, 4)
    compiled = torch.compile(step, fullgraph=True, backend="inductor" if cache.is_cuda else "aot_eager")
    cache.copy_(expected)
    for count in 3, 5, 4:
        arguments = torch.arange(count, device=cache.device) * 2, normal(count, 4)
        version = cache._version
        close(compiled(cache, *arguments), step(expected, *arguments))
        close(cache, expected)
        assert cache._version > version


def test_a_tracer_sees_the_update(normal):
    from torch.fx.experimental.proxy_tensor import make_fx

    x, w = normal(4), normal(4)
    expected, graph = x * w, make_fx(lambda x, w: SCALE(x, w) + 1)(normal(4), normal(4))
    close(graph(x, w), expected + 1)
    close(x, expected)


def test_the_custom_op_declares_what_it_changes(normal):
    cache = normal(9, 4)
    torch.library.opcheck(ROWS.as_torch(), (cache, torch.tensor([1, 1], device=cache.device), normal(2, 4)))
    meta = [torch.empty_like(x, device="meta") for x in (cache, torch.tensor([1]), cache[:1])]
    assert ROWS.as_torch()(*meta) is meta[0]
    assert "1 launch, no scratch" in ROWS.explain(*meta)


def test_the_cookbook_s_adamw_is_pytorch_s(normal):
    adamw, ours = recipe("AdamW"), torch.nn.Parameter(normal(300))
    theirs = torch.nn.Parameter(ours.detach().clone())
    optimiser = torch.optim.AdamW([theirs], lr=0.1)
    mean, variance, step, rate = (
        torch.zeros_like(ours),
        torch.zeros_like(ours),
        normal() * 0,
        normal() * 0 + 0.1,
    )
    for _ in range(4):
        theirs.grad = normal(300)
        optimiser.step()
        with torch.no_grad():
            adamw(ours, theirs.grad, mean, variance, step.add_(1), rate)
    close(ours, theirs)


def test_a_compiled_optimiser_step_updates_its_parameters(normal):
    adamw, weights = recipe("AdamW"), [torch.nn.Parameter(normal(50)) for _ in range(2)]
    torch.compiler.reset()

    def train(weight, m, v, step, grad):
        adamw(weight, grad, m, v, step.add_(1), step.new_full((), 0.1))

    backend = "inductor" if weights[0].is_cuda else "aot_eager"
    compiled = torch.compile(train, fullgraph=True, backend=backend)
    with torch.no_grad():
        weights[1].copy_(weights[0])
        states = [[weight, weight * 0, weight * 0, weight.new_zeros(())] for weight in weights]
        for _ in range(3):
            train(*states[0], grad := normal(50))
            compiled(*states[1], grad)
    close(*states)


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["reduce-overhead", "graph"])
def test_a_cache_is_written_in_a_cuda_graph_with_no_copy(way):
    cache, v = torch.zeros(2**16, 256, device="cuda"), torch.ones(4, 256, device="cuda")
    place = torch.arange(4, device="cuda")
    torch.compiler.reset()
    torch._dynamo.mark_static_address(cache)
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    if way == "graph":
        ROWS(cache, place, v)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            ROWS(cache, place, v)
        step = graph.replay
    else:
        compiled = torch.compile(lambda *arrays: ROWS(*arrays)[0].sum(), fullgraph=True, mode=way)

        def step():
            assert compiled(cache, place, v) == 256

    for _ in range(5):
        step()
        place += 4
    assert torch.cuda.max_memory_allocated() - start < cache.nbytes
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert cache[:20].all()
    assert not cache[20:].any()
