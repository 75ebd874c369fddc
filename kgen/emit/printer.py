"""Prints values as statements: a variable for each that is named or shared, a loop for each fold."""

import re
from collections import ChainMap, Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

from kgen.dtypes import BOOL, INT64, DType
from kgen.emit.dependence import invariants, operands, schedule, with_siblings_together
from kgen.emit.draws import is_draw_word, run_of
from kgen.emit.hints import hint
from kgen.emit.spelling import (
    CHOICE,
    PRODUCT,
    SUM,
    Code,
    c_type,
    spell_apply,
    spell_cast,
    spell_constant,
    spell_element,
    spell_gathered,
    spell_sum,
)
from kgen.emit.statements import POINTS
from kgen.emit.symbols import Symbols
from kgen.ir.nodes import TRUE, Apply, Cast, Const, Node, Owner, Reducer, Slot, Sweep, apply, is_call, walk
from kgen.ir.philox import WORDS
from kgen.lower.nest import Field, Fold, Read, Scalar, Store
from kgen.tile.walks import Address

# A longer expression gets a variable.
_LONGEST = 56
# A variable, or a member of one.
_NAMED = re.compile(r"(?:\w+\.)?([A-Za-z]\w*?)_?")
_MASK = Slot(BOOL, "arg", "is selected")

# The C++ place that holds each field of a state.
State = Mapping[str, str]


