"""Plants realistic bugs in generated CUDA. The default check must catch each one, in the emulator."""

import re

import pytest

import kgen
from kgen.target import Target
from kgen.verify.check import EXAMPLES, Checker
from kgen.verify.devices import Device
from tests.helpers import default_draws, shares_draws

HALF = "[&](float x) { return x != x ? x : widen_float16(round_to_float16_pair(x, 0)); }"

# The op, a pattern in its CUDA, and what replaces it.
BUGS = {
    "a dropped tail": ("sum", r"if \(first < \w+\) \{", "if (false) {"),
    "dropped edges in a reduction": ("sum", r"item < \w*edges;", "false;"),
    "dropped edges in a map": ("to_tensor", r"edge < \w+_edges;", "false;"),
    "a head that is not skipped": ("sum", r"= head \+ item", "= item"),
    "an edge counted twice": ("sum", r"edge < head \?", "edge <= head ?"),
    "<= for < in a loop": ("sum", r"TEAM < (\w+); first", r"TEAM <= \1; first"),
    "< for <= at the end of a map": ("to_tensor", r"if \(item >= (\w+)\)", r"if (item > \1)"),
    "a tile that ignores its edge": ("transpose", r"if \((\w+) >= (\w+_size) \|\|", r"if (\1 > \2 ||"),
    "a tile that is not turned": ("transpose", r"_tile\[across( \+ v)?\]\[down\]", r"_tile[down][across\1]"),
    "a missing barrier in a tile": ("transpose", r"__syncthreads\(\);", ""),
    "a missing barrier in a block": ("sum", r"(warp_states\[warp\] = state;)\s+__syncthreads\(\);", r"\1"),
    "a missing barrier in a tree": ("sum", r"(first\[apart\]\);\s+\})\s+__syncthreads\(\);", r"\1"),
    "a missing barrier before the counter": ("sum", r"(bool& is_last\) \{)\s+__syncthreads\(\);", r"\1"),
    "a missing fence": ("sum", r"__threadfence\(\);(\s+is_last)", r"\1"),
    "a counter that is not reset": ("sum", r"atomicInc\(counter, blocks - 1\)", "atomicAdd(counter, 1u)"),
    "a block that leaves its cluster early": ("softmax", r"\n  cluster_leave\(\);", ""),
    "a barrier that some threads skip": ("sum", r"const uint\d+ step = live", r"if (!live) return; \g<0>"),
    "a team past the end that stores": ("sum", r" && live\)", ")"),
    "a shuffle round too few": ("sum", r"distance > 0", "distance > 1"),
    "a partial state left out": ("sum", r"first = member; first", "first = member + 1; first"),
    "a result that is not shared": ("softmax", r"return EVERYONE \? share_in_warp\(state, 32\) : state;", "return state;"),
    "a finite identity": ("min", r"\{(INFINITY|double\(INFINITY\))\}", "{3.4028235e38f}"),
    "zero as the identity of max": ("max", r"\{-(128|32768)\}", "{0}"),
    "a max that drops NaN": ("max", r"= maximum\(", "= max("),
    "the last tie in a thread": ("argmax", r"better = (\(?!\([^;]*?) <= ", r"better = \1 < "),
    "the last tie between threads": ("argmax", r"rhs\.index < lhs\.index", "rhs.index > lhs.index"),
    "the last NaN": ("argmax", r" & !isnan\(state[^)]*\)", ""),
    "an index without its lane": ("argmax", r"\? k \+ v :", "? k :"),
    "a float16 accumulator": ("sum", r"([\w.\[\] *+]*total\w*) \+= (to_float\([^;]*);", rf"\1 = ({HALF})(\1 + \2);"),
    "a 32-bit accumulator": ("sum", r"int64 (total\w*) = 0LL;", r"int \1 = 0;"),
    "products in TF32": ("nearest", r"fmaf\((\w+), \1,", r"fmaf(__uint_as_float(__float_as_uint(\1) & ~0x3ffffu), \1,"),
    "a reciprocal for a division": ("to_tensor", r"return fmaf\(fmaf\(-guess.*", "return guess;"),
    "a reciprocal for a float division": ("to_tensor", r"divide\((.*), 255\.0f\)", r"\1 * (1 / 255.0f)"),
    "a 32-bit offset": ("sum", r"\bint64 (\w+_stride)", r"int \1"),
    "a 32-bit product": ("transpose", r"\bx\[([^;]*)\](\)?;)", r"x[int(\1)]\2"),
    "a stride taken for the length": ("sum", r"\* x_batch_stride", "* (x_batch_stride / 2 * 2)"),
    "an assumed alignment": ("sum", r"head = points_to_alignment[^;]*;", "head = 0;"),
    "a sign that is lost": ("sum", r"int8 = signed char", "int8 = unsigned char"),
    "a truncating bfloat16 store": ("softmax", r"return round_to_bfloat16_pair\(low, high\);", "return __float_as_uint(low) >> 16 | __float_as_uint(high) >> 16 << 16;"),
    "flushed subnormals": ("sum", r"return bit_cast<T>\(word\);", "return bit_cast<T>(T(0.5) != T(0) && !(word & 0x7f800000) ? 0 : word);"),
    "an ignored mask": ("channel_sum", r"(total\w*) = [^;?]*\? ([^;]*) : \1;", r"\1 = \2;"),
    "a softmax that does not shift": ("softmax", r"(expf?\([^;]*) - [\w.\[\] *+]+\);", r"\1);"),
    "a variance without the gap between parts": ("var", r"both \? gap \* shift", "both ? 0 * shift"),
    "a label one past the end": ("cross_entropy", r" < (int64\()?size_k", r" <= \1size_k"),
    "an overlapping pack stored twice": ("sum", r"if \(\w+ \+ v < fresh\) continue;", ""),
    "an unstable sort": ("top_k", r"uint32\(index\) << 1", "uint32(index ^ 1) << 1"),
    "a first bar of zero": ("top_k", r"auto bar_value = Keys::bound", "auto bar_value = Keys::value"),
    "a sort with a missing barrier": ("sort", r"(= keys\[e\];)\s+__syncthreads\(\);", r"\1"),
    "the largest of tied modes": ("mode", r"HALF \| \(LOW - (\w+)\)", r"HALF | (LOW - (\1 ^ 1))"),
    "a scan that forgets a level of tiles": ("cumsum", r"count > 1; cells", "count > 32; cells"),
    "a product that ignores its last terms": ("matmul", r"first_term \+ DEPTH - 1\) / DEPTH", "first_term) / DEPTH"),
    "tiles that are not waited for": ("matmul", r"await_phase\(shared.filled\[ring.slot\], ring.lap\);", ""),
    "tiles that are overwritten in use": ("matmul", r"await_phase\(shared.emptied\[ring.slot\], ring.lap \^ 1\);", ""),
    "earlier kernels that are not waited for": ("matmul", r"\n  await_earlier_kernels\(\);", ""),
    "a piece read before it is written": ("matmul", r"(\(own\);)\s+__syncwarp\(\);", r"\1"),
    "floats in two parts": ("matmul", r"multiply_in_warp\w*\(partial, shared.lhs\[[\w.]+\]\[(1)\], shared.rhs\[[\w.]+\]\[1\][^;]*;", ""),
    "infinities left to the tensor cores": ("matmul", r"__ballot_sync\(0xffffffff, !trusted\)", "false"),
    "padding that is read": ("conv2d", r" >= 0\)", " >= -1)"),
    "windows that are read one tap on": ("conv2d", r"(copy_windows<\w+>\([^;]*)\);", r"\1 + 1);"),
    "a last tile that stays held": ("matmul", r"while \(strips_stored < STRIPS\) store_strip\(\);", ""),
    "a strip read before it is written": ("matmul", r"(strips_stored\);)\s+__syncwarp\(\);", r"\1"),
    "a launch that starts from block 0": ("to_tensor", r"first_block \+ ", ""),
}  # fmt: skip


@shares_draws
@pytest.mark.parametrize("bug", BUGS)
def test_the_default_check_catches(bug):
    name, pattern, replacement = BUGS[bug]
    device = Device("emulator", Target(), edit=lambda source: re.sub(pattern, replacement, source))
    op = getattr(kgen.ops, name)
    checker = Checker(op.spec, device, shrinks=False)
    checker.choose = lambda *_: default_draws(op, "emulator")
    with pytest.raises(kgen.Mismatch, match="To see it again"):
        checker.run(EXAMPLES, seed=0)
