"""Random specs in which a product feeds a product, or a softmax weighs something: attention and its kin."""

import ast

from hypothesis import strategies as st

from kgen.verify.choices import Choices

_SCALED = [
    "{}",
    "{} * 0.125",
    "0.3 * {}",
    "{} / sqrt(size(d))",
    "{} / sqrt(size(d))",
    "{} * gain",
    "{} / 3 * 2",
]
_CHANGED = [
    "{} + bias",
    "{} + of_column",
    "{} - 0.05 * abs(i - j)",
    "{} + slope * (j - i)",
    "{} + table.at(n=i - j + 8, outside='edge')",
    "5 * tanh({} / 5)",
    "(gain * tanh({0} / gain) if gain != 0 else {0})",
    "{} * of_row",
    "T({})",
]
_TESTS = [
    "j <= i",
    "j <= i",
    "j <= i + reach",
    "j < i + size(j) - size(i) + 1",
    "i - j < 20",
    "abs(i - j) < reach",
    "(j <= i) | (j < 11)",
    "j // 16 <= i // 16",
    "j > 2 * i",
    "j < length",
    "(start <= j) & (j < length)",
    "(cut.at(n=i // 16, outside=0) <= j) & (j < cut.at(n=i // 16 + 1, outside=0))",
    "row_segment % 3 == column_segment % 3",
    "allowed",
    "present",
    "(i + j) % 3 != 0",
]
# From the scores `s` and the mask `keep`, the scores `x`.
_HIDDEN = [
    "where(keep, s, -inf)",
    "where(keep, s, -inf)",
    "where(not keep, -inf, s)",
    "s + where(keep, 0, -inf)",
    "where(keep, s, -inf) * 0.5",
    "where(keep, s, -inf) + of_column",
    "where(j != 1, where(keep, s, -inf), -inf)",
    "where(keep, s, -1e30)",
]
_MAXIMUM = "max(x, over=j, empty=-inf)"
_SHIFTED = {"m": _MAXIMUM, "p": "exp(x - m)", "total": "sum(p, over=j)"}
# The lines before the weights, and then the weights and what their sum is divided by.
_SOFTMAXES = [
    ({}, "softmax(x, over=j)", ""),
    ({}, "softmax(s, over=j, where=keep)", ""),
    ({}, "softmax(s, over=j, where=keep)", ""),
    ({}, "exp(x - logsumexp(x, over=j))", ""),
    ({}, "where(keep, exp(s - logsumexp(s, over=j, where=keep)), 0)", ""),
    ({}, "exp(log_softmax(x, over=j))", ""),
    (_SHIFTED, "p / total", ""),
    (_SHIFTED, "(1 / total) * p", ""),
    (_SHIFTED, "p", "total"),
    (_SHIFTED, "p", "total"),
    (_SHIFTED, "p", "(total + 1e-6)"),
    (_SHIFTED | {"p": "exp2(x - m)"}, "p", "total"),
    (_SHIFTED | {"p": "exp2(x * 1.5 - m * 1.5)"}, "p / total", ""),
    (_SHIFTED | {"p": "exp((x - m) / sqrt(size(j)))"}, "p / total", ""),
    (_SHIFTED | {"p": "exp(0.7 * (x - m))"}, "p", "total"),
    (_SHIFTED | {"p": "exp(x - where(isinf(m), 0, m))"}, "p", "where(total > 0, total, 1)"),
    (_SHIFTED | {"m": "max(s, over=j, empty=0)", "p": "keep * exp(s - m)"}, "p / total", ""),
    (
        _SHIFTED | {"m": "max(s, over=j, where=keep, empty=0)", "p": "where(keep, exp(s - m), 0)"},
        "p",
        "total",
    ),
    (_SHIFTED | {"m": f"maximum({_MAXIMUM}, sink)"}, "p / (total + exp(sink - m))", ""),
    (_SHIFTED | {"m": f"maximum({_MAXIMUM}, sink)"}, "p", "(total + exp(sink - m))"),
    ({}, "exp(x - logaddexp(logsumexp(x, over=j), sink))", ""),
]
_OTHERS = [
    "where(keep, sigmoid(s - 2), 0)",
    "sigmoid(x)",
    "keep * relu(s)",
    "square(relu(s)) / size(j)",
    "where(keep, s, 0)",
    "gelu(s)",
    "silu(s) * second",
    "softmax(x, over=j) - 0.4 * softmax(where(keep, second, -inf), over=j)",
    "softmax(x, over=j) * sigmoid(of_column)",
    "softmax(x, over=j) * ((i * 7 + j) % 5 != 0) / 0.8",
]
_AFTER = ["{}", "{}", "{}", "{} + residual", "{} * of_row", "tanh({})"]
_BESIDE = ["logsumexp(x, over=j)", "logsumexp(s, over=j, where=keep)", _MAXIMUM, "sum(keep * s, over=j)"]
_INPUTS = {
    "q": ("T", "bgid"), "k": ("T", "bjd"), "v": ("T", "bje"), "q2": ("T", "bgid"), "k2": ("T", "bjd"),
    "residual": ("T", "ie"), "logits": ("T", "bgij"), "bias": ("F", "gij"), "of_row": ("F", "i"),
    "of_column": ("F", "j"), "slope": ("F", "g"), "sink": ("F", "bg"), "table": ("F", "n"),
    "length": ("I", "b"), "start": ("I", "i"), "cut": ("I", "n"), "row_segment": ("I", "i"),
    "column_segment": ("I", "j"), "allowed": ("bool", "bij"), "present": ("bool", "bj"),
    "pages": ("I", "bc"), "key_pool": ("T", "atd"), "value_pool": ("T", "ate"),
}  # fmt: skip
_PAGED = "{}_pool.at(a=pages.at(c=j // 8) % 8, t=j % size(t), outside=0)"


