"""These calls between them take every kernel variant and both sides of every template branch, and are right.

Add a line for a new one. To find it, run `python -m tests.find_calls reach OP`, with a stock op or one of OWN.
"""

from itertools import product

import pytest

import kgen
from kgen.verify.views import View
from tests.branches import watching
from tests.helpers import ROOT, STOCK, default_draws, formula, only_in_long_runs
from tests.named_calls import NamedCall, call
from tests.window_specs import WINDOWS

OWN = {
    "gated": formula("relu(sum(a * b, over=k)) * sum(a * c, over=k)", "T[m, n]", a="T[m, k]", b="T[n, k]", c="T[n, k]", types={"T": "floats"}),
    "binned_max": formula("max(x, over=n, into=v, at=index, empty=0)", "float32[v]", x="float32[n]", index="int16[n]", sizes={"v": 600}),
    "causal": formula("sum(a * b, over=k, where=(k <= m) & (k < length))", "T[m, n]", a="T[m, k]", b="T[k, n]", length="int8[]", types={"T": "floats"}),
    "causal_pair": formula("sum(a * b, over=k, where=k >= n) * sum(a * c, over=k, where=k >= n)", "float16[m, n]", a="float16[m, k]", b="float16[n, k]", c="float16[n, k]"),
    "grouped": formula("sum(x * w, over=(e, k), where=(start % 32 <= m) & (m < end % 128) & (owner % 3 != e) & (e != 1))", "float16[m, n]", x="float16[m, k]", w="float16[e, n, k]", start="int8[e]", end="int8[e]", owner="int8[m]"),
    "owned": formula("sum(x * w, over=(e, k), where=owner == e)", "float16[m, n]", x="float16[m, k]", w="float16[e, n, k]", owner="int8[m]"),
    "ranges": formula("sum(x * w, over=(e, k), where=(e * 40 + start % 8 <= m) & (m < e * 40 + 33))", "float16[m, n]", x="float16[m, k]", w="float16[e, n, k]", start="int8[e]"),
    "padded": formula("sum(x * g, over=(s, t), where=t < length % 32)", "float32[m, n]", x="float32[s, t, m]", g="float32[s, t, n]", length="int8[s]"),
    "picked": formula("sum(x * w.at(e=owner % 4, outside=0), over=k)", "float16[t, m, n]", x="float16[t, m, k]", w="float16[e, n, k]", owner="int8[t]"),
    "triangle": formula("where(n <= m - 64, sum(a * b, over=k), 0)", "float16[m, n]", a="float16[m, k]", b="float16[n, k]"),
    "binned_mean": formula("mean(x, over=n, into=v, at=index % (bins + 1))", "float32[m, v]", x="float32[m, n]", index="int16[m, n]", params={"bins": 6}, sizes={"v": "bins"}),
    "counts": formula("sum(x == v, over=n)", "int64[v]", x="uint8[n]", sizes={"v": 50}),
    "masked_mode": formula("argmode(x, over=k, where=x != 1)", "int64[i]", x="int16[i, k]"),
    "masked_order": formula("argmode(x, over=k, where=x != 1) + median(x, over=k, where=x != 1, empty=0)", "float64[i]", x="T[i, k]", types={"T": ["int16", "float32"]}),
    "masked_top": formula("argtop(x, over=k, into=j, where=x != 1)", "int64[i, j]", x="float16[i, k]", sizes={"j": 3}),
    "masked_nearest": formula("argtop(-sum(abs(a - b), over=k), over=n, into=j, where=n != m)", "int64[m, j]", a="float32[m, k]", b="float32[n, k]", sizes={"j": 3, "k": 66}),
    "min_plus": formula("min(a + b + k, over=k)", "float32[m, n]", a="float32[m, k]", b="float32[k, n]"),
    "neighbours": formula("top(-sum(abs(a - b), over=k), over=n, into=j)", "float32[m, j]", a="float32[m, k]", b="float32[n, k]", sizes={"j": 3}),
    "one_point": formula("x + 1", "float32[]", x="float32[]"),
    "put_rows": kgen.define("put_rows", inputs={"x": "float32[i, j]", "place": "int32[n]", "v": "float32[n, j]"}, outputs={"y": {"type": "float32[i, j]", "updates": "x"}}, compute={"y": "x.put(v, i=place % (size(i) + 1))"}),
    "quantize_rows": kgen.load(ROOT / "examples/quantize_rows.toml"),
    "quantized_linear": kgen.load(ROOT / "examples/quantized_linear.toml"),
    "scores": kgen.define("scores", inputs={"a": "float16[m, k]", "b": "float16[n, k]"}, outputs={"z": "float32[m, n]", "total": "float32[m]"}, compute={"z": "sum(a * b, over=k)", "total": "sum(z, over=n)"}),
    "shifted_scores": formula("sum(a * b, over=k) - max(sum(a * b, over=k), over=n)", "float32[m, n]", a="float16[m, k]", b="float16[n, k]"),
    "two_ways": kgen.define("two_ways", inputs={"x": "float32[n, k]"}, outputs={"y": "float32[n, k]", "total": "float32[k]"}, compute={"y": "x - mean(x, over=k)", "total": "sum(x * x, over=n)"}),
    "margins": kgen.define("margins", inputs={"x": "float32[n, k]"}, outputs={"rows": "float32[n]", "columns": "float32[k]"}, compute={"rows": "max(x, over=k)", "columns": "var(x, over=n)"}),
    "column_sums": kgen.define("column_sums", inputs={"x": "float32[n, k]"}, outputs={"y": "float32[n, k]", "total": "float32[k]"}, compute={"y": "abs(x)", "total": "sum(x, over=n)"}),
    "segments": formula("sum(x, over=e, where=9 * start <= e < 9 * start.at(i=i + 1, outside=99))", "float32[i, d]", x="float32[e, d]", start="int32[i]"),
    "segment_totals": formula("sum(x, over=(d, e), where=9 * start <= e < 9 * start.at(i=i + 1, outside=99))", "float32[i]", x="float32[d, e]", start="int32[i]"),
    "padded_sum": formula("sum(x * 2, over=k, where=9 * start <= k < 90 * start.at(i=i + 1, outside=99))", "float32[i]", x="float32[i, k]", start="int32[i]"),
    "causal_softmax": formula("softmax(where(k > 9 * i, -inf, x), over=k)", "float32[i, k]", x="float32[i, k]"),
    "added_segments": formula("base + sum(x.at(e=order, outside=0), over=k, where=9 * start <= k < 9 * start.at(i=i + 1, outside=99))", "float32[i, d]", x="float32[e, d]", order="int32[k]", start="int32[i]", base="float32[i, d]"),
    "padded_top": formula("argtop(x, over=k, into=j, where=start <= k < 30 * start)", "int64[i, j]", x="float32[i, k]", start="int32[i]", sizes={"j": 3}),
    "earlier_nearest": formula("argmin(abs(a - b), over=n, where=2 * m - 90 < n < 2 * m)", "int64[m]", a="float32[m]", b="float32[n]"),
    "later_neighbours": formula("argtop(-abs(a - b), over=n, into=j, where=n > 3 * m)", "int64[m, j]", a="float32[m]", b="float32[n]", sizes={"j": 3}),
    "spreads": formula("var(a - b, over=k)", "float32[m, n]", a="float32[m, k]", b="float32[k, n]"),
    "two_channels": formula("x - max(x, over=k)", "float32[k, c]", x="float32[k, c]", sizes={"c": 2}),
    "window": formula("sum(x.at(i=i + r - 1, outside=0) * x.at(j=j + 1, outside=1), over=r)", "float32[i, j]", x="float32[i, j]", sizes={"r": 3}),
    **WINDOWS,
}  # fmt: skip
OPS = {name: getattr(kgen.ops, name) for name in STOCK} | OWN