@dataclass
class Scope:
    """A block of statements, and what is known inside it."""

    symbols: Symbols
    known: ChainMap[Node, Code] = field(default_factory=ChainMap)
    states: ChainMap[Node, State] = field(default_factory=ChainMap)
    # Where a loop stands, if that is not just its variable.
    indices: Mapping[str, Code] = field(default_factory=dict)
    # The loop whose points `v` counts, and how many it counts at most.
    lane: tuple[str, int] = ("", 1)
    # The random words whose runs along it are known to start a block.
    aligned: Collection[Node] = ()
    # Where a store goes, if it is collected in registers first.
    targets: Mapping[Node, str] = field(default_factory=dict)
    # For some addresses, a variable that has their offset and their terms in these loops.
    starts: Mapping[Node, tuple[Code, Collection[str]]] = field(default_factory=dict)
    # If set, stores are made only where this holds, and without a branch.
    predicate: str = ""
    labels: Mapping[Node, str] = field(default_factory=dict)
    variables: set[str] = field(default_factory=set)
    lines: list[str] = field(default_factory=list)
    # Every known value that was asked for, here or in a block inside.
    used: set[Node] = field(default_factory=set)

    def block(self) -> "Scope":
        inner = replace(self, known=self.known.new_child(), states=self.states.new_child())
        return replace(inner, variables=set(self.variables), lines=[])

    def text(self) -> str:
        """Hands over the statements so far."""
        text = "\n".join(self.lines)
        self.lines.clear()
        return text

    def variable(self, label: str) -> str:
        label = f"{label}_value" if label in self.symbols.outputs else label
        name = self.symbols.names.local(label, self.variables)
        self.variables.add(name)
        return name

    def define(self, label: str, dtype: DType, code: Code) -> Code:
        name = self.variable(label)
        self.lines.append(f"let {c_type(dtype)} {name} = {code};")
        return Code(name)

    def label(self, node: Node) -> str | None:
        label = self.labels.get(node) or self.symbols.labels.get(node)
        return label or (self.symbols.labels.get(node.value) if isinstance(node, Cast) else None)

    def address(self, at: Node, without: Collection[str] = (), plus: int = 0) -> Code:
        assert isinstance(at, Address)
        number = self.symbols.number
        start, taken = self.starts.get(at, (None, ()))
        terms = [(self.index(a), number(stride)) for a, stride in at.strides if a not in (*without, *taken)]
        if start:
            return spell_sum([(start, 1), *terms, (None, plus)])
        offset = number(at.offset)
        rest = [(None, offset + plus)] if isinstance(offset, int) else [(None, offset), (None, plus)]
        return spell_sum([*terms, *rest])

    def element(self, read: Read, gather: Code | None) -> str:
        offset = self.address(read.at)
        return f"{self.symbols.buffer(read.buffer)}[{spell_gathered(offset, gather) if gather else offset}]"

    def index(self, loop: str) -> Code:
        return self.indices.get(loop) or Code(self.symbols.loop(loop))

    def in_lane(self, loop: str) -> Code:
        return Code(f"{self.symbols.loop(loop)} + v", SUM)

    def values(self, roots: Sequence[Node], keep: bool = False, unnamed: bool = False) -> list[Code]:
        """Prints what the roots need. With `keep` they get variables too. With `unnamed` labels give none."""
        order = schedule(roots, self.is_known)
        needs = {node: operands(node, self.is_known) for node in order}
        uses = Counter([*roots, *(operand for node in order for operand in needs[node])])
        kept = {*(roots if keep else ()), *(o for n in order if isinstance(n, Fold) for o in needs[n])}
        filled = set(map(_read_with_fill, order))
        inline: dict[Node, Code] = {}

        def code_of(node: Node) -> Code:
            self.used.add(node)
            return self.known.get(node) or inline.get(node) or self._spell(node, code_of)

        def name_of(node: Node) -> str | None:
            code = self.known.get(node) or inline.get(node) or (_is_free(node) and self._spell(node, code_of))
            found = code and _NAMED.fullmatch(code.text)
            return found[1] if found else None

        for step in with_siblings_together(order):
            if isinstance(step, list):
                inline |= self._folds(step)
                continue
            node = step
            if node in inline:
                self.known[node] = inline[node]
                continue
            code = self._spell(node, code_of)
            label = self.labels.get(node) or self.symbols.labels.get(node)
            named = (
                label is not None and label not in self.symbols.outputs and not (unnamed and node in roots)
            )
            long = len(code.text) > _LONGEST and node not in roots and node not in filled
            if named or long or uses[node] > 1 or node in kept:
                name = label or self._hint(node, name_of)
                code = self.known[node] = self.define(name, node.dtype, code)
            inline[node] = code
        return [code_of(root) for root in roots]

    def _hint(self, node: Node, name_of: Callable[[Node], str | None]) -> str:
        plain = node.value if isinstance(node, Cast) and not name_of(node.value) else node
        given = self.labels.get(plain) or self.symbols.labels.get(plain) or self.symbols.hints.get(plain)
        return given or hint(node, name_of, self.symbols.wholes.get(node))

    def is_known(self, node: Node) -> bool:
        fold = node.fold if isinstance(node, Field) else node
        return node in self.known or fold in self.states or _is_free(node)

    def _spell(self, node: Node, code_of: Callable[[Node], Code]) -> Code:
        match node:
            case Const():
                return spell_constant(node)
            case Scalar():
                return Code(self.symbols.scalar(node))
            case Address():
                code = self.address(node)
                return Code(f"int64({code})") if node.dtype is INT64 else code
            case Field():
                return Code(self.states[node.fold][node.name])
            case Cast():
                return spell_cast(node, code_of(node.value))
            case Read():
                element = self.element(node, code_of(node.gather) if node.gather else None)
                code = spell_element(element, node.buffer.dtype, node.dtype)
                if node.guard is None:
                    return code
                return Code(f"{code_of(node.guard).inside(CHOICE + 1)} ? {code} : 0", CHOICE, inner=code)
        assert isinstance(node, Apply)
        if is_draw_word(node) and (word := self._word_in_run(node)):
            return word
        if _read_with_fill(node):
            guard, read, fill = map(code_of, node.args)
            return spell_apply(node, [guard, read.inner or read, fill])
        if self.symbols.portable and is_call(node, "multiply") and node.dtype.is_float:
            return Code(f"unfused_product({code_of(node.args[0])}, {code_of(node.args[1])})")
        return spell_apply(node, [code_of(arg) for arg in node.args])

    def _word_in_run(self, word: Apply) -> Code | None:
        """If the lane's points take neighbouring random words, it draws them all ahead of their loop."""
        (lane, vector), symbols = self.lane, self.symbols
        if lane not in word.axes or self.indices.get(lane) != self.in_lane(lane):
            return None
        # Unrolled loops may lie inside the lane, as a pixel's channels do.
        counts = {loop: count for loop, count in symbols.serial.items() if loop in word.axes}
        if not (run := run_of(word, counts | {lane: vector}, symbols.shared)):
            return None
        ahead = replace(self, indices={**self.indices, lane: Code(symbols.loop(lane))})

        def spelt(node: Node) -> Code:
            return ahead._spell(node, spelt)

        def moving(node: Node) -> Code:
            if node is run.at:
                return ahead.address(node, {*run.steps} - {lane}, run.start)
            return ahead._spell(node, moving) if lane in node.axes else spelt(node)

        args = [*map(moving, word.args)]
        if word in self.aligned:
            args[-1] = Code(f"{args[-1].inside(PRODUCT)} & -{WORDS}")
        if symbols.is_for_cpu and not run.start:
            step = run.steps[lane]
            args.append(spell_sum([(Code(POINTS), step), (None, run.length - vector * step)]))
        name, stream = symbols.names.of(object(), "words"), word.function.name.removesuffix("_word").upper()
        draw = f"{'line_of_words' if symbols.is_for_cpu else 'random_words'}<{stream}, {run.length}>"
        self.lines.append(f"ahead auto {name} = {draw}({', '.join(map(str, args))});")
        terms = ((Code("v") if loop == lane else self.index(loop), step) for loop, step in run.steps.items())
        return Code(f"{name}[{spell_sum([*terms, (None, -run.start)])}]")

    def loops(self, loops: Sequence[str], body: str, fold: Fold | None = None) -> None:
        for loop in reversed(loops):
            name, extent = self.symbols.loop(loop), self.symbols.number(self.symbols.serial[loop])
            first, end = self.values(fold.bounds) if fold and fold.bounded == loop else (0, extent)
            unrolled = isinstance(end, int)
            counter = "int" if unrolled else c_type(self.symbols.kernel.index)
            header = f"for ({counter} {name} = {first}; {name} < {end}; ++{name})"
            body = f"{self.symbols.unroll}\n" * unrolled + f"{header} {{\n{body}\n}}"
        self.lines.append(body)

    def stores(self, stores: Sequence[Node], loops: Sequence[str] = ()) -> None:
        """Prints stores, inside those of the serial `loops` that they vary along."""
        here = [s for s in stores if isinstance(s, Store) and s.loops.isdisjoint(loops)]
        deeper = [store for store in stores if store not in here]
        hoisted = invariants(deeper, loops)
        values = [store.value for store in here]
        if self.symbols.shared and len(here) > 1:
            # One store must not change what the next one reads.
            reads = (node for node in schedule(values, self.is_known) if isinstance(node, Read))
            self.values([read for read in reads if read.buffer in self.symbols.shared], keep=True)
        places = [n for s in here if s not in self.targets for n in (s.gather, s.guard) if n]
        roots = [*values, *places, *hoisted]
        codes = dict(zip(roots, self.values(roots, keep=bool(hoisted)), strict=True))
        for store in here:
            dtype, target, code = store.buffer.dtype, self.targets.get(store), codes[store.value]
            value = code.text
            if dtype.is_narrow_float and not target:
                is_quotient = is_call(store.value, "stored_quotient")
                value = f"{code}.rounded<{dtype.name}>()" if is_quotient else f"to_{dtype.name}({code})"
            if target:
                self.lines.append(f"{target} = {value};")
                continue
            offset = self.address(store.at)
            offset = spell_gathered(offset, codes[store.gather]) if store.gather else offset
            place = f"{self.symbols.buffer(store.buffer)}[{offset}]"
            if self.predicate:
                holds = self.predicate + (f" & {codes[store.guard].inside(PRODUCT)}" if store.guard else "")
                self.lines.append(f"store_if({holds}, &{place}, {value});")
                continue
            line = f"{place} = {value};"
            self.lines.append(
                f"if ({_bare(codes[store.guard].text)}) {{\n{line}\n}}" if store.guard else line
            )
        if deeper:
            loop = next(
                loop for loop in loops if any(isinstance(s, Store) and loop in s.loops for s in deeper)
            )
            inner = self.block()
            inner.stores(deeper, [other for other in loops if other != loop])
            self.loops([loop], inner.text())

    def _folds(self, folds: Sequence[Fold]) -> dict[Node, Code]:
        """Serial folds over the same loops, which they share. Gives the results that name their own state."""
        results = [Field(fold.reducer.fields[0].dtype, fold, fold.reducer.fields[0].name) for fold in folds]
        labels = [self.label(result) for result in results]
        labels = [None if label in self.symbols.outputs else label for label in labels]
        loops = folds[0].loops
        states = [self.start(fold.reducer, label) for fold, label in zip(folds, labels, strict=True)]
        self.states.update(zip(folds, states, strict=True))
        for i in range(max(len(fold.reducer.sweeps) or 1 for fold in folds)):
            now = [
                (fold, sweep, state)
                for fold, state in zip(folds, states, strict=True)
                for sweep in (fold.reducer.sweeps or (None,))[i : i + 1]
            ]
            inner = self._within(loops)
            if len(now) > 1:
                inner.values([child for fold, _, _ in now for child in fold.children], keep=True)
            for fold, sweep, state in now:
                inner.take_in(fold, fold.reducer, sweep, state)
            self.loops(loops, inner.text(), folds[0])
            if not loops:
                self.variables |= inner.variables  # With no loop, there are no braces around them.
            for fold, sweep, state in now:
                if sweep and sweep.then:
                    self.update(fold.reducer, sweep.then, state, {})
        named = zip(results, states, labels, strict=True)
        return {result: Code(state[result.name]) for result, state, label in named if label}

    def _within(self, loops: Sequence[str]) -> "Scope":
        """The body of serial loops. If one hides a loop that threads share, its values are stale there."""
        inner, symbols = self.block(), self.symbols
        shared = (*symbols.kernel.parallel, *symbols.kernel.row)
        hidden = {loop for loop in loops if loop in shared and not isinstance(symbols.serial[loop], int)}
        if not hidden:
            return inner
        return replace(
            inner,
            known=ChainMap({node: code for node, code in self.known.items() if not node.axes & hidden}),
            states=ChainMap({fold: state for fold, state in self.states.items() if not fold.axes & hidden}),
            indices={loop: code for loop, code in self.indices.items() if loop not in hidden},
            starts={at: start for at, start in self.starts.items() if hidden.isdisjoint(start[1])},
        )

    def start(self, reducer: Reducer, label: str | None = None) -> State:
        """Declares an empty state as local variables. A label names the first."""
        state: dict[str, str] = {}
        for slot, code in zip(reducer.fields, self.rule(reducer, reducer.empty, {}), strict=True):
            state[slot.name] = self.variable(label if label and not state else slot.name)
            self.lines.append(f"{c_type(slot.dtype)} {state[slot.name]} = {code};")
        return state

    def copied(self, reducer: Reducer, state: State) -> State:
        """Declares local variables that start with a state's fields."""
        copy = {slot.name: self.variable(slot.name) for slot in reducer.fields}
        self.lines += [f"{c_type(s.dtype)} {copy[s.name]} = {state[s.name]};" for s in reducer.fields]
        return copy

    def rule(self, reducer: Reducer, rule: Sequence[Node], slots: Mapping[Node, Code]) -> list[Code]:
        return self._applying(reducer, slots).values(rule)

    def _applying(self, reducer: Reducer, slots: Mapping[Node, Code]) -> "Scope":
        return replace(self, known=ChainMap(dict(slots)), labels=dict(reducer.labels))

    def take_in(self, fold: Fold, reducer: Reducer, sweep: Sweep | None, state: State) -> None:
        """Adds the current element to a state: by a sweep's step, or by `lift` and `combine`."""
        uses = Counter(
            child for node in walk(sweep.step if sweep else reducer.lift) for child in node.children
        )
        uses.update(sweep.step if sweep else reducer.lift)
        wanted = [(slot, arg) for slot, arg in zip(reducer.args, fold.args, strict=True) if uses[slot]]
        self.values([arg for slot, arg in wanted if uses[slot] > 1], keep=True)
        *args, mask = self.values([*(arg for _, arg in wanted), fold.where or TRUE])
        slots: dict[Node, Code] = {slot: code for (slot, _), code in zip(wanted, args, strict=True)}
        if sweep:
            pairs = zip(sweep.step, reducer.fields, strict=True)
            step = [_masked(rule, slot) for rule, slot in pairs] if fold.where else sweep.step
            self.update(reducer, step, state, slots | {_MASK: mask})
            return
        inner = self.block() if fold.where else self
        lifted = inner._applying(reducer, slots).values(reducer.lift, keep=True)
        inner.merge(reducer, state, dict(zip((slot.name for slot in reducer.fields), lifted, strict=True)))
        if fold.where:
            self.lines.append(f"if ({mask}) {{\n{inner.text()}\n}}")

    def merge(self, reducer: Reducer, state: State, other: Mapping[str, Code]) -> None:
        slots: dict[Node, Code] = {replace(slot, owner="b"): other[slot.name] for slot in reducer.fields}
        self.update(reducer, reducer.combine, state, slots, "a")

    def update(
        self,
        reducer: Reducer,
        rule: Sequence[Node],
        state: State,
        slots: Mapping[Node, Code],
        owner: Owner = "state",
    ) -> None:
        """Assigns every field at once: no rule sees another's new value."""
        own = [replace(slot, owner=owner) for slot in reducer.fields]
        changes = [(slot, node) for slot, node in zip(own, rule, strict=True) if node is not slot]
        scope = self._applying(reducer, {**slots, **{slot: Code(state[slot.name]) for slot in own}})
        codes = scope.values([node for _, node in changes])
        later = []
        for i, ((slot, node), code) in enumerate(zip(changes, codes, strict=True)):
            place = state[slot.name]
            if slot in walk([other for _, other in changes[i + 1 :]], scope.known.__contains__):
                later.append(f"{place} = {self.define(f'new_{slot.name}', slot.dtype, code)};")
            elif is_call(node, "add") and node.children[0] is slot and code.text.startswith(f"{place} + "):
                self.lines.append(f"{place} += {_bare(code.text.removeprefix(f'{place} + '))};")
            else:
                self.lines.append(f"{place} = {code};")
        self.lines += later


def _masked(rule: Node, slot: Slot) -> Node:
    """The rule as a selection, since a branch for each element would cost more than the rule does."""
    if is_call(rule, "where") and rule.children[2] is slot:
        return apply(
            "where", slot.dtype, apply("logical_and", BOOL, _MASK, rule.children[0]), *rule.children[1:]
        )
    return slot if rule is slot else apply("where", slot.dtype, _MASK, rule, slot)


def _bare(text: str) -> str:
    """Without parentheses around the whole."""
    depths = accumulate({"(": 1, ")": -1}.get(character, 0) for character in text[:-1])
    return text[1:-1] if text.startswith("(") and all(depths) else text


def _is_free(node: Node) -> bool:
    """Whether it is a number, an index or a cast of one, which needs no variable however often it is used."""
    return isinstance(node.value if isinstance(node, Cast) else node, Const | Scalar | Address)


def _read_with_fill(node: Node) -> Node | None:
    """The read in `where(guard, read, fill)`, if that guard is its own."""
    read = node.children[1] if is_call(node, "where") else None
    return read if isinstance(read, Read) and read.guard is node.children[0] else None
