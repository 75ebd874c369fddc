"""The built-in reductions, as reducers in the language that users write theirs in."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache

from kgen.dtypes import BOOL, FLOAT64, INT64, DType, Number
from kgen.ir.functions import FUNCTIONS
from kgen.ir.nodes import (
    Node,
    Reducer,
    RowOp,
    Scan,
    Slot,
    apply,
    cast,
    constant,
    substitute,
)
from kgen.ir.ranges import Range
from kgen.lang.expressions import Context
from kgen.lang.parse import parse_reducer, parse_rules
from kgen.lang.reducers import type_reducer
from kgen.lang.spec import ReducerSpec
from kgen.lang.syntax import Site
from kgen.lang.values import Arithmetic, Value
from kgen.lower.nest import Field, Fold

_Rules = dict[str, str]


def _define(
    name: str,
    args: list[str],
    *,
    sweeps: Sequence[tuple[_Rules, _Rules]],
    parts: _Rules | None = None,
    **rules: _Rules | str,
) -> ReducerSpec:
    site = Site(f"the built-in reducer {name}")
    return replace(
        parse_reducer(name, {"args": args, **rules}, site),
        parts=parse_rules(parts or {}, site),
        sweeps=tuple((parse_rules(step, site), parse_rules(then, site)) for step, then in sweeps),
    )


def _simple(name: str, field: str, empty: str, operation: str) -> ReducerSpec:
    return _define(
        name,
        ["x"],
        empty={field: empty},
        lift={field: "x"},
        combine={field: operation.format(f"a.{field}", f"b.{field}")},
        finish=field,
        sweeps=[({field: operation.format(field, "x")}, {})],
    )


def _arg(name: str, beats: str, masked: bool) -> ReducerSpec:
    # With no mask, `nowhere` is 0: if nothing beats the starting value, the first element is it.
    loses = {"<": ">=", ">": "<="}[beats]
    return _define(
        name,
        ["x", "position"],
        empty={"best": "highest" if beats == "<" else "lowest", "index": "nowhere"},
        lift={"best": "x", "index": "position"},
        parts={
            "ahead": f"not b.best {loses} a.best and not isnan(a.best)",
            "behind": f"not a.best {loses} b.best and not isnan(b.best)",
            "wins": "ahead or (not behind and b.index < a.index)",
            "better": f"(not x {loses} best and not isnan(best))" + " or index == nowhere" * masked,
        },
        combine={"best": "b.best if wins else a.best", "index": "b.index if wins else a.index"},
        finish="index",
        # This keeps the first of equals only if the elements come in the order of their positions.
        sweeps=[({"best": "x if better else best", "index": "position if better else index"}, {})],
    )


def _exponentials(name: str, has_factors: Sequence[bool], decay: str) -> ReducerSpec:
    """A maximum, and sums of exponentials against it, which are rescaled as it grows."""
    totals = [f"total{i + 1}" if i else "total" for i in range(len(has_factors))]
    factors = {total: f"factor{i}" for i, total in enumerate(totals) if has_factors[i]}
    weight = decay.format("x - base")
    merged = "fma(b.{0}, rescale, a.{0}) if a.peak > b.peak else fma(a.{0}, rescale, b.{0})"
    step = {t: f"fma({weight}, {factors[t]}, {t})" if t in factors else f"{t} + {weight}" for t in totals}
    return _define(
        name,
        ["x", *factors.values()],
        empty={"peak": "-inf"} | dict.fromkeys(totals, "0"),
        lift={"peak": "x"} | {total: factors.get(total, "F(1)") for total in totals},
        parts={
            "rescale": f"1 if a.peak == b.peak else {decay.format('-abs(a.peak - b.peak)')}",
            "base": "0 if isinf(peak) else peak",
        },
        combine={"peak": "maximum(a.peak, b.peak)"} | {total: merged.format(total) for total in totals},
        finish="peak + log(total)",
        sweeps=[({"peak": "maximum(peak, x)"}, {}), (step, {})],
    )


@cache
def _library() -> dict[str, ReducerSpec]:
    dot = _define(
        "sum",
        ["x", "y"],
        empty={"total": "0"},
        lift={"total": "x * y"},
        combine={"total": "a.total + b.total"},
        finish="total",
        sweeps=[({"total": "fma(x, y, total)"}, {})],
    )
    # The mean is `pivot + offset`. The pivot is one of the elements, so at a large mean every
    # difference from it is exact.
    spread = _define(
        "spread",
        ["x"],
        empty={"count": "0", "pivot": "0", "offset": "0", "squares": "0"},
        lift={"count": "1", "pivot": "x", "offset": "F(0)", "squares": "x - x"},
        parts={
            "both": "a.count > 0 and b.count > 0",
            "gap": "(b.pivot - a.pivot) + (b.offset - a.offset)",
            "shift": "gap * (F(b.count) / F(a.count + b.count))",
            "deviation": "x - pivot - offset",
        },
        combine={
            "count": "a.count + b.count",
            "pivot": "a.pivot if a.count > 0 else b.pivot",
            "offset": "a.offset + (shift if both else b.offset)",
            "squares": "a.squares + b.squares + (gap * shift * F(a.count) if both else 0)",
        },
        finish="squares",
        sweeps=[
            ({"count": "count + 1", "pivot": "x"}, {}),
            ({"offset": "offset + (x - pivot)"}, {"offset": "offset / F(maximum(count, 1))"}),
            ({"squares": "fma(deviation, deviation, squares)"}, {}),
        ],
    )
    moments = _define(
        "moments",
        ["x"],
        empty={"count": "0", "total": "0", "squares": "0"},
        lift={"count": "1", "total": "x", "squares": "x * x"},
        parts={"centre": "(total + count // 2) // count", "rest": "total - centre * count"},
        combine={name: f"a.{name} + b.{name}" for name in ("count", "total", "squares")},
        finish="F(squares - centre * (total + rest)) - F(rest) * F(rest) / F(count)",
        sweeps=[({"count": "count + 1", "total": "total + x", "squares": "squares + x * x"}, {})],
    )
    return {
        "sum": _simple("sum", "total", "0", "{} + {}"),
        "prod": _simple("prod", "product", "1", "{} * {}"),
        "min": _simple("min", "least", "highest", "minimum({}, {})"),
        "max": _simple("max", "most", "lowest", "maximum({}, {})"),
        "any": _simple("any", "found", "False", "{} or {}"),
        "all": _simple("all", "every", "True", "{} and {}"),
        "argmin": _arg("argmin", "<", masked=False),
        "argmax": _arg("argmax", ">", masked=False),
        "masked argmin": _arg("argmin", "<", masked=True),
        "masked argmax": _arg("argmax", ">", masked=True),
        "dot": dot,
        "logsumexp": _exponentials("logsumexp", (False,), "exp({})"),
        "spread": spread,
        "moments": moments,
    }


@lru_cache(maxsize=1024)
def builtin(
    name: str, args: tuple[DType, ...], real: DType = FLOAT64, given: tuple[tuple[str, Node], ...] = ()
) -> Reducer:
    return _typed(_library()[name], args, real, given)


@lru_cache(maxsize=1024)
def rescaled_sums(has_factors: tuple[bool, ...], dtype: DType, rate: Node) -> Reducer:
    """Its fields are the peak of `x`, and then each sum of `exp2((x - peak) * rate)` times its factor."""
    spec = _exponentials("rescaled", has_factors, "exp2(({}) * rate)")
    return _typed(spec, (dtype,) * len(spec.args), dtype, (("rate", rate),))


def _typed(
    spec: ReducerSpec, args: Sequence[DType], real: DType, given: Sequence[tuple[str, Node]]
) -> Reducer:
    context = Context(
        params={key: Value(node, node.dtype) for key, node in given},
        types={"F": real},
        builtins=tuple(FUNCTIONS),
    )
    values = [Value(Slot(dtype, "arg", ""), dtype) for dtype in args]
    return replace(type_reducer(spec, values, context, Arithmetic())[0], ordered="position" in spec.args)


def field(fold: Fold, name: str) -> Node:
    return Field(next(slot.dtype for slot in fold.reducer.fields if slot.name == name), fold, name)


def finished(fold: Fold) -> Node:
    fields: Mapping[Node, Node] = {slot: field(fold, slot.name) for slot in fold.reducer.fields}
    return substitute(fold.reducer.finish, dict(fields))


@dataclass(frozen=True)
class Reduction:
    """One built-in reduction with its operands lowered."""

    node: RowOp
    loops: tuple[str, ...]
    # The operand, or the two factors of a `dot`.
    args: tuple[Node, ...]
    where: Node | None
    empty: Node | None
    ddof: Node | None
    running: Node | None
    # The flat index of an element, and how many there are, as an integer and in the result's type.
    position: Node
    count: int
    size: Node
    real_size: Node
    # The operand's range, if it is an integer. Its ends stand for the extremes of no elements.
    span: Range
    # The program also wants the index of this minimum or maximum, and finding that finds both.
    located: bool

    def result(self) -> Node:
        how, dtype = str(self.node.how), self.node.dtype
        if self.count == 0 and self.empty is not None:
            return self.empty
        if how in ("min", "max", "argmin", "argmax"):
            return self._extreme(how)
        if how in ("var", "std"):
            return self._variance() if how == "var" else apply("sqrt", dtype, self._variance())
        if how == "dot" and not dtype.is_float:
            return finished(self._fold("sum", [apply("multiply", dtype, *self.args)]))
        return finished(self._fold(how, self.args))

    def _fold(self, name: str, args: Sequence[Node], **given: Node) -> Fold:
        real = self.node.dtype if self.node.dtype.is_float else FLOAT64
        reducer = builtin(name, tuple(arg.dtype for arg in args), real, tuple(given.items()))
        return Fold(
            BOOL,
            reducer,
            self.loops,
            tuple(args),
            self.where,
            None,
            self.running,
            isinstance(self.node, Scan) and self.node.exclusive,
        )

    def _variance(self) -> Node:
        dtype, x = self.node.dtype, self.args[0]
        largest = max(-self.span[0], self.span[1]) + 1
        exact = x.dtype is INT64 and largest**2 * self.count < 2**61
        fold = self._fold("moments", [cast(x, INT64)]) if exact else self._fold("spread", [cast(x, dtype)])
        count = self.real_size if self.where is None else cast(field(fold, "count"), dtype)
        if self.ddof is not None:
            count = apply("maximum", dtype, apply("subtract", dtype, count, self.ddof), constant(0, dtype))
        return apply("divide", dtype, finished(fold), count)

    def _extreme(self, how: str) -> Node:
        x, masked = self.args[0], self.where is not None
        limits: tuple[Number, Number] = (-math.inf, math.inf) if x.dtype.is_float else self.span
        lowest, highest = (constant(limit, x.dtype) for limit in limits)
        if self.running:
            start = self.empty or (highest if how == "min" else lowest)
            return finished(self._fold(how, [x], lowest=start, highest=start))
        if how.startswith("arg") or self.located:
            nowhere = self.size if masked else constant(0)
            name = "masked " * masked + "arg" + how[-3:]
            fold = self._fold(name, [x, self.position], lowest=lowest, highest=highest, nowhere=nowhere)
            best = field(fold, "index" if how.startswith("arg") else "best")
            found = apply("not_equal", BOOL, field(fold, "index"), nowhere)
        else:
            best = finished(self._fold(how, [x], lowest=lowest, highest=highest))
            found = finished(self._fold("any", [constant(True, BOOL)]))
        return apply("where", best.dtype, found, best, self.empty) if masked and self.empty else best
