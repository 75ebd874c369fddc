"""Kinds of attention: each as a spec, written out in float64, and as its peers run it."""

import math
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import kgen

WINDOW, CAP, PAGE, LONGEST_SEQUENCE, FARTHEST, SECOND_WEIGHT = 512, 30.0, 16, 2048, 128, 0.5


@dataclass(frozen=True)
class Sizes:
    batch: int = 2
    heads: int = 16
    kv_heads: int = 16
    queries: int = 4096
    keys: int = 4096
    depth: int = 128
    device: str = "cuda"

    def normal(self, *shape):
        return torch.randn(shape, device=self.device).bfloat16()

    def tensors(self):
        """Query, key and value."""
        query = self.normal(self.batch, self.heads, self.queries, self.depth)
        return [query, *(self.normal(self.batch, self.kv_heads, self.keys, self.depth) for _ in "kv")]


@dataclass(frozen=True)
class Attention:
    name: str
    op: Callable
    sizes: Sizes
    # The most time allowed, as a multiple of "floor" or "peer" (the best).
    target: tuple
    # From the op's inputs: its result in float64, and for each peer a function of the same inputs.
    exact: Callable
    peers: dict
    make: Callable

    @property
    def title(self):
        return f"{self.name} {list(astuple(self.sizes)[:-1])}"

    def tensors(self):
        return self.make(self.sizes)

    def shrunk(self):
        """Small enough for the CPU and the emulator."""
        heads = 2 * self.sizes.heads // self.sizes.kv_heads
        small = Sizes(min(self.sizes.batch, 2), heads, 2, min(self.sizes.queries, 48), 48, 16, "cpu")
        return replace(self, sizes=small)


# A `score` and a `keep` are as FlexAttention takes them, but are also given the inputs after `value`.


def written_out(query, key, value, *more, score=None, keep=None, sink=None):
    """One head at a time, to keep the scores small. A query with no key gives zeros."""
    i, j = (torch.arange(x.shape[2], device=x.device) for x in (query, key))
    result = query.new_empty((*query.shape[:3], value.shape[3]), dtype=torch.float64)
    for b in range(query.shape[0]):
        for h in range(query.shape[1]):
            kv, place = h * key.shape[1] // query.shape[1], (b, h, i[:, None], j, *more)
            s = query[b, h].double() @ key[b, kv].double().T / math.sqrt(query.shape[3])
            s = score(s, *place) if score else s
            s = torch.where(keep(*place), s, -math.inf) if keep else s
            total = s.logsumexp(1, keepdim=True)
            total = total if sink is None else total.logaddexp(sink[h].double())
            result[b, h] = torch.where(total.isinf(), 0, (s - total).exp()) @ value[b, kv].double()
    return result


def _flex(query, key, value, *more, score=None, keep=None, finish=None):
    """The block mask is made once, outside the time. `finish(attend, *inputs)` may make several calls."""
    sides = query.shape[0], None, query.shape[2], key.shape[2]
    blocks = keep and create_block_mask(lambda b, h, i, j: keep(b, h, i, j, *more), *sides, query.device)
    options = {"block_mask": blocks, "enable_gqa": query.shape[1] != key.shape[1]}
    if score:
        options["score_mod"] = lambda s, b, h, i, j: score(s, b, h, i, j, *more)

    def run(*inputs):
        attend = partial(flex_attention, **options)
        return finish(attend, *inputs) if finish else attend(*inputs[:3])

    return torch.compile(run, dynamic=False)


def fused(backend, query, key, value, causal=False):
    with sdpa_kernel(backend):
        grouped = query.shape[1] != key.shape[1]
        return F.scaled_dot_product_attention(query, key, value, is_causal=causal, enable_gqa=grouped)


def _libraries(causal):
    backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}
    return {name: _as_it_is(partial(fused, backend, causal=causal)) for name, backend in backends.items()}


def _as_it_is(function):
    return lambda *_: function


def _causal(b, h, i, j, *_):
    return j <= i


def _kind(name, op, sizes, target, peers=(), make=Sizes.tensors, **rules):
    peers = {**dict(peers), "FlexAttention": partial(_flex, **rules)}
    return Attention(name, op, sizes, target, partial(written_out, **rules), peers, make)


def _stock(name, sizes, target=(1.05, "peer"), causal=False):
    op = partial(kgen.ops.attention, causal=causal)
    return _kind(name, op, sizes, target, _libraries(causal), keep=_causal if causal else None)


def _flash_window(*inputs):
    query, key, value = (x.transpose(1, 2) for x in inputs)
    lengths, window = (query.shape[1], key.shape[1]), {"window_size_left": WINDOW - 1, "window_size_right": 0}
    flash = torch.ops.aten._flash_attention_forward
    return flash(query, key, value, None, None, *lengths, 0.0, True, False, **window)[0].transpose(1, 2)


# Paged decoding, and packed sequences.

