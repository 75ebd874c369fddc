"""The gradients of scans, and of the spec's own reducers.

A scan's state is `s[t] = combine(s[t - 1], lift(x[t]))`. What step `t` hands back to `s[t - 1]` is
linear in the one that it was handed, so all of them are one more scan, from the other end.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from kgen.dtypes import BOOL, DType
from kgen.gradients.adjoints import Adjoint
from kgen.gradients.pointwise import formula
from kgen.gradients.tape import Share, flat_index
from kgen.ir.algebra import ONE, minus
from kgen.ir.bounds import all_of
from kgen.ir.nodes import (
    TRUE,
    Node,
    Owner,
    Reduce,
    Reducer,
    Scan,
    Slot,
    apply,
    cast,
    constant,
    merges_by,
    rewrite,
)
from kgen.ir.products import count_of

# From the adjoints of some scalar expressions to those of some of their leaves.
PullBack = Callable[[Sequence[tuple[Node, Adjoint]], Sequence[Node]], Mapping[Node, Adjoint]]

_BUILT_IN = {
    "add": ("sum", 0),
    "multiply": ("prod", 1),
    "maximum": ("max", -math.inf),
    "minimum": ("min", math.inf),
}


def in_built_ins(node: Reduce) -> Node | None:
    """The same reduction, if each float field of its reducer is a plain sum, product or extreme."""
    reducer = node.how
    assert isinstance(reducer, Reducer)
    lifted = _substituted(reducer.lift, dict(zip(reducer.args, node.args, strict=True)))
    fields: dict[Node, Node] = {}
    for i, field in enumerate(reducer.fields):
        if not field.dtype.is_float:
            fields[field] = replace(node, dtype=field.dtype, how=replace(reducer, finish=field))
        elif (merge := merges_by(reducer, i)) in _BUILT_IN:
            how, identity = _BUILT_IN[merge]
            empty = constant(identity, field.dtype) if how in ("min", "max") else None
            fields[field] = Reduce(field.dtype, how, (lifted[i],), node.over, node.where, empty)
        else:
            return None
    return _substituted([reducer.finish], fields)[0]


def through_reducer(node: Reduce, adjoint: Adjoint, pull_back: PullBack) -> Iterator[Share]:
    """Its result is the last of a scan's."""
    is_last = apply("equal", BOOL, flat_index(node.over), minus(count_of(node.over), ONE))
    scan = Scan(node.dtype, node.how, node.args, node.over, node.where)
    return through_scan(scan, adjoint.where(is_last, soft=True), pull_back)


def through_scan(node: Scan, adjoint: Adjoint, pull_back: PullBack) -> Iterator[Share]:
    # No gradient reaches the elements after the last result that counts.
    tests = [test for test in adjoint.hard if not test.axes.isdisjoint(node.over)]
    back = replace(node, where=None, empty=None, reverse=not node.reverse)
    counts = replace(back, dtype=BOOL, how="any", args=(all_of(tests),)) if tests else None
    seed, start = adjoint.only({*tests, *adjoint.soft}).value(), Adjoint(adjoint.dtype)
    for test in adjoint.hard:
        start = start.where(None if test in tests else test)
    start = start.where(counts).where(node.where)
    if node.how == "sum":
        yield node.args[0], start.times(replace(back, args=(seed,))), node.axes
        return
    reducer = node.how if isinstance(node.how, Reducer) else _reducer_for(node.how, node.dtype)
    is_live = replace(counts, exclusive=False) if isinstance(counts, Scan) else None
    recurrence = Recurrence(replace(node, how=reducer, empty=None), pull_back)
    for position, value in recurrence.gradients(seed, is_live):
        yield node.args[position], replace(start, dtype=value.dtype).times(value), node.axes


class Recurrence:
    """`confined` may change each exclusive scan that this makes, all of which give one field."""

    def __init__(
        self, scan: Scan, pull_back: PullBack, confined: Callable[[Scan], Node] = lambda scan: scan
    ) -> None:
        assert isinstance(scan.how, Reducer)
        self.scan, self.reducer, self.pull_back = scan, (reducer := scan.how), pull_back
        self.confined = confined
        self.before: Sequence[Node] = _slots(reducer.fields, "a")
        self.is_taken = Slot(BOOL, "state", "is taken") if scan.where else TRUE
        combined = _substituted(
            reducer.combine, dict(zip(_slots(reducer.fields, "b"), reducer.lift, strict=True))
        )
        self.after = [
            apply("where", a.dtype, self.is_taken, c, a) for a, c in zip(self.before, combined, strict=True)
        ]
        state = self.before if scan.exclusive else self.after
        (self.result,) = _substituted([reducer.finish], dict(zip(reducer.fields, state, strict=True)))
        self.values: dict[Node, Node] = dict(zip(reducer.args, scan.args, strict=True))
        self.values[self.is_taken] = scan.where or TRUE
        for slot, field in zip(self.before, reducer.fields, strict=True):
            own = replace(scan, dtype=slot.dtype, how=replace(reducer, finish=field), exclusive=True)
            self.values[slot] = confined(own)

    def _pulled(self, seeds: Sequence[tuple[Node, Node]], leaves: Sequence[Node]) -> dict[Node, Node]:
        """With the scan's own values in place of the slots. The seeds are in the leaves' terms."""
        found = self.pull_back([(root, Adjoint.of(seed)) for root, seed in seeds], leaves)
        return dict(
            zip(found, _substituted([own.value() for own in found.values()], self.values), strict=True)
        )

    def _given(self, name: str, value: Node) -> Slot:
        self.values[slot := Slot(value.dtype, "state", f"{name} given")] = value
        return slot

    def gradients(self, seed: Node, is_live: Node | None) -> Iterator[tuple[int, Node]]:
        """For each operand that has one, by its position."""
        seeds = [(self.result, self._given("result", seed))]
        direct = self._pulled(seeds, self.before)
        # For each field that matters, and each that it is made of: the derivative of the first by the second.
        slopes: dict[tuple[Node, Node], Node] = {}
        live = [*direct]
        for slot in live:
            made_of = self._pulled(
                [(self.after[self.before.index(slot)], constant(1, slot.dtype))], self.before
            )
            slopes |= {(slot, earlier): slope for earlier, slope in made_of.items()}
            live += [earlier for earlier in made_of if earlier not in live]
        handed = _linear_scan(self.scan, live, slopes, direct, is_live) if live else {}
        seeds += [
            (self.after[i], self._given(f"field {i}", cast(self.confined(handed[slot]), slot.dtype)))
            for i, slot in enumerate(self.before)
            if slot in handed
        ]
        found = self._pulled(seeds, self.reducer.args)
        return ((self.reducer.args.index(slot), value) for slot, value in found.items())


