"""Each pass and the partition, by the programs that they print."""

import re
from dataclasses import replace

import pytest

import kgen
from kgen.call import resolve
from kgen.dtypes import FLOAT32, INT64
from kgen.ir.nodes import Apply, Reduce, constant, is_call
from kgen.ir.printer import show
from kgen.ir.validity import violations
from kgen.passes.canonical import canonical
from kgen.passes.contractions import normalise_contractions
from kgen.passes.large_boxes import split_large_boxes
from kgen.passes.masks import gather_masks
from kgen.passes.means import means_to_sums
from kgen.passes.multiply_adds import fuse_multiply_adds
from kgen.passes.partition import partition
from kgen.passes.sequence import optimised
from kgen.passes.short_axes import unroll_short_axes
from kgen.passes.single_terms import read_single_terms
from kgen.planning import Request
from kgen.target import CPU, Target
from tests.helpers import array

INPUTS = {
    "a": "bfloat16[m, k]", "b": "bfloat16[k, n]", "c": "bfloat16[m, k]", "d": "bfloat16[k, n]", "e": "bfloat16[n, o]",
    "g": "bfloat16[k]", "u": "float32[m]", "v": "bfloat16[n]", "keep": "bool[k]", "x": "float32[m, k]",
    "p": "int8[m, k]", "q": "int8[k, n]", "w": "uint8[m, k]", "z": "float32[m, k, part]",
}  # fmt: skip
LENGTHS = {"m": 4096, "k": 4096, "n": 4096, "o": 4096, "part": 2}


def request(outputs, target=None, **lengths):
    """`outputs` has lines like `y[m, n] = EXPRESSION`, or `t = EXPRESSION` for a temporary."""
    lines = [re.fullmatch(r"(\w+)(\[.*?\])? = (.*)", line).groups() for line in outputs.split("; ")]
    inputs = {name: form for name, form in INPUTS.items() if re.search(rf"\b{name}\b", outputs)}
    op = kgen.define(
        "formula",
        inputs=inputs,
        outputs={name: f"float32{axes}" for name, axes, _ in lines if axes},
        compute={name: text for name, _, text in lines},
        params={"s": 2.0},
    )
    forms = (form.rstrip("]").split("[") for form in inputs.values())
    arrays = [
        array(dtype, *((LENGTHS | lengths)[axis] for axis in axes.split(", "))) for dtype, axes in forms
    ]
    return Request.of(resolve(op.spec, tuple(arrays), {}), target or Target())


def text_of(program):
    assert violations(program) == []
    return re.sub(r": float32\[", "[", show(program)).replace("\n", "; ")


def after(run, outputs, **lengths):
    call = request(outputs, **lengths)
    return text_of(run(call.program, call.costs)).partition(" = ")[2]


