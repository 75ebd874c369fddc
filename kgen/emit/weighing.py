"""What the templates are told about the maths between a sweep's products."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from kgen.dtypes import BOOL
from kgen.emit.dependence import invariants
from kgen.emit.masks import Found, found_value
from kgen.emit.parts import Lane
from kgen.emit.printer import Scope, State
from kgen.emit.spelling import CHOICE, SUM, Code, c_type, spell_element
from kgen.ir.bounds import all_of
from kgen.ir.nodes import TRUE, Cast, Node, Slot, apply, constant, walk
from kgen.ir.philox import WORDS
from kgen.lower.nest import Field, Fold, Read, Store
from kgen.lower.weighing import IS_EXACT, Decay, Intake, Peak, Weighing, gap
from kgen.schedule.sweeps import Link, Round, SweepTiles
from kgen.tile.draws import DrawnTest
from kgen.tile.sweeps import BETWEEN, LINES

KEPT = Slot(BOOL, "arg", "is kept")


@dataclass(frozen=True)
class Decaying:
    name: str
    # Each row's factor for what it has summed so far, and the statistics that take it.
    repair: str
    statistics: list[str]
    # The quick form's rate. The plain form has one row's factor, and an expression for it.
    rate: str
    share: str
    since: str


@dataclass(frozen=True)
class Peaking:
    type: str
    # A row's running peak, what that was before this step, and what exponentials are taken against.
    place: str
    old: str
    base: str
    scores: str
    is_fused: bool
    decays: list[Decaying]


@dataclass(frozen=True)
class Drawing:
    """A test whose bits a warp draws for each step, with the statements for one of a run's."""

    name: str
    is_along_rows: bool
    test: Found


@dataclass(frozen=True)
class Weighed:
    """Statements, in the order that they run: for the tile, for a row, and in two passes over its columns."""

    setup: str
    # What a row works out as its round starts, and keeps in arrays that `setup` declares.
    keeping: str
    row_setup: str
    test: Found | None
    scoring: str
    peaks: list[Peaking]
    before: str
    weighing: str
    after: str
    # Whether a quick division may doubt its quotient.
    doubts: bool
    # Whether it takes the columns a few at a time, which a running maximum rules out.
    by_runs: bool
    # In the plain form, for each second product: a weight, whether it counts, and the other factor.
    terms: list[tuple[str, str, Found]]
    drawings: list[Drawing]


def hoist(scope: Scope, roots: Sequence[Node], loops: Collection[str]) -> None:
    """Works out what stays the same along these loops, where it can."""
    scope.values(_ready(scope, invariants(roots, loops)), keep=True)


def _ready(scope: Scope, roots: Sequence[Node]) -> list[Node]:
    """Those that need nothing that the kernel has yet to find."""

    def is_ready(root: Node) -> bool:
        below = walk([root], scope.is_known)
        return not any(isinstance(node, Fold | Slot) and not scope.is_known(node) for node in below)

    return [node for node in roots if is_ready(node)]


def finish_row(row: Scope, outputs: Collection[str]) -> tuple[str, str, list[Node]]:
    """What a row's stores have in common, those that are made once for it, and the others, unprinted."""
    stores = row.symbols.kernel.stores
    along: list[Node] = [s for s in stores if isinstance(s, Store) and not s.loops.isdisjoint(outputs)]
    hoist(row, along, outputs)
    setup, once = row.text(), row.block()
    once.stores([store for store in stores if store not in along])
    return setup, once.text(), along