_PAGED = kgen.define(
    "paged_decoding",
    types={"T": "floats"},
    inputs={
        "query": "T[b, (kv, g), d]",
        "keys": "T[page, slot, kv, d]",
        "values": "T[page, slot, kv, e]",
        "table": "int32[b, p]",
        "length": "int32[b]",
    },
    outputs={"y": "T[b, (kv, g), e]"},
    compute={
        "keep": "p * size(slot) + slot < length",
        "score": "sum(query * keys.at(page=table, outside=0), over=d) / sqrt(size(d))",
        "weight": "T(softmax(score, over=(p, slot), where=keep))",
        "y": "sum(weight * values.at(page=table, outside=0), over=(p, slot), where=keep)",
    },
)


def _paged_tensors(sizes):
    """Pages are in no order, and sequences fill half of theirs on average."""
    pages, integers = sizes.batch * sizes.keys // PAGE, {"dtype": torch.int32, "device": sizes.device}
    return [
        sizes.normal(sizes.batch, sizes.heads, sizes.depth),
        *(sizes.normal(pages, PAGE, sizes.kv_heads, sizes.depth) for _ in "kv"),
        torch.randperm(pages, **integers).view(sizes.batch, -1),
        torch.linspace(1, sizes.keys, sizes.batch).to(**integers),
    ]


def _gathered(attend, query, keys, values, table, length):
    key, value = (pages[table].flatten(1, 2).transpose(1, 2) for pages in (keys, values))
    return attend(query[:, :, None], key, value, length)[:, :, 0]


def _filled(b, h, i, j, length):
    return j < length[b]


def _flex_paged(*inputs):
    """It has no page table of its own, so the pages are gathered first."""
    query, keys, _, table, length = inputs
    key = keys[table].flatten(1, 2).transpose(1, 2)

    def finish(attend, *given):
        return _gathered(lambda q, k, v, _: attend(q, k, v), *given)

    return _flex(query[:, :, None], key, key, length, keep=_filled, finish=finish)


_PACKED = kgen.define(
    "packed_sequences",
    types={"T": "floats"},
    inputs={"query": "T[i, h, d]", "key": "T[j, h, d]", "value": "T[j, h, e]", "start": "int32[i]"},
    outputs={"y": "T[i, h, e]"},
    compute={
        "keep": "(start <= j) & (j <= i)",
        "score": "sum(query * key, over=d) / sqrt(size(d))",
        "y": "sum(T(softmax(score, over=j, where=keep)) * value, over=j, where=keep)",
    },
)