def kernels(outputs, target=None, **lengths):
    call = request(outputs, target, **lengths)
    groups = partition(optimised(call.program, call.costs), call.costs)
    return [f"{' '.join(group.parallel)} / {' '.join(group.row)}: {text_of(group)}" for group in groups]


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        ("2 * x + u", "x * 2.0 + u"),
        ("where(not 0 < x, u, -x + u)", "where(x > 0.0, u - x, u)"),
        ("x - -u", "x + u"),
        ("keep and (u > 0 and x > 1)", "x > 1.0 and u > 0.0 and keep"),
        ("x + sum(x, over=(k, m))", "x + sum(x, over=(m, k))"),
        # Brackets round, and an index over several axes counts them in the order given.
        ("x + (u + x * x)", "x * x + u + x"),
        ("x * argmax(x, over=(k, m))", "x * float32(argmax(x, over=(k, m)))"),
    ],
)
def test_canonical(before, expected):
    assert after(canonical, f"y[m, k] = {before}") == expected


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        ("mean(x, over=k)", "sum(x, over=k) / float32(size(k))"),
        ("mean(w, over=k)", "float32(sum(w, over=k)) / float32(size(k))"),
        ("mean(w << 50, over=k)", "sum(float32(w << 50), over=k) / float32(size(k))"),
        ("mean(x, over=k, where=keep)", "sum(x, over=k, where=keep) / float32(sum(1, over=k, where=keep))"),
    ],
)
def test_means(before, expected):
    assert after(means_to_sums, f"y[m] = {before}") == expected


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        ("sum(where(keep, x, 0), over=k)", "sum(x, over=k, where=keep)"),
        ("sum(where(keep, 0, x), over=k)", "sum(x, over=k, where=not keep)"),
        ("sum(keep * x, over=k, where=x > 0)", "sum(x, over=k, where=x > 0.0 and keep)"),
        ("max(x, over=k, where=keep, empty=-inf)", "max(where(keep, x, -inf), over=k)"),
        ("max(x, over=k, where=keep, empty=0)", "max(x, over=k, where=keep, empty=0.0)"),
    ],
)
def test_masks(before, expected):
    assert after(gather_masks, f"y[m] = {before}") == expected


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        ("sum(a * b, over=k)", "dot(a, b, over=k)"),
        ("sum(b * (0.5 * a), over=k)", "dot(a, b, over=k) * 0.5"),
        ("sum(-a * u * b / s, over=k)", "-(dot(a, b, over=k) * u / float32(s))"),
        ("sum(a * b * g, over=k)", "dot(a * g, b, over=k)"),
        ("sum(x * b * g, over=k)", "dot(x * g, b, over=k)"),
        ("sum(a * b / g, over=k)", "dot(a / g, b, over=k)"),
        ("sum((a * b - c * d) * 2, over=k)", "dot(a, b, over=k) * 2.0 - dot(c, d, over=k) * 2.0"),
        ("sum(p * 0.5 * q, over=k)", "float32(dot(p, q, over=k)) * 0.5"),
        ("sum(u * g * b, over=k)", "dot(b, g, over=k) * u"),
        ("sum(keep * a * b, over=k)", "dot(where(keep, a, 0.0), b, over=k)"),
        ("sum(a * b, over=k, where=keep)", "dot(where(keep, a, 0.0), where(keep, b, 0.0), over=k)"),
        ("sum(a * b, over=k, where=m <= n)", "where(m <= n, dot(a, b, over=k), 0.0)"),
        (
            "sum(a * b * u, over=k, where=k != m)",
            "k != m; y[m, n] = where(any(%1, over=k), dot(a, b, over=k, where=%1) * u, 0.0)",
        ),
        ("sum(a * b * u, over=k, where=k < m)", "where(0 < m, dot(a, b, over=k, where=k < m) * u, 0.0)"),
        ("sum((k <= m) * a * b * u, over=k)", "dot(a, b, over=k, where=k <= m) * u"),
        ("sum(a * b, over=k, where=k < 7)", "dot(a, b, over=k, where=k < 7)"),
        # None of these may change its rounding.
        ("sum(square(a - b), over=k)", "a - b; y[m, n] = sum(%1 * %1, over=k)"),
        ("sum(a / b, over=k)", "sum(a / b, over=k)"),
        ("sum(bfloat16(a * s) * b, over=k)", "dot(bfloat16(a * float32(s)), b, over=k)"),
        ("sum(x * s, over=k) * v", "sum(x * float32(s), over=k) * v"),
    ],
)
def test_contractions(before, expected):
    assert after(normalise_contractions, f"y[m, n] = {before}") == expected


@pytest.mark.parametrize("before", ["sum(a * b * e, over=(k, n))", "sum(sum(a * b, over=k) * e, over=n)"])
def test_a_chain_is_contracted_in_its_cheapest_order(before):
    assert after(normalise_contractions, f"y[m, o] = {before}", m=64) == "dot(dot(a, b, over=k), e, over=n)"
    assert after(normalise_contractions, f"y[m, o] = {before}", o=64) == "dot(dot(b, e, over=n), a, over=k)"