CALLS = [
    call("sum", x="uint32[2, 1, 4096]", views={"x": View(padded=2, gap=3)}, schedule={"threads": 32, "combine": "two_pass"}),
    call("sum", x="uint8[240, 48]", axis=-2, views={"x": View(offset=1)}),
    call("sum", x="float16[48, 32]", axis=1, target={"index_limit": 0}),
    call("sum", x="int32[1025, 3]", axis=1, views={"x": View(offset=1)}, target={"max_blocks": 2, "max_cluster": 2}),
    call("sum", x="float32[2, 9, 24, 17]", schedule={"combine": "atomic"}),
    call("sum", x="int16[513, 10]", axis=-1),
    call("sum", x="uint16[191, 19]", axis=-1, views={"x": View(broadcast=(0,))}),
    call("sum", x="uint32[1, 1020]", views={"x": View(broadcast=(1,))}, target={"small_points": 0}, real=True),
    call("sum", x="bfloat16[9]"),
    call("sum", x="float64[16, 7, 3]", target={"tuned": False}, real=True),
    call("sum", x="int8[100, 9]", axis=0, real=True),
    call("sum", x="float16[3056, 2]", axis=0),
    call("min_max", image="uint64[1, 2, 32, 5]", mask="uint8[1, 1, 1, 1]"),
    call("softmax", x="float32[32, 240]", axis=(1, -2), schedule={"threads": 128}),
    call("softmax", x="float32[496, 16]", axis=0, views={"x": View(order=(1, 0))}, target={"shared_bytes": 4096}),
    call("softmax", x="float16[752]"),
    call("softmax", x="float16[17, 132]", axis=(1, -2), target={"batched_registers": 8}),
    call("softmax", x="float32[1, 1025, 4, 2]", axis=1, schedule={"threads": 128}),
    call("layer_norm", x="float32[47, 33]", outs={"y": View(order=(1, 0), padded=1, gap=3, offset=2)}, target={"held_threads": 64}),
    call("to_tensor", image="float64[9, 16, 11]", schedule={"tile": {"w": 4}}),
    call("transpose", x="uint8[13, 39]"),
    call("transpose", x="uint32[301, 39]", views={"x": View(padded=1, gap=1)}),
    call("transpose", x="uint16[2, 701, 3]"),
    call("transpose", x="uint32[12, 40]"),
    call("top_k", x="float32[9, 40]", count=3),
    call(OWN["masked_top"], x="float16[9, 37]"),
    call("mode", x="int8[255, 12]", axis=(1, 0)),
    call("mode", x="int16[1, 7]"),
    call("mode", x="float16[2048]"),
    call("mode", x="bool[1, 16, 52]"),
    call("mode", x="uint8[1, 770]", real=True),
    call("median", x="int16[1, 7]"),
    call("sort", x="int16[2049]"),
    call("sort", x="bool[1, 16, 7]"),
    call("median", x="uint8[700]", target={"multiprocessors": 8}),
    call("sort", x="float64[2, 900]"),
    call(OWN["binned_max"], x="float32[900]", index="int16[900]", target={"grouping_loss": 1e9}),
    call(OWN["binned_max"], x="float32[90]", index="int16[90]", target={"grouping_loss": 1e9}, cpu=True),
    call("top_k", x="uint16[1, 6144]"),
    call("top_k", x="bfloat16[28, 8, 17]", axis=(0, 2)),
    call("cumsum", x="uint8[1, 770]", real=True),
    call("cumsum", x="uint16[1024, 4]", axis=(0, 1)),
    call("cumsum", x="bool[1, 16, 7]"),
    call("cumsum", x="float32[16, 32]"),
    call("cumsum", x="float32[50, 12]", axis=0),
    call("cumsum", x="float32[1100, 20]", axis=0),
    call("softmax", x="float32[250, 44]", axis=0, target={"held_threads": 64, "held_elements": 8}),
    call("softmax", x="float32[128, 20]", axis=0, target={"held_threads": 64}),
    call("cumsum", x="float32[300, 3]", axis=0),
    call("sum", x="uint8[300, 61]", axis=0),
    call(OWN["column_sums"], x="float32[700, 32]", target={"held_threads": 32, "max_cluster": 1, "tile_prefetch_bytes": 2**20}),
    call("var", x="float32[9, 200]", axis=1),
    call(OWN["two_ways"], x="float32[100, 16]"),
    call(OWN["two_ways"], x="float32[40, 203]"),
    call(OWN["margins"], x="float32[64, 300]", target={"held_threads": 32}),
    call("matmul", a="int8[67, 67]", b="int8[67, 12]", target={"small_points": 0}, real=True),
    call("matmul", a="int8[2, 32, 5]", b="int8[2, 5, 67]", bias="int32[2, 32, 67]", target={"engines": ("warpgroups",)}),
    call("matmul", a="bfloat16[2, 16]", b="bfloat16[16, 80]", target={"engines": ("warpgroups",)}),
    call("matmul", a="int64[16, 129]", b="int64[129, 2]"),
    call("matmul", a="float32[3, 2, 5]", b="float32[3, 5, 129]", target={"engines": ("warps",)}),
    call("matmul", a="float16[2, 5, 80]", b="float16[2, 80, 80]", schedule={"tile": {"m": 128, "k": 256, "n": 128}}, target={"engines": ("warpgroups",)}),
    call("matmul", a="float32[3, 2, 5, 12]", b="float32[3, 2, 12, 33]", views={"a": View(broadcast=(0,))}, target={"engines": ("warpgroups",)}),
    call("matmul", a="bfloat16[3, 16, 72]", b="bfloat16[3, 72, 2]", schedule={"tile": {"n": 256}}),
    call("matmul", a="bfloat16[3, 2, 16]", b="bfloat16[3, 16, 16]"),
    call("matmul", a="float64[72, 16]", b="float64[16, 24]"),
    call("matmul", a="float32[72, 20]", b="float32[20, 80]", target={"engines": ("warpgroups",)}),
    call(OWN["gated"], a="float16[12, 16]", b="float16[80, 16]", c="float16[80, 16]", target={"engines": ("warpgroups",)}),
    call(OWN["scores"], a="float16[12, 16]", b="float16[700, 16]", target={"engines": ("warpgroups",)}),
    call(OWN["scores"], a="float16[12, 16]", b="float16[700, 16]", target={"engines": ("lanes",), "multiprocessors": 8}),
    call(OWN["scores"], a="float16[33, 33]", b="float16[80, 33]", schedule={"tile": {"k": 16, "n": 32}}, target={"small_points": 0}, real=True),
    call(OWN["scores"], a="float16[12, 18]", b="float16[136, 18]", schedule={"vector": 1, "tile": {"m": 256, "k": 256}}, target={"engines": ("lanes",)}),
    call(OWN["shifted_scores"], a="float16[12, 16]", b="float16[32, 16]", target={"engines": ("warps",)}),
    call("conv2d", x="uint8[2, 2, 2, 5]", filter="uint8[2, 2, 5, 5]", pad=(5, 5)),
    call("conv2d", x="float16[1, 2, 18, 16]", filter="float16[2, 2, 16, 2]", target={"engines": ("warpgroups",)}),
    call("conv2d", x="bfloat16[2, 5, 1, 2]", filter="bfloat16[2, 5, 2, 32]", pad=(2, 3)),
    call(OWN["causal"], a="float16[136, 80]", b="float16[80, 64]", length="int8[]", target={"engines": ("warpgroups",)}),
    call(OWN["causal"], a="float32[20, 4000]", b="float32[4000, 8]", length="int8[]", target={"engines": ("warpgroups",), "multiprocessors": 16}),
    call(OWN["causal_pair"], a="float16[16, 80]", b="float16[64, 80]", c="float16[64, 80]", target={"engines": ("warpgroups",)}),
    call(OWN["grouped"], x="float16[72, 16]", w="float16[5, 16, 16]", start="int8[5]", end="int8[5]", owner="int8[72]", target={"engines": ("warpgroups",)}),
    call(OWN["owned"], x="float16[136, 128]", w="float16[3, 64, 128]", owner="int8[136]", schedule={"tile": {"m": 64, "n": 128}}, target={"engines": ("warpgroups",)}),
    call(OWN["ranges"], x="float16[136, 64]", w="float16[3, 128, 64]", start="int8[3]", schedule={"tile": {"m": 64, "n": 128}}, target={"engines": ("warpgroups",)}),
    call(OWN["padded"], x="float32[150, 24, 4]", g="float32[150, 24, 4]", length="int8[150]", target={"engines": ("warps",), "multiprocessors": 8}),
    call(OWN["picked"], x="float16[5, 8, 16]", w="float16[3, 16, 16]", owner="int8[5]", target={"engines": ("warpgroups",)}),
    call(OWN["triangle"], a="float16[136, 16]", b="float16[72, 16]", schedule={"tile": {"m": 64, "n": 64}}, target={"engines": ("warpgroups",)}),
    call(OWN["masked_order"], x="int16[5, 96]"),
    call(OWN["masked_order"], x="int16[1, 514]"),
    call(OWN["masked_order"], x="float32[3, 764]"),
    call(OWN["masked_top"], x="float16[4, 519]"),
    call(OWN["masked_mode"], x="int16[4, 519]"),
    call(OWN["quantize_rows"], x="float64[6151]", schedule={"threads": 128}),
    call("nearest", points="float32[500, 8]", centres="float32[9, 8]"),
    call("nearest", points="int16[4, 70]", centres="int16[150, 70]"),
    call(OWN["spreads"], a="float32[40, 16]", b="float32[16, 40]"),
    call(OWN["min_plus"], a="float32[5, 130]", b="float32[130, 6]"),
    call(OWN["neighbours"], a="float32[9, 3]", b="float32[70, 3]"),
    call(OWN["masked_nearest"], a="float32[5, 66]", b="float32[70, 66]"),
    call(OWN["put_rows"], x="float32[9, 16]", place="int32[90]", v="float32[90, 16]"),
    call(OWN["put_rows"], x="float32[20, 4]", place="int32[100]", v="float32[100, 4]"),
    call(OWN["put_rows"], x="float32[900, 1]", place="int32[100]", v="float32[100, 1]"),
    call(OWN["put_rows"], x="float32[9, 3]", place="int32[20]", v="float32[20, 3]", cpu=True),
    call(OWN["blur"], x="float32[9, 24]", taps="float32[5]", target={"staging_cost": 1000, "patch_registers": 256}),
    call(OWN["blur"], x="uint8[12, 37]", taps="float32[7]", target={"staging_cost": 0, "narrow_window": 2}),
    call(OWN["blur"], x="float16[5, 3]", taps="float32[7]", views={"x": View(order=(1, 0))}, target={"index_limit": 0, "window_reuse": 1}),
    call(OWN["opening"], x="uint8[20, 64]", target={"staging_cost": 0}),
    call(OWN["harris"], x="float32[10, 22]"),
    call(OWN["despeckle"], x="uint8[7, 21, 3]"),
    call(OWN["mixed_borders"], x="int16[2, 9, 19]", views={"x": View(reverse=(2,))}, outs={"y": View(padded=1, gap=1)}),
    call(OWN["filter"], x="float32[12, 16]", k="float32[5, 5]", target={"narrow_window": 2, "unrolled_window": 5}),
    call(OWN["filter"], x="float32[6, 32]", k="float32[3, 3]", outs={"y": View(order=(1, 0), padded=1, gap=1, reverse=(0,))}),
    call(OWN["despeckle"], x="uint8[6, 32, 1]", outs={"y": View(offset=1)}),
    call(OWN["pool"], x="float16[2, 9, 32]"),
    call(OWN["chain"], x="float32[50, 140]", schedule={"threads": 32}, target={"stencil_bytes": 4096, "block_shared_bytes": 8192}),
    call("sum", x="float16[3, 3, 71]", cpu=True),
    call("sum", x="uint16[8, 2, 12]", axis=(0, -2), cpu=True),
    call("softmax", x="float16[752]", cpu=True),
    call("softmax", x="float16[12, 12, 17, 3]", views={"x": View(order=(1, 2, 3, 0))}, target={"small_points": 0}, real=True, cpu=True),
    call("softmax", x="float32[2]", cpu=True),
    call("mode", x="int16[1, 7]", cpu=True),
    call("median", x="int16[1, 7]", cpu=True),
    call("top_k", x="float32[199]", cpu=True),
    call("cumsum", x="bool[1, 16, 7]", cpu=True),
    call("cumsum", x="float32[16, 32]", cpu=True),
    call("to_tensor", image="uint16[3, 28, 2, 48]", cpu=True),
    call(OWN["masked_order"], x="int16[5, 96]", cpu=True),
    call(OWN["segments"], x="float32[300, 12]", start="int32[20]"),
    call(OWN["padded_sum"], x="float32[20, 1501]", start="int32[20]"),
    call(OWN["causal_softmax"], x="float32[30, 300]"),
    call(OWN["added_segments"], x="float32[30, 8]", order="int32[300]", start="int32[20]", base="float32[20, 8]"),
    call(OWN["padded_top"], x="float32[20, 60]", start="int32[20]"),
    call(OWN["padded_top"], x="float32[4, 2000]", start="int32[4]"),
    call(OWN["earlier_nearest"], a="float32[100]", b="float32[200]"),
    call(OWN["later_neighbours"], a="float32[70]", b="float32[200]"),
    call(OWN["segments"], x="float32[300, 5]", start="int32[20]"),
    call(OWN["segments"], x="float32[300, 256]", start="int32[20]", target={"arch": 80}),
    call(OWN["segments"], x="float32[30, 1]", start="int32[20]", target={"ragged_batches": 99}),
    call(OWN["segment_totals"], x="float32[3, 300]", start="int32[20]"),
    call(OWN["segments"], x="float32[300, 12]", start="int32[20]", cpu=True),
    call(OWN["segment_totals"], x="float32[3, 300]", start="int32[20]", cpu=True),
    call(OWN["binned_mean"], x="float32[2, 701]", index="int16[2, 701]"),
    call(OWN["binned_mean"], x="float32[1, 1300]", index="int16[1, 1300]", bins=300),
    call(OWN["binned_mean"], x="float32[1, 900]", index="int16[1, 900]", bins=300, target={"tally_slices": 1}, schedule={"vector": 1, "combine": "atomic"}),
    call(OWN["counts"], x="uint8[3001]", views={"x": View(offset=1)}),
    call(OWN["counts"], x="uint8[90]", target={"small_points": 999}),
    call(OWN["binned_mean"], x="float32[2, 701]", index="int16[2, 701]", bins=40, cpu=True),
    call(OWN["counts"], x="uint8[1]", target={"tally_loss": 1e9}, cpu=True),
]  # fmt: skip


def unreached(calls):
    with watching() as (everything, reached):
        return sorted(everything.symmetric_difference(set().union(*map(reached, calls))))


def test_every_variant_and_template_branch_is_reached():
    assert unreached(CALLS) == []


@pytest.mark.parametrize("named", CALLS, ids=lambda named: f"{named.op.name}({named.arguments_text()})")
def test_it_is_right(named):
    assert named.problem() is None


@only_in_long_runs
def test_default_checks_reach_as_much():
    calls = (
        NamedCall(op, trial, device == "cpu")
        for op, device in product(OPS.values(), ("emulator", "cpu"))
        for trial, _ in default_draws(op, device)
    )
    assert unreached(calls) == []
