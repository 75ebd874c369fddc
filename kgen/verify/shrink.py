"""Makes a failing trial as small as it can be while it still fails."""

from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from typing import Any

import numpy as np

from kgen.dtypes import Array
from kgen.errors import CallError, SpecError
from kgen.ir.shapes import Dim, Shapes
from kgen.lang.spec import Spec
from kgen.verify.trial import Trial
from kgen.verify.views import View

# An attempt may have to compile a kernel.
_MOST_ATTEMPTS = 250


def shrink(spec: Spec, trial: Trial, fails: Callable[[Trial], bool], rounds: bool = True) -> Trial:
    """Without `rounds`, the values that are left stay as they are."""
    attempts = 0

    def improved(candidates: Iterator[Trial]) -> Trial | None:
        nonlocal attempts
        for candidate in candidates:
            if (attempts := attempts + 1) > _MOST_ATTEMPTS:
                break
            try:
                if fails(fitted := candidate.fitted(spec)):
                    return fitted
            except (CallError, SpecError):
                continue
        return None

    for step in (_shorter, plainer, _shorter, *[_rounder] * rounds):
        while smaller := improved(step(spec, trial)):
            trial = smaller
    return trial


def given_dims(spec: Spec, trial: Trial, shapes: Shapes) -> list[Dim]:
    """Those whose lengths the call chooses. A `grad_` array only follows them."""
    names = (name for name in trial.inputs if name in spec.written.inputs)
    return [*dict.fromkeys(dim for name in names for dim in shapes.dims[name] if dim)]


def _shorter(spec: Spec, trial: Trial) -> Iterator[Trial]:
    shapes = trial.call(spec).shapes
    lengths = {dim: shapes.lengths[dim[0]][dim[1]] for dim in given_dims(spec, trial, shapes)}
    for divisor in (0, 2, 4, 16, 2**62):
        for dim, length in sorted(lengths.items(), key=lambda item: -item[1]):
            cut = length - 1 if divisor == 0 else length // divisor or int(divisor > 16 and length <= 32)
            # A multiple of 16 leaves the same remainder after the packs.
            cut -= cut % 16 if cut > 16 and divisor else 0
            for kept in (slice(length - cut), slice(cut, None)) if 0 < cut < length else ():
                inputs = {name: _cut(shapes, name, x, dim, kept) for name, x in trial.inputs.items()}
                yield replace(trial, inputs=inputs)


def _cut(shapes: Shapes, name: str, values: Array, dim: Dim, kept: slice) -> Array:
    places = tuple(kept if own == dim else slice(None) for own in shapes.dims[name])
    part = np.asarray(values.reshape(shapes.unmerged(name))[places])
    return part.reshape(shapes.merged(name, part.shape))


def plainer(spec: Spec, trial: Trial) -> Iterator[Trial]:
    for key in ("outs", "views", "toy"):
        if getattr(trial, key):
            yield replace(trial, **{key: {}})  # type: ignore[arg-type]
    if trial.autograd:
        yield replace(trial, autograd=False)
    if trial.schedule:
        yield replace(trial, schedule=None)
    # What changes an output's rank must stay while there is a view for `out=`.
    for name in [name for name in trial.keywords if not (trial.outs and name in ("axis", "keepdims"))]:
        yield replace(trial, keywords={k: v for k, v in trial.keywords.items() if k != name})
    for name in trial.inputs:
        if spec.inputs[name].optional and not trial.outs:
            yield replace(trial, inputs={k: v for k, v in trial.inputs.items() if k != name})
    for name, view in trial.views.items():
        for entry in fields(View):
            if getattr(view, entry.name) != entry.default:
                default: dict[str, Any] = {entry.name: entry.default}
                yield replace(trial, views={**trial.views, name: replace(view, **default)})


def _rounder(_: Spec, trial: Trial) -> Iterator[Trial]:
    for name, values in trial.inputs.items():
        nonzero = np.flatnonzero(values != 0)
        for parts in (1, 2, 4, 8):
            for places in np.array_split(nonzero, parts) if len(nonzero) >= parts else ():
                simpler = values.copy()
                simpler.flat[places] = 0
                yield replace(trial, inputs={**trial.inputs, name: simpler})
        if values.dtype.kind not in "biu" and not np.array_equal(
            whole := np.asarray(np.rint(values)), values, equal_nan=True
        ):
            yield replace(trial, inputs={**trial.inputs, name: whole})