def test_a_product_that_is_needed_anyway_is_not_taken_apart():
    call = request("t[m, n] = sum(a * b, over=k) * u; y[m, o] = sum(t * e, over=n)", o=64)
    assert text_of(normalise_contractions(call.program, call.costs)).count("dot(") == 2


def test_short_axes():
    found = after(unroll_short_axes, "y[m, part] = sum(z, over=k) / sum(z, over=(k, part))")
    assert found == "sum(z, over=k) / sum(z.at(part=0) + z.at(part=1), over=k)"


def test_multiply_adds():
    assert after(fuse_multiply_adds, "y[m] = sum(a * c, over=k) - u * u") == "fma(-u, u, dot(a, c, over=k))"
    assert "fma" not in after(fuse_multiply_adds, "t = x * u; y[m, k] = (t + 1) * t")


def test_a_product_that_the_spec_rounds_is_not_fused_once_its_other_use_is_gone():
    assert "fma" not in after(optimised, "t = x * u; y[m, k] = t + 1; r[m, n] = sum(t * b, over=k)")


PARTITIONS = {
    "a factor that moved out is worked out once": (
        "y[m, n] = sum(a * rsqrt(sum(a * a, over=k)) * b, over=k)",
        ["m / k: stored#1[m] = rsqrt(dot(a, a, over=k))", "m n / k: y[m, n] = dot(a, b, over=k) * stored#1"],
    ),
    "a narrow factor is stored": (
        "y[m, n] = sum(bfloat16(silu(a)) * b, over=k)",
        [
            "m k / : stored#1: bfloat16[m, k] = bfloat16(silu(a))",
            "m n / k: y[m, n] = dot(stored#1, b, over=k)",
        ],
    ),
    "sibling products share a kernel": (
        "y[m, n] = silu(sum(a * b, over=k)) * sum(a * d, over=k)",
        ["m n / k: y[m, n] = silu(dot(a, b, over=k)) * dot(a, d, over=k)"],
    ),
    "a product that is reduced is not stored": (
        "y[m] = max(sum(a * b, over=k), over=n)",
        ["m / n: y[m] = max(dot(a, b, over=k), over=n)"],
    ),
    "a product's epilogue comes before its store": (
        "y[m, o] = sum(bfloat16(relu(sum(a * b, over=k))) * e, over=n)",
        [
            "m n / k: stored#1: bfloat16[m, n] = bfloat16(maximum(dot(a, b, over=k), 0.0))",
            "m o / n: y[m, o] = dot(stored#1, e, over=n)",
        ],
    ),
    "an output is read in place of a temporary": (
        "y[m, n] = relu(sum(a * b, over=k)); r[m, n] = cumsum(y, over=n)",
        ["m n / k: y[m, n] = maximum(dot(a, b, over=k), 0.0)", "m / n: r[m, n] = scan_sum(y, over=n)"],
    ),
    "a product is written and reduced at once": (
        "y[m, n] = sum(a * b, over=k); r[m] = sum(y, over=n)",
        ["m / n: %1 = dot(a, b, over=k); y[m, n] = %1; r[m] = sum(%1, over=n)"],
    ),
    "rows and columns share a pass": (
        "r[m] = sum(x, over=k); y[k] = max(x, over=m)",
        ["m / k: r[m] = sum(x, over=k); y[k] = max(x, over=m)"],
    ),
    "temporaries share a loop": (
        "y[] = max(sum(x, over=k) - min(x * a, over=k), over=m)",
        [
            "m / k: sum#1[m] = sum(x, over=k); min#2[m] = min(a * x, over=k)",
            " / m: y[] = max(sum#1 - min#2, over=m)",
        ],
    ),
    "one ordering gives values and indices, in narrow types": (
        "y[m] = sum(sort(w, over=k) * argsort(w, over=k), over=k)",
        [
            "m / k: sort#1: uint8[m, k] = sort(w, over=k); argsort#2: int16[m, k] = argsort(w, over=k)",
            "m / k: y[m] = sum(sort#1 * argsort#2, over=k)",
        ],
    ),
    "a cheap value is worked out again": (
        "y[m, k] = (x + 1).at(k=k + 1, outside=0) + (x + 1)",
        ["m k / : %1 = x + 1.0; y[m, k] = %1.at(k=k + 1, outside=0.0) + %1"],
    ),
}