def _linear_scan(
    scan: Scan,
    fields: Sequence[Node],
    slopes: Mapping[tuple[Node, Node], Node],
    direct: Mapping[Node, Node],
    is_live: Node | None,
) -> dict[Node, Scan]:
    """What each step is handed, where a step hands on `direct[j] + sum(slopes[i, j] * handed[i])`."""
    dtype = max((field.dtype for field in fields), key=lambda own: own.size)
    links = {*slopes}
    for middle in fields:
        links |= {(i, j) for i in fields for j in fields if {(i, middle), (middle, j)} <= links}
    links |= {(field, field) for field in fields}
    names: dict[Node, str] = {
        field: f"{field.name}_" * (len(fields) > 1) for field in fields if isinstance(field, Slot)
    }
    gains = {(i, j): f"{names[i]}{names[j]}gain" for i in fields for j in fields if (i, j) in links}
    totals = {field: f"{names[field]}total" for field in fields}

    def of(owner: Owner, name: str) -> Slot:
        return Slot(dtype, owner, name)

    def through(earlier: Mapping[Node, str], j: Node) -> list[Node]:
        return [
            apply("multiply", dtype, of("a", own), of("b", gains[i, j]))
            for i, own in earlier.items()
            if (i, j) in gains
        ]

    def total(terms: Sequence[Node]) -> Node:
        return reduce(lambda a, b: apply("add", dtype, a, b), terms)

    zero, every = constant(0, dtype), [*gains.values(), *totals.values()]
    operands = [*(slopes.get(link, zero) for link in gains), *(direct.get(field, zero) for field in fields)]
    reducer = Reducer(
        name="adjoint",
        args=tuple(of("arg", name) for name in every),
        fields=tuple(of("state", name) for name in every),
        empty=(*(constant(int(i is j), dtype) for i, j in gains), *(zero for _ in fields)),
        lift=tuple(of("arg", name) for name in every),
        combine=(
            *(total(through({m: gains[i, m] for m in fields if (i, m) in gains}, j)) for i, j in gains),
            *(total([*through(totals, j), of("b", totals[j])]) for j in fields),
        ),
        finish=zero,
    )
    args = tuple(cast(operand, dtype) for operand in operands)
    back = Scan(dtype, reducer, args, scan.over, is_live, None, not scan.reverse, exclusive=True)
    return {field: replace(back, how=replace(reducer, finish=of("state", totals[field]))) for field in fields}


def _reducer_for(name: str, dtype: DType) -> Reducer:
    """A built-in scan as a reducer. An extreme is the mean of the elements that tie for it."""
    if name in ("min", "max"):
        loses = "{0}_best > {1}_best" if name == "min" else "{0}_best < {1}_best"
        wins = {
            own: f"not ({loses.format(own, other)} or isnan({other}_best))" for own, other in ("ab", "ba")
        }
        merged = (
            f"({{0}} if {wins['a']} or isnan(a_best) else 0) + ({{1}} if {wins['b']} or isnan(b_best) else 0)"
        )
        rules = {
            "best": ("inf" if name == "min" else "-inf", "x", f"{name}imum(a_best, b_best)"),
            "ties": ("0", "1", merged.format("a_ties", "b_ties")),
            "total": ("0", "x", merged.format("a_total", "b_total")),
        }
        finish = "total / stop_gradient(ties) if ties > 0 else 0"
    else:
        empty, combine = {
            "prod": ("1", "a_total * b_total"),
            "logsumexp": ("-inf", "logaddexp(a_total, b_total)"),
        }[name]
        rules, finish = {"total": (empty, "x", combine)}, "total"
    fields = tuple(Slot(dtype, "state", field) for field in rules)
    names: dict[str, Node] = {field.name: field for field in fields} | {"x": (x := Slot(dtype, "arg", "x"))}
    names |= {f"{slot.owner}_{slot.name}": slot for slot in (*_slots(fields, "a"), *_slots(fields, "b"))}
    empty_rule, lift, combine_rule = (
        tuple(formula(own[i], dtype, **names) for own in rules.values()) for i in range(3)
    )
    return Reducer(
        f"running_{name}", (x,), fields, empty_rule, lift, combine_rule, formula(finish, dtype, **names)
    )


def _slots(fields: Sequence[Slot], owner: Owner) -> list[Slot]:
    return [replace(field, owner=owner) for field in fields]


def _substituted(roots: Sequence[Node], values: Mapping[Node, Node]) -> list[Node]:
    new = rewrite(roots, values.get, values.__contains__)
    return [new[root] for root in roots]