@st.composite
def sweep_specs(draw):
    return sweep_spec(Choices.varied(draw))


def sweep_spec(choose):
    is_paged = choose.chance(0.12)
    lines = {"k": _PAGED.format("key"), "v": _PAGED.format("value")} if is_paged else {}
    lines |= _scores(choose, is_paged)
    tests = choose.sample(_TESTS, choose.pick([0, 1, 1, 1, 2, 2]))
    lines["keep"] = " & ".join(f"({test})" for test in tests) or "True"
    lines["x"] = choose.pick(_HIDDEN) if tests else "s"
    more, weights, divisor = (
        choose.pick(_SOFTMAXES) if choose.chance(0.75) else ({}, choose.pick(_OTHERS), "")
    )
    weights = f"T({weights})" if choose.chance(0.65) else f"({weights})"
    has_columns = choose.chance(0.9)
    factors = [
        weights,
        choose.pick(["v"] * 6 + ["T(v * 2)", "relu(v)"] if has_columns else ["of_column", "j", "s"]),
    ]
    where = ", where=keep" * choose.chance(0.4)
    total = f"{choose.pick(['sum'] * 9 + ['mean'])}({' * '.join(choose.sample(factors, 2))}, over=j{where})"
    total = f"{total} / {divisor}" if divisor else total
    lines |= more | {"y": choose.pick(_AFTER if has_columns else ["{}"]).format(total)}
    outputs = {"y": (choose.pick(["T", "T", "F"]), "bgi" + "e" * has_columns)}
    if choose.chance(0.25):
        lines["z"], outputs["z"] = choose.pick(_BESIDE), ("F", "bgi")
    return _declared(choose, lines, outputs)


def _scores(choose, is_paged):
    q = choose.pick(["q"] * 6 + ["T(q * 0.25)", "q * 0.25"])
    firsts = [f"sum({q} * k, over=d)"] * 12 + ["sum(q * k + q2 * k2, over=d)", "-sum(square(q - k), over=d)"]
    score = choose.pick(_SCALED).format(choose.pick(firsts))
    score = "logits" if not is_paged and choose.chance(0.08) else score
    for change in choose.sample(_CHANGED, choose.pick([0, 0, 0, 1, 1, 2])):
        score = change.format(f"({score})")
    return {"s": score, "second": choose.pick(["sum(q2 * k2, over=d)", "sum(q * k2, over=d)"])}


def _declared(choose, lines, outputs):
    """With only the lines and inputs that the outputs need, in random layouts."""
    used = {*outputs}
    for name in reversed(lines):
        if name in used:
            used |= {node.id for node in ast.walk(ast.parse(lines[name])) if isinstance(node, ast.Name)}
    absent = {axis for axis in "bg" if choose.chance(0.5)}
    shuffles, merges = choose.chance(0.3), choose.chance(0.4)

    def declaration(dtype, axes):
        axes = [axis for axis in axes if axis not in absent]
        text = ", ".join(choose.sample(axes, len(axes)) if shuffles and choose.chance(0.5) else axes)
        return f"{dtype}[{text.replace('b, g', '(b, g)') if merges and 'k' in used - {*lines} else text}]"

    inputs = {name: declaration(*_INPUTS[name]) for name in _INPUTS if name in used - {*lines}}
    types = {
        "T": choose.pick([["bfloat16", "float16"], ["bfloat16", "float16"], "floats"]),
        "F": {"of": "T", "float16": "float32", "bfloat16": "float32"},
        "I": choose.pick(["int32", "int32", "int64", "uint8"]),
    }
    return {
        "types": types,
        "inputs": inputs,
        "params": {name: default for name, default in {"gain": 0.6, "reach": 23}.items() if name in used},
        "sizes": {"j": "size(c) * 8"} if "pages" in used else {},
        "outputs": {name: declaration(*form) for name, form in outputs.items()},
        "compute": {name: line for name, line in lines.items() if name in used},
    }