@pytest.mark.parametrize(("outputs", "expected"), PARTITIONS.values(), ids=PARTITIONS)
def test_partition(outputs, expected):
    assert kernels(outputs) == expected


def test_what_is_stored_follows_the_lengths_and_the_target():
    factor = "y[m, n] = sum(bfloat16(silu(a)) * b, over=k)"
    assert [len(kernels(factor, m=side, k=side, n=side)) for side in (128, 4096)] == [1, 2]
    rows = "r[m] = sum(x, over=k); y[k] = max(x, over=m)"
    assert [len(kernels(rows, target)) for target in (Target(), CPU)] == [1, 2]


def test_a_costly_value_is_not_worked_out_again_for_each_neighbour():
    text = "t = gelu(tanh(x)); y[m, k] = max(t.at(k=k + part, outside=0), over=part) + z.at(part=0)"
    first, second = kernels(text, Target(window_points=0), part=25)
    assert first == "m k / : t = gelu(tanh(x)); t#1[m, k] = t" and "tanh" not in second
    (both,) = kernels(text, part=25)
    assert "t = gelu(tanh(staged(x)[k, m]))" in both and "staged(t, k=0.0)[k + part, m]" in both


@pytest.mark.parametrize(
    ("box", "expected"),
    [
        (
            "max(x.at(m=m + part, k=k + n, outside=-inf), over=(part, n))",
            "max(max(x.at(k=k + n, outside=-inf), over=n).at(m=m + part, outside=-inf), over=part)",
        ),
        # A line of ones does not add up to one, and a diagonal is no box.
        ("sum(x.at(m=m + part, k=k + n, outside=1), over=(part, n))", None),
        ("max(x.at(m=k + part, k=m + n, outside=0), over=(part, n))", None),
    ],
)
def test_large_boxes(box, expected):
    call = request(f"y[m, k] = {box}; also[n, part] = v + z.at(m=0, k=0)", part=64, n=64)
    split = split_large_boxes(call.program, call.costs)
    assert expected in text_of(split) if expected else split is call.program


def test_a_broken_program_is_not_valid():
    program = request("y[m] = sum(x, over=k) + u").program
    output = program.outputs["y"]
    total, u = output.value.children
    for value, problem in [
        (Apply(FLOAT32, output.value.function, (u, constant(1))), "differ in type"),
        (Reduce(INT64, "sum", total.args, ("k",)), "not the reduction's"),
        (total.args[0], "does not declare"),
    ]:
        (found,) = violations(replace(program, outputs={"y": replace(output, value=value)}))
        assert problem in found


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        ("sum(z, over=part, where=part > 0)", "z.at(part=1) + 0.0"),
        ("where(any(True, over=part, where=part > 1), x, u)", "u"),
        ("sum(z, over=part, where=part < 2)", "sum(z, over=part, where=part < 2)"),
        ("sum(z, over=part, where=part > s)", "sum(z, over=part, where=float32(part) > float32(s))"),
    ],
)
def test_single_terms(before, expected):
    assert after(read_single_terms, f"t = z; y[m, k] = {before}") == expected


@pytest.mark.parametrize(("used", "masks"), [("where(u > 0, t, 0)", 2), ("where(u > 0, 0, t)", 1), ("t", 1)])
def test_a_masked_factor_serves_only_where_its_mask_discards_the_sums(used, masks):
    call = request(
        f"f = bfloat16(tanh(a)); t = sum(f * b, over=k); y[m, n] = {used}; r[k, n] = sum(f * bfloat16(y), over=m, where=u > 0)"
    )
    program = optimised(call.program, call.costs)
    factors = [arg for node in program.nodes if isinstance(node, Reduce) for arg in node.args]
    assert sum(is_call(factor, "where") and factor.axes == {"m", "k"} for factor in factors) == masks