class Weigher:
    """For one round."""

    def __init__(self, scope: Scope, tiling: SweepTiles, own: Round, places: Mapping[Fold, State]) -> None:
        """`places` has a row's states, of this round and of those before it."""
        self.scope, self.tiling, self.round, self.places = scope, tiling, own, places
        self.names = scope.symbols.names
        self.products = {link: self.names.of(link, "products") for link in tiling.firsts}
        self.products |= {link: self.names.of(link, "sums") for link in own.seconds}
        self.weights = {link: self.names.of((link, "weights"), "weights") for link in own.seconds}

    def rescaling(self, link: Link) -> tuple[str, str]:
        """The repairs of a second product's sums and their row's peak, if it has them."""
        weighing = self.round.weighings[0]
        own = weighing.weights[self.round.seconds.index(link)].decay
        for peak in weighing.peaks:
            if any(decay.node is own for decay in peak.decays):
                return self._name(own, "repair"), self._place(peak.fold)
        return "", ""

    def _name(self, node: Node | None, label: str) -> str:
        return self.names.of((node, label), label)

    def _place(self, fold: Fold) -> str:
        (place,) = self.places[fold].values()
        return place

    def described(self, weighing: Weighing, is_quick: bool) -> Weighed:
        tiling, tile = self.tiling, self.scope.block()
        roots = [*weighing.nodes, *tiling.limits.unsolved]
        hoist(tile, roots, (*tiling.rows.loops, *tiling.columns.loops))
        decays = [decay for peak in weighing.peaks for decay in peak.decays]
        tile.labels = {decay.rate: "rate" for decay in decays}
        rates = (
            tile.values([decay.rate for decay in decays], keep=True) if is_quick else [Code("")] * len(decays)
        )
        row = tile.block()
        self.scope.variables |= tile.variables
        # The row's limits are declared beside these.
        row.variables |= self.scope.variables
        drawings = [self._drawing(tile, row, own) for own in self.round.drawn if is_quick]
        row.states.update(
            {fold: own for fold, own in self.places.items() if fold not in self.round.statistics}
        )
        keeping = self._keep(tile, row, roots, {decay.node for decay in decays}) if is_quick else ""
        setup = tile.text()
        hoist(row, roots, tiling.columns.loops)
        row_setup = row.text()

        row.known.update({KEPT: Code("kept[u]" if is_quick else "kept"), IS_EXACT: Code("is_exact")})
        for link in tiling.firsts if is_quick else ():
            row.known[link.total.value] = Code(f"Own::at({self.products[link]}, r, u)")
        for staged in (factor.operand for factor in tiling.group(BETWEEN) if is_quick):
            element = f"own_element(shared.{staged.tile}[slot], warp_row + Own::row(r), u)"
            row.known[staged.value] = spell_element(element, staged.stored, staged.value.dtype)
        for number, line in enumerate(tiling.lines if is_quick else ()):
            element = f"shared.{LINES}[slot][{number}].own(u)"
            row.known[line] = Code(f"({element} != 0)" if line.dtype is BOOL else element)
        # What needs no weight is taken in at once, so that the mask need not be kept for it.
        fresh = {own: row.start(own.fold.reducer) for own in weighing.statistics}
        row_setup += "\n" + row.text()
        first = row.block() if is_quick else row
        (test,) = first.values([all_of(tiling.limits.unsolved)])
        found = Found(first.text(), test.text) if tiling.limits.unsolved else None
        peaks = [
            self._peak(first, weighing, peak, dict(zip(decays, rates, strict=True)), is_quick)
            for peak in weighing.peaks
        ]
        for own in (own for own in weighing.statistics if not own.decay):
            take_in(first, own, fresh[own])
        scoring = first.text()

        for own in (own for own in weighing.statistics if own.decay):
            factor = f"{self._name(own.decay, 'repair')}[r]" if is_quick else self._name(own.decay, "share")
            row.lines.append(f"{self._place(own.fold)} *= {factor};")
        before, second = row.text(), row.block() if is_quick else row
        self._weigh(second, weighing, peaks, is_quick)
        for own in (own for own in weighing.statistics if own.decay):
            take_in(second, own, fresh[own])
        if is_quick and weighing.weights[1:]:
            second.values([own.terms[0] for own in weighing.weights], keep=True)
        terms = [
            self._term(second, link, own, is_quick)
            for link, own in zip(self.round.seconds, weighing.weights, strict=True)
        ]
        statements = second.text()
        for own, state in fresh.items():
            row.merge(
                own.fold.reducer, self.places[own.fold], {name: Code(text) for name, text in state.items()}
            )
        doubts = IS_EXACT in walk(weighing.nodes)
        return Weighed(
            setup,
            keeping,
            row_setup,
            found,
            scoring,
            peaks,
            before,
            statements,
            row.text(),
            doubts,
            bool(tiling.lines) and not peaks,
            [*filter(None, terms)],
            drawings,
        )

    def _drawing(self, tile: Scope, row: Scope, own: DrawnTest) -> Drawing:
        tiling, is_along = self.tiling, own.is_along_rows
        name = self.names.of((own, self.round.statistics), f"{tile.label(own.test) or 'drawn'}_bits")
        side, points = (tiling.columns, tiling.tile[1] // WORDS) if is_along else (tiling.rows, WORDS)
        inner = Lane(side.loops[0], points).entered(tile)
        (test,) = inner.values([own.test], unnamed=True)
        row.known[own.test] = Code(f"{name}.at(r, u)")
        return Drawing(name, is_along, Found(inner.text(), test.text))

    def _keep(self, tile: Scope, row: Scope, roots: Sequence[Node], weights: Collection[Node]) -> str:
        """A row's loads, and what follows from an earlier round, are too slow to repeat in each step."""
        once = row.block()
        for node in _ready(row, invariants(roots, self.tiling.columns.loops, weights.__contains__)):
            if not row.is_known(node) and any(isinstance(own, Read | Field) for own in walk([node])):
                name = self.names.of(
                    (node, self.round.statistics, "kept"), f"row_{row.label(node) or 'value'}"
                )
                tile.lines.append(f"{c_type(node.dtype)} {name}[2 * DOWN];")
                (code,) = once.values([node], keep=True)
                once.lines.append(f"{name}[r] = {code};")
                row.known[node] = Code(f"{name}[r]")
        return once.text()

    def _peak(
        self, column: Scope, weighing: Weighing, peak: Peak, rates: dict[Decay, Code], is_quick: bool
    ) -> Peaking:
        dtype = peak.score.dtype
        scores, old, base = (self._name(peak.fold, label) for label in ("row_scores", "old_peak", "base"))
        (score,) = column.values([peak.score], keep=True)
        value = f"{column.known[KEPT]} ? {score.inside(CHOICE + 1)} : -INFINITY"
        column.lines.append(
            f"{scores}[u] = {value};" if is_quick else f"const {c_type(dtype)} {scores}[] = {{{value}}};"
        )
        decays = [
            Decaying(
                name=self._name(decay.node, "decay"),
                repair=self._name(decay.node, "repair"),
                statistics=[self._place(own.fold) for own in weighing.statistics if own.decay is decay.node],
                rate=rates[decay].text,
                share=self._name(decay.node, "share"),
                since="" if is_quick else of_gap(column, decay, f"{old} - {base}").text,
            )
            for decay in peak.decays
        ]
        return Peaking(c_type(dtype), self._place(peak.fold), old, base, scores, peak.is_fused, decays)

    def _weigh(self, column: Scope, weighing: Weighing, peaks: list[Peaking], is_quick: bool) -> None:
        for peak, own in zip(weighing.peaks, peaks, strict=True):
            for decay, decaying in zip(peak.decays, own.decays, strict=True):
                code = (
                    Code(f"{decaying.name}.of({own.scores}[u])")
                    if is_quick
                    else of_gap(column, decay, f"{own.scores}[0] - {own.base}")
                )
                column.known[decay.node] = column.define("weight", decay.node.dtype, code)

    def _term(self, column: Scope, link: Link, own: Intake, is_quick: bool) -> tuple[str, str, Found] | None:
        (weight,), counts = own.terms, all_of([KEPT, own.where or TRUE])
        if is_quick:
            mask = own.where or TRUE if own.vanishes else counts
            (code,) = column.values([apply("where", weight.dtype, mask, weight, constant(0, weight.dtype))])
            column.lines.append(f"Own::at({self.weights[link]}, r, u) = {code};")
            return None
        codes = column.values([weight, counts], keep=True)
        # It is read at other columns than the weight is, so nothing that is known of this one may serve.
        elsewhere = replace(self.scope.block(), variables=set(column.variables))
        return codes[0].text, codes[1].text, found_value(elsewhere, link.total.factors[1])


def of_gap(scope: Scope, decay: Decay, difference: str) -> Code:
    inner = replace(scope, known=scope.known.new_child({gap(decay.node.dtype): Code(difference, SUM)}))
    return inner.values([decay.of_gap])[0]


def take_in(column: Scope, own: Intake, state: State) -> None:
    reducer = own.fold.reducer
    typed = zip(own.terms, reducer.args, strict=True)
    args = tuple(
        term if term.dtype is slot.dtype else Cast(slot.dtype, term, slot.dtype) for term, slot in typed
    )
    where = own.where if own.vanishes else all_of([KEPT, own.where or TRUE])
    column.take_in(replace(own.fold, args=args, where=where), reducer, reducer.single_sweep, state)
