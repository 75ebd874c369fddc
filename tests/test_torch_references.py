"""The derived gradient of each stock op and each recipe is that of the same maths in PyTorch."""

import pytest

import kgen
from kgen import ops
from kgen.lang.program import typical_program
from tests.helpers import STOCK
from tests.pages import blocks

torch = pytest.importorskip("torch")
F = torch.nn.functional

RECIPES = [kgen.loads(text) for _, text in blocks("toml", ["cookbook", "imaging"])]


def recipe(words):
    (op,) = (op for op in RECIPES if words in op.spec.doc)
    return op


def wide(*shape):
    return lambda: torch.randn(shape, dtype=torch.float64)


def single(*shape):
    return lambda: torch.randn(shape)


def positive(*shape):
    return lambda: torch.rand(shape) + 0.5


def below(limit, *shape, dtype=torch.int64):
    return lambda: torch.randint(limit, shape, dtype=dtype)


def mask(*shape):
    return lambda: torch.rand(shape) < 0.7


def these(values, dtype=torch.int64):
    return lambda: torch.tensor(values, dtype=dtype)


def attention(q, k, v, keep=None, bias=None, causal=False, offset=0, window=0, softcap=0.0):
    k, v = (x.repeat_interleave(q.shape[-3] // k.shape[-3], -3) for x in (k, v))
    score = q @ k.mT / q.shape[-1] ** 0.5
    score = (softcap * (score / softcap).tanh() if softcap else score) + (0 if bias is None else bias)
    seen = torch.ones(score.shape[-2:], dtype=torch.bool, device=q.device)
    seen = seen.tril(offset) if causal else seen
    seen = seen.triu(offset - window + 1) if window else seen
    seen = seen if keep is None else seen & keep
    return (score.masked_fill(~seen, -1e30).softmax(-1) * seen) @ v


def conv2d(x, w, bias=None, stride=1, pad=0, dilation=1, activation="identity", groups=1):
    y = F.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1), bias, stride, pad, dilation, groups)
    return (y if activation == "identity" else getattr(F, activation)(y)).permute(0, 2, 3, 1)


def mean_std(image, keep):
    pixels = [picture[kept] for picture, kept in zip(image, keep, strict=True)]
    return torch.stack([p.mean(0) for p in pixels]), torch.stack([p.std(0, correction=0) for p in pixels])


def extremes(image, keep):
    return image.masked_fill(~keep, torch.inf).amin((1, 2)), image.masked_fill(~keep, -torch.inf).amax((1, 2))


def adam(weight, grad, m, v, step):
    m, v = m.lerp(grad, 0.1), v.lerp(grad**2, 0.001)
    return weight - 1e-3 * (m / (1 - 0.9**step)) / ((v / (1 - 0.999**step)).sqrt() + 1e-8), m, v


def adamw(weight, grad, m, v, step, rate):
    m, v, step = m.lerp(grad, 0.1), v.lerp(grad**2, 0.001), step.double()
    change = (m / (1 - 0.9**step).float()) / ((v / (1 - 0.999**step).float()).sqrt() + 1e-8)
    return weight - rate * (0.01 * weight + change), m, v


def boxes(count):
    def make():
        corner = torch.rand(count, 2)
        return torch.cat([corner, corner + torch.rand(count, 2) + 0.1], 1)

    return make


def iou(a, b):
    sides = torch.minimum(a[:, None, 2:], b[:, 2:]) - torch.maximum(a[:, None, :2], b[:, :2])
    shared = sides.clamp(min=0).prod(-1)
    return shared / ((a[:, 2:] - a[:, :2]).prod(-1)[:, None] + (b[:, 2:] - b[:, :2]).prod(-1) - shared)


def rotated(x, cosine, sine):
    turn = torch.complex(cosine, sine)[:, None]
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turn).flatten(-2)


def causal_softmax(scores):
    return (scores / 8 + torch.full_like(scores, -torch.inf).triu(1)).softmax(-1)


def causal_filter(x, taps):
    return F.silu(F.conv1d(F.pad(x.mT, (len(taps) - 1, 0)), taps.T[:, None], groups=x.shape[-1])).mT


def sparse_product(start, column, value, x):
    row = torch.repeat_interleave(start.diff())
    return value.new_zeros(len(start) - 1, len(x)).index_put((row, column), value, accumulate=True) @ x


def experts(x, weight, end):
    return torch.cat([rows @ w.T for rows, w in zip(x.tensor_split(end[:-1].tolist()), weight, strict=True)])


def returns(reward, done):
    totals = [torch.zeros_like(reward[:, 0])]
    for t in reversed(range(reward.shape[1])):
        totals.append(reward[:, t] + 0.99 * ~done[:, t] * totals[-1])
    return torch.stack(totals[:0:-1], 1)


def written(keys, values, place, key, value):
    real = place >= 0
    return keys.index_copy(0, place[real], key[real]), values.index_copy(0, place[real], value[real])