def _packed_tensors(sizes):
    """`start` has the first token of each token's sequence."""
    longest = min(LONGEST_SEQUENCE, sizes.keys // 2)
    lengths = torch.randint(1, longest + 1, (sizes.keys,), generator=torch.Generator().manual_seed(0))
    starts = F.pad(lengths.cumsum(0), (1, 0))
    start = starts[torch.searchsorted(starts, torch.arange(sizes.keys), right=True) - 1]
    tokens = (sizes.normal(sizes.keys, sizes.heads, sizes.depth) for _ in "qkv")
    return [*tokens, start.to(sizes.device, torch.int32)]


def _in_sequence(b, h, i, j, start):
    return (start[i] <= j) & (j <= i)


def _heads_first(*tokens):
    return [x.transpose(0, 1)[None] for x in tokens]


def _exact_packed(query, key, value, start):
    return written_out(*_heads_first(query, key, value), start, keep=_in_sequence)[0].transpose(0, 1)


def _flex_packed(query, key, value, start):
    def finish(attend, *inputs):
        return attend(*_heads_first(*inputs[:3]))[0].transpose(0, 1)

    return _flex(*_heads_first(query, key, value), start, keep=_in_sequence, finish=finish)


def _flash_packed(query, key, value, start):
    edges, flash = F.pad(start.unique(), (0, 1), value=len(start)), torch.ops.aten._flash_attention_forward
    longest = int(edges.diff().max())
    return lambda *inputs: flash(*inputs[:3], edges, edges, longest, longest, 0.0, True, False)[0]


# Variants that no library has a kernel for.


def _variant(name, inputs=(), params=(), **compute):
    """Causal, unless `compute` says otherwise."""
    usual = {"query": "T[b, h, i, d]", "key": "T[b, h, j, d]", "value": "T[b, h, j, e]"}
    compute = {"dot": "sum(query * key, over=d) / sqrt(size(d))", "keep": "j <= i", **compute}
    return kgen.define(
        name,
        types={"T": "floats"},
        inputs=usual | dict(inputs),
        params=dict(params),
        outputs={"y": "T[b, h, i, e]"},
        compute=compute | {"y": "sum(T(weight) * value, over=j, where=keep)"},
    )


def _with(more):
    return lambda sizes: [*sizes.tensors(), *more(sizes)]


def _slopes(sizes):
    return [2 ** (-8 * torch.arange(1, sizes.heads + 1, device=sizes.device) / sizes.heads)]


def _prefixes(sizes):
    return [torch.linspace(sizes.keys / 8, sizes.keys / 2, sizes.batch).to(sizes.device, torch.int32)]


def _by_distance(s, b, h, i, j, bias):
    return s + bias[h, (i - j).clamp(0, FARTHEST - 1)]


def _flex_sink(attend, query, key, value, sink):
    y, extra = attend(query, key, value, return_aux=AuxRequest(lse=True))
    return (y * (extra.lse - sink[:, None]).sigmoid()[..., None]).to(y.dtype)


def _difference(attend, query, key, value, second_query, second_key):
    return attend(query, key, value) - SECOND_WEIGHT * attend(second_query, second_key, value)


_USUAL, _AHEAD_OF_FLEX = Sizes(), (1, "peer")
_GROUPED, _DECODING = Sizes(1, 32, 8), Sizes(32, 32, 8, queries=1)

ATTENTIONS = [
    *(_stock("plain", Sizes(depth=depth)) for depth in (64, 128)),
    *(_stock("causal", Sizes(depth=depth), causal=True) for depth in (64, 128)),
    *(_stock("grouped heads", replace(_GROUPED, depth=depth), causal=True) for depth in (64, 128)),
    _kind(
        "window",
        partial(kgen.ops.attention, causal=True, window=WINDOW),
        _USUAL,
        (0.75, "peer"),
        {"FlashAttention-2": _as_it_is(_flash_window)},
        keep=lambda b, h, i, j: (j <= i) & (i - j < WINDOW),
    ),
    _kind(
        "soft cap",
        partial(kgen.ops.attention, causal=True, softcap=CAP),
        _USUAL,
        (0.6, "peer"),
        score=lambda s, *_: CAP * (s / CAP).tanh(),
        keep=_causal,
    ),
    _stock("decoding", _DECODING, (1.05, "floor")),
    Attention(
        "paged decoding",
        _PAGED,
        _DECODING,
        (0.75, "floor"),
        partial(_gathered, partial(written_out, keep=_filled)),
        {"FlexAttention": _flex_paged},
        _paged_tensors,
    ),
    Attention(
        "packed sequences",
        _PACKED,
        Sizes(1, queries=16384, keys=16384),
        (0.75, "peer"),
        _exact_packed,
        {"FlashAttention-2": _flash_packed, "FlexAttention": _flex_packed},
        _packed_tensors,
    ),
    _kind(
        "ALiBi",
        _variant(
            "alibi", {"slope": "float32[h]"}, weight="softmax(dot - slope * (i - j), over=j, where=keep)"
        ),
        _USUAL,
        _AHEAD_OF_FLEX,
        make=_with(_slopes),
        score=lambda s, b, h, i, j, slope: s - slope[h] * (i - j),
        keep=_causal,
    ),
    _kind(
        "relative bias",
        _variant(
            "relative_bias",
            {"bias": "T[h, distance]"},
            weight="softmax(dot + bias.at(distance=i - j, outside='edge'), over=j, where=keep)",
        ),
        _USUAL,
        _AHEAD_OF_FLEX,
        make=_with(lambda sizes: [sizes.normal(sizes.heads, FARTHEST)]),
        score=_by_distance,
        keep=_causal,
    ),
    Attention(
        "sink",
        _variant(
            "sink",
            {"sink": "float32[h]"},
            weight="exp(dot - logaddexp(logsumexp(dot, over=j, where=keep), sink))",
        ),
        _USUAL,
        _AHEAD_OF_FLEX,
        lambda query, key, value, sink: written_out(query, key, value, keep=_causal, sink=sink),
        {"FlexAttention": partial(_flex, keep=_causal, finish=_flex_sink)},
        _with(lambda sizes: [sizes.normal(sizes.heads).float()]),
    ),
    _kind(
        "prefix",
        _variant(
            "prefix",
            {"prefix": "int32[b]"},
            keep="(j <= i) | (j < prefix)",
            weight="softmax(dot, over=j, where=keep)",
        ),
        _USUAL,
        _AHEAD_OF_FLEX,
        make=_with(_prefixes),
        keep=lambda b, h, i, j, prefix: (j <= i) | (j < prefix[b]),
    ),
    Attention(
        "two softmaxes",
        _variant(
            "difference",
            {"second_query": "T[b, h, i, d]", "second_key": "T[b, h, j, d]"},
            {"share": SECOND_WEIGHT},
            second="sum(second_query * second_key, over=d) / sqrt(size(d))",
            weight="softmax(dot, over=j, where=keep) - share * softmax(second, over=j, where=keep)",
        ),
        _USUAL,
        _AHEAD_OF_FLEX,
        partial(_difference, partial(written_out, keep=_causal)),
        {"FlexAttention": partial(_flex, keep=_causal, finish=_difference)},
        _with(lambda sizes: sizes.tensors()[:2]),
    ),
]
