"""Calls in a row on one op, which remembers how it ran earlier calls that looked the same."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import get_args

from kgen.errors import CallError, SpecError
from kgen.running import to_host
from kgen.verify.devices import Device, Runnable
from kgen.verify.drawing import Drawer, draw_view
from kgen.verify.judge import Judge
from kgen.verify.trial import Spelling, Trial
from kgen.verify.views import View

# Lists are slow to read, and one small kernel serves many layouts.
MOST_POINTS = 2**7
_ATTEMPTS = 8


def draw_sequence(drawer: Drawer) -> list[Trial]:
    """Pairs of calls that look alike, but whose values and params differ. Each pair is spelt another way."""
    choose, spec, base = drawer.choose, drawer.spec, drawer.call(out=True)

    def filled(trial: Trial) -> Trial:
        return trial.filled(lambda _: "normal", choose.seed())

    numeric = {name: param.default for name, param in spec.params.items() if not param.choices}
    outs = {name: out for name, out in base.outs.items() if isinstance(out, View)}
    first = second = replace(base, keywords={**numeric, **base.keywords}, outs=outs)
    for name in numeric:
        others = ({name: drawer.param(spec.params[name])} for _ in range(_ATTEMPTS))
        changed = (replace(second, keywords={**second.keywords, **other}) for other in others)
        valid = _valid(drawer, (t for t in changed if t.keywords[name] != first.keywords[name]))
        second = next(valid, second)
    # A list has no dtype, and an empty one no rank, so not every input can be one.
    names = [name for name in base.inputs if name not in {*spec.updates.values(), *base.spellings}]
    names = [name for name in choose.sample(names, len(names)) if 0 not in base.inputs[name].shape[:-1]]
    groups = (names[: 1 + choose.below(max(len(names), 1))], *([name] for name in names))
    lists = (
        replace(first, spellings={**base.spellings, **dict.fromkeys(group, "numbers")}) for group in groups
    )
    listed = [n for n in next(_valid(drawer, map(filled, lists)), first).spellings if n not in base.spellings]
    spellings: list[dict[str, Spelling]] = [{}]
    for spelling in get_args(Spelling):
        spellings += [dict.fromkeys(group, spelling) for group in (numeric, listed) if group]
    calls = [
        replace(trial, spellings={**base.spellings, **own}) for own in spellings for trial in (first, second)
    ]
    views = {
        name: draw_view(choose, x.ndim, name not in spec.updates.values()) for name, x in base.inputs.items()
    }
    calls += [replace(first, views=views), first]
    return [*_valid(drawer, map(filled, calls))]


def _valid(drawer: Drawer, trials: Iterator[Trial]) -> Iterator[Trial]:
    for trial in trials:
        with suppress(CallError, SpecError):
            (fitted := trial.fitted(drawer.spec)).call(drawer.spec)
            yield fitted


def first_fault(op: Runnable, device: Device, trials: Sequence[Trial]) -> tuple[int, str] | None:
    """The first call that is wrong, and how. All are made before any is judged, so none may spoil another."""
    results = [device.call_as_user(op, trial) for trial in trials]
    for number, (trial, outputs) in enumerate(zip(trials, results, strict=True)):
        if problem := Judge.of(trial.call(op.spec)).fault_in([*map(to_host, outputs)]):
            return number, problem
    return None