def filtered(image, kernel, border="reflect"):
    """By a product, since cuDNN's convolutions round float32 to 10 bits."""
    for dim, side in zip((1, 2), kernel.shape, strict=True):
        n, places = image.shape[dim], torch.arange(-(side // 2), image.shape[dim] + side // 2)
        places = {
            "reflect": n - 1 - (n - 1 - places.abs()).abs(),
            "symmetric": torch.minimum(torch.maximum(places, -1 - places), 2 * n - 1 - places),
            "edge": places.clamp(0, n - 1),
            "wrap": places % n,
        }[border]
        image = image.index_select(dim, places.to(image.device))
    return (windows(image, kernel) * kernel).sum((-2, -1))


def windows(image, kernel):
    return image.unfold(1, kernel.shape[0], 1).unfold(2, kernel.shape[1], 1)


def harris(image):
    sobel = image.new_tensor([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]]) / 12
    dx, dy = filtered(image, sobel), filtered(image, sobel.T)
    xx, xy, yy = (filtered(product, image.new_ones(3, 3)) for product in (dx * dx, dx * dy, dy * dy))
    return xx * yy - xy**2 - 0.04 * (xx + yy) ** 2


def matched(image, patch):
    return F.cosine_similarity(windows(image, patch).flatten(-2), patch.flatten(), dim=-1)


def along(name, reference):
    return [
        (getattr(ops, name), [wide(3, 7, 5)], {"axis": 1}, lambda x, axis: reference(x, axis)),
        (getattr(ops, name), [wide(4, 9)], {"axis": -1}, lambda x, axis: reference(x, axis)),
    ]


HEADS = [wide(2, 4, 9, 8), wide(2, 2, 11, 8), wide(2, 2, 11, 6)]
IMAGES, MASKED = wide(2, 7, 9, 4), [wide(2, 5, 6), mask(2, 5, 6)]
# An op, what makes each of its inputs, its keywords, and PyTorch's way to its float outputs.
CASES = [
    (ops.attention, HEADS, {}, attention),
    (ops.attention, [*HEADS, mask(9, 11), wide(4, 1, 11)], {"causal": True, "softcap": 2.0}, attention),
    (ops.attention, HEADS, {"causal": True, "offset": -1, "window": 4}, attention),
    (
        ops.channel_sum,
        [IMAGES, mask(7, 9)],
        {"measure": "abs"},
        lambda image, keep, measure: image[:, keep].abs().sum(1),
    ),
    (ops.conv2d, [IMAGES, wide(3, 3, 4, 5), wide(5)], {"pad": 1, "activation": "relu"}, conv2d),
    (ops.conv2d, [IMAGES, wide(3, 2, 2, 6)], {"stride": (2, 3), "dilation": (1, 2), "groups": 2}, conv2d),
    (ops.cross_entropy, [wide(6, 9), below(9, 6)], {}, lambda z, t: F.cross_entropy(z, t, reduction="none")),
    *along("cumsum", torch.cumsum),
    (ops.layer_norm, [wide(3, 4, 9), wide(9), wide(9)], {}, lambda x, w, b: F.layer_norm(x, [9], w, b)),
    *along("log_softmax", torch.log_softmax),
    *along("logsumexp", torch.logsumexp),
    (ops.matmul, [wide(2, 1, 5, 4), wide(3, 4, 6)], {}, torch.matmul),
    (
        ops.matmul,
        [wide(2, 5, 4), wide(4, 6), wide(6)],
        {"activation": "gelu"},
        lambda a, b, bias, activation: F.gelu(a @ b + bias),
    ),
    *along("max", torch.amax),
    *(
        (
            ops.max_pool2d,
            [IMAGES],
            {"window": window, "stride": stride},
            lambda x, window, stride: F.max_pool2d(x.movedim(3, 1), window, stride).movedim(1, 3),
        )
        for window, stride in [(2, 2), (3, (2, 1))]
    ),
    *along("mean", torch.mean),
    (ops.mean_std, [IMAGES, mask(2, 7, 9)], {}, mean_std),
    (ops.median, [wide(3, 7)], {}, lambda x: x.median(-1).values),
    (ops.median, [wide(6, 3)], {"axis": 0}, lambda x, axis: x.quantile(0.5, axis)),
    *along("min", torch.amin),
    (ops.min_max, MASKED, {}, extremes),
    (ops.min_max_loc, MASKED, {}, extremes),
    (ops.mode, [wide(4, 9)], {}, lambda x: x.mode().values),
    (
        ops.normalize_image,
        [IMAGES, wide(4), wide(4)],
        {"dtype": torch.float64},
        lambda image, mean, std, dtype: ((image / 255 - mean) / std).movedim(3, 1),
    ),
    *along("prod", torch.prod),
    (ops.rms_norm, [wide(3, 4, 9), wide(9)], {}, lambda x, w: F.rms_norm(x, [9], w, 1e-5)),
    *along("softmax", torch.softmax),
    *along("sort", lambda x, axis: x.sort(axis).values),
    *along("sum", torch.sum),
    (
        ops.sum,
        [wide(3, 4, 5)],
        {"axis": (0, 2), "keepdims": True},
        lambda x, axis, keepdims: x.sum(axis, True),
    ),
    *along("sum_square", lambda x, axis: x.square().sum(axis)),
    (ops.to_tensor, [single(2, 5, 6, 3)], {}, lambda image: image.movedim(3, 1) / 255),
    (ops.top_k, [wide(9, 4)], {"count": 3, "axis": 0}, lambda x, count, axis: x.topk(count, axis).values),
    (ops.transpose, [wide(2, 3, 5)], {}, lambda x: x.mT),
    *along("var", lambda x, axis: x.var(axis, correction=0)),
    (recipe("of Adam."), [single(20), single(20), single(20), positive(20)], {"step": 3.0}, adam),
    (recipe("intersection over union"), [boxes(5), boxes(7)], {}, iou),
    (recipe("Pixel shuffle"), [wide(2, 8, 3, 4)], {}, lambda x: F.pixel_shuffle(x, 2)),
    (recipe("Rotary"), [single(2, 5, 3, 8), single(5, 4), single(5, 4)], {}, rotated),
    (
        recipe("Group norm"),
        [wide(2, 6, 4, 5), wide(6), wide(6)],
        {"groups": 3},
        lambda x, weight, bias, groups: F.silu(F.group_norm(x, groups, weight, bias)),
    ),
    (recipe("softmax of attention"), [wide(2, 6, 6)], {}, causal_softmax),
    (recipe("causal depthwise"), [wide(2, 9, 3), wide(4, 3)], {}, causal_filter),
    (
        recipe("each bag"),
        [wide(6, 4), these([[0, 5, 5], [2, -1, -1], [5, 0, 1]])],
        {},
        lambda table, ids: F.embedding_bag(ids + 1, F.pad(table, (0, 0, 1, 0)), mode="sum"),
    ),
    (
        recipe("an embedding table"),
        [wide(3, 5, 4), below(6, 3, 5)],
        {"rows": 6, "padding": 2},
        lambda grad, ids, rows, padding: (
            (F.one_hot(ids, rows) * (ids != padding)[..., None]).flatten(0, 1).T.double() @ grad.flatten(0, 1)
        ),
    ),
    (recipe("CSR"), [these([0, 3, 3, 4, 9]), below(5, 9), wide(9), wide(5, 3)], {}, sparse_product),
    (recipe("own expert"), [wide(9, 4), wide(4, 5, 4), these([2, 2, 7, 9], torch.int32)], {}, experts),
    (recipe("best experts"), [single(5, 8)], {}, lambda logits: logits.topk(2).values.sigmoid()),
    (recipe("Discounted"), [single(3, 12), mask(3, 12)], {}, returns),
    (recipe("KV cache"), [*[wide(6, 2, 3)] * 2, these([4, -1, 0]), *[wide(3, 2, 3)] * 2], {}, written),
    (recipe("AdamW"), [*[single(20)] * 3, positive(20), positive(), positive()], {}, adamw),
    *(
        (
            recipe("sepFilter2D"),
            [single(2, 7, 9), single(5)],
            {"border": border},
            lambda image, taps, border: filtered(image, taps.outer(taps), border),
        )
        for border in ["reflect", "symmetric", "edge", "wrap"]
    ),
    (recipe("cornerHarris"), [single(2, 7, 9)], {}, harris),
    (recipe("matchTemplate"), [single(2, 7, 9), single(3, 4)], {}, matched),
]


def label(case):
    return case[0].name if case[0].name in STOCK else "-".join(case[0].spec.doc.split()[:3])


def test_every_op_that_takes_and_gives_floats_has_a_case():
    def has_floats(op):
        program = typical_program(op.spec)
        sides = program.inputs.values(), [output.dtype for output in program.outputs.values()]
        return all(any(dtype.is_float for dtype in side) for side in sides)

    everything = [*(getattr(ops, name) for name in STOCK), *RECIPES]
    assert {*filter(has_floats, everything)} == {case[0] for case in CASES}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("op", "makers", "keywords", "reference"), CASES, ids=[*map(label, CASES)])
def test_the_gradient_is_pytorchs(op, makers, keywords, reference, device):
    torch.manual_seed(0)
    inputs = [make().to(device) for make in makers]
    leaves = [x.requires_grad_() for x in inputs if x.is_floating_point()]

    def floats(function):
        result = function(*(x.clone() for x in inputs), **keywords)  # A leaf cannot be updated.
        return [y for y in (result if isinstance(result, tuple) else [result]) if y.is_floating_point()]

    ours, theirs = floats(op), floats(reference)
    seeds = [torch.randn_like(y) for y in theirs]
    tolerance = 1e-9 if leaves[0].dtype is torch.float64 else 1e-4
    expected = theirs, torch.autograd.grad(theirs, leaves, seeds)
    # A gradient that is to be differentiated again uses no extra value that the forward pass kept.
    for again in False, True:
        gradients = torch.autograd.grad(ours, leaves, seeds, retain_graph=True, create_graph=again)
        torch.testing.assert_close((ours, gradients), expected, rtol=tolerance, atol=tolerance)
