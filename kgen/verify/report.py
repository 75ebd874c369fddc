"""What a check tells its user: what a pass covered, or how to see a failure again."""

import pprint
import tempfile
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from kgen.dtypes import Array
from kgen.lang.spec import Schedule, Spec
from kgen.verify.coverage import Features
from kgen.verify.differences import Verdict
from kgen.verify.judge import plain, show
from kgen.verify.trial import Trial
from kgen.verify.views import View


@dataclass(frozen=True)
class Report:
    """What a check that passed has covered."""

    name: str
    device: str
    seed: int
    examples: int
    kernels: int
    # The output elements that came from finite inputs, and those that the bounds could not pin down.
    elements: int
    undecided: int
    covered: Features
    # For a gradient: the elements that were held to differences, and those that the differences could judge.
    differences: Verdict | None = None

    def __str__(self) -> str:
        groups = defaultdict(list)
        for group, feature in sorted(self.covered):
            groups[group].append(feature)
        lines = [
            f"{self.name}: {self.examples} calls of {self.kernels} kernels agree with NumPy "
            f"({self.device}, seed {self.seed}, "
            f"{self.undecided / max(self.elements, 1):.2%} of elements undecided)."
        ]
        if verdict := self.differences:
            lines.append(
                f"  The gradient agrees with differences in float64 at {verdict.judged:,} of "
                f"{verdict.elements:,} elements, and the rest could not be judged."
            )
        for group, found in groups.items():
            lines.append(
                textwrap.fill(
                    ", ".join(found), 100, initial_indent=f"  {group:<9}", subsequent_indent=" " * 11
                )
            )
        return "\n".join(lines)


def describe_failure(
    spec: Spec, trial: Trial, problem: str, device: str | None, seed: int, script: Path | None
) -> str:
    """With no device, the fault is in the derived gradient, whatever runs it."""
    lines = [f"{spec.name}: {problem}"]
    for name, values in trial.inputs.items():
        view = trial.views.get(name, View())
        layout = "" if view == View() else f" as {view}"
        lines.append(f"{name}: {values.dtype}{list(values.shape)}{layout} = {show(view.holding(values))}")
    lines += [f"{name} = {value!r}" for name, value in trial.keywords.items()]
    lines += [f"{name} is given as {spelling}" for name, spelling in trial.spellings.items()]
    way = "" if trial.in_place else ", reversed"
    lines += [
        f"out for {name}: {f'the memory of {out}{way}' if isinstance(out, str) else out}"
        for name, out in trial.outs.items()
    ]
    lines += [f"schedule: {_schedule(trial.call(spec).schedule)}"] if device else []
    if trial.toy:
        lines.append(f"planned for a toy GPU: {_keywords(trial.toy.items())}")
    lines.append(f"device: {device}, seed: {seed}" if device else f"seed: {seed}")
    return "\n".join([*lines, *([f"To see it again: python {script}"] if script else [])])


def _keywords(items: Iterable[tuple[str, object]]) -> str:
    return ", ".join(f"{key}={value!r}" for key, value in items)


def _schedule(schedule: Schedule) -> str:
    return f"Schedule({_keywords((f.name, v) for f in fields(schedule) if (v := getattr(schedule, f.name)))})"


def _literal(values: Array) -> str:
    listed = textwrap.fill(repr(plain(values).ravel().tolist()), 96, subsequent_indent=" " * 12)
    typed = "'uint8').view(bool" if values.dtype == bool else repr(values.dtype.name)
    return f"np.array({listed}, {typed}).reshape({values.shape})"


def _trial_text(spec: Spec, trial: Trial) -> str:
    inputs = "".join(f"        {name!r}: {_literal(values)},\n" for name, values in trial.inputs.items())
    views = {name: view for name, view in trial.views.items() if view != View()}
    return f"""Trial(
    inputs={{
{inputs}    }},
    keywords={dict(trial.keywords)!r},
    views={views!r},
    outs={dict(trial.outs)!r},
    in_place={trial.in_place},
    schedule={_schedule(trial.call(spec).schedule)},
    toy={dict(trial.toy)!r},
    seed={trial.seed},
    spellings={dict(trial.spellings)!r},
    autograd={trial.autograd},
)"""


def write_script(spec: Spec, trials: Sequence[Trial], device: str | None, has_reference: bool) -> Path:
    """Several trials are calls in a row."""
    listed, written = ", ".join(_trial_text(spec, trial) for trial in trials), spec.written
    keys = pprint.pformat(dict(written.keys), width=96, sort_dicts=False)
    derivations = "".join(f".backward({wrt!r})" for wrt in spec.derivations)
    text = f'''"""A call that `kgen check` found to be wrong. It raises kgen.Mismatch for as long as it is."""

import ml_dtypes  # It lets NumPy name bfloat16.
import numpy as np
from numpy import inf, nan

import kgen
from kgen.verify.check import Schedule, Trial, View, {"replay" if device else "replay_gradient"}

op = kgen.define({written.name!r}, **{keys}){derivations}
trial = {listed}
'''
    if has_reference:
        text += 'print("Compare your reference with this:", op.reference(**trial.arguments(op.spec)))\n'
    text += f"replay(op, trial, device={device!r})\n" if device else "replay_gradient(op, trial)\n"
    with tempfile.NamedTemporaryFile(
        "w", encoding="utf-8", prefix="kgen_mismatch_", suffix=".py", delete=False
    ) as file:
        file.write(text)
    return Path(file.name)
