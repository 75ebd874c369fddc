"""Fuzzes an op against its own definition.

Compiling costs far more than running. So many calls are drawn and planned, the most varied of their
kernels are built, and each of those runs on several lengths and kinds of values.
"""

import inspect
import math
import os
import resource
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass, field, replace
from itertools import accumulate
from random import Random
from typing import Any, NamedTuple

import hypothesis
import numpy as np
from hypothesis import strategies as st

from kgen.call import Call, resolve
from kgen.dtypes import Array, from_numpy
from kgen.errors import CallError, Error, KernelFault, Mismatch, SpecError
from kgen.ir.nodes import Input
from kgen.lang.spec import Schedule, Spec
from kgen.pipeline import compile_call
from kgen.planning import plan_call
from kgen.running import prepared
from kgen.schedule.planner import Plan
from kgen.verify.autograd import Passes
from kgen.verify.choices import Choices
from kgen.verify.coverage import Features, features, most_varied
from kgen.verify.devices import Device, Runnable, find_device
from kgen.verify.differences import Verdict
from kgen.verify.drawing import Drawer
from kgen.verify.duties import Duties, covering, duties
from kgen.verify.gradients import check_gradient, wrong_gradient
from kgen.verify.judge import Judge
from kgen.verify.laws import broken_law
from kgen.verify.offsets import with_offsets
from kgen.verify.report import Report, describe_failure, write_script
from kgen.verify.sequences import MOST_POINTS, draw_sequence, first_fault
from kgen.verify.shrink import given_dims, shrink
from kgen.verify.sweeps import with_hard_rows
from kgen.verify.trial import Trial
from kgen.verify.values import KINDS, RANDOM_KINDS
from kgen.verify.views import View

__all__ = ["Report", "Schedule", "Trial", "View", "check", "replay", "replay_gradient"]

EXAMPLES = 660
_CALLS_FOR_EACH_KERNEL = 12
_CALLS_FOR_EACH_SHAPE = 3
_DRAWS_FOR_EACH_KERNEL = 7
_CALLS_FOR_EACH_SEQUENCE = 300
_CALLS_FOR_EACH_DIFFERENCE, _FEWEST_DIFFERENCES = 8, 8
_LEAST_JUDGED = 0.04
# More threads than this take the emulator long, and reach no other code.
_MOST_EMULATED_THREADS = 2**13
# The same goes for launches on a GPU, where a toy's small grids can take thousands.
_MOST_LAUNCHES = 256

Reference = Callable[..., Any]


class NoValidCall(Error):
    """The spec refused every call that was drawn for it."""


def check(
    op: Runnable,
    reference: Reference | None = None,
    *,
    device: str | None = None,
    examples: int = EXAMPLES,
    seed: int = 0,
    progress: Callable[[int], object] | None = None,
) -> Report:
    """Runs `examples` calls and returns what they covered, or raises Mismatch with a shrunk case.

    `reference` is your own NumPy function, which the spec must then agree with too. `progress` is
    told how many calls are done.
    """
    if examples < 1:
        raise Error(f"`examples` takes 1 or more, but got {examples}.")
    found = find_device(device)
    report = Checker(op.spec, found, reference).run(examples, seed, progress)
    sequences = check_sequences(op, found, examples // _CALLS_FOR_EACH_SEQUENCE, seed)
    return replace(report, covered=report.covered | sequences)


def check_sequences(op: Runnable, device: Device, count: int, seed: int) -> Features:
    """Calls the op itself, over and over. Returns how those calls were spelt."""
    drawer, spellings = Drawer(op.spec, Choices(Random(seed).randrange), MOST_POINTS), set[str]()
    for _ in range(count):
        try:
            trials = draw_sequence(drawer)
        except (CallError, SpecError):  # The spec takes no call so small.
            continue
        if device.name == "gpu":  # A call with no array would run on the CPU.
            trials = [trial for trial in trials if trial.call(op.spec).first_array is not None]
        _replay_sequence(op, device, trials, seed, script=True)
        spellings |= {spelling for trial in trials for spelling in ("arrays", *trial.spellings.values())}
    return frozenset(("repeats", spelling) for spelling in spellings)


def _replay_sequence(op: Runnable, device: Device, trials: Sequence[Trial], seed: int, script: bool) -> None:
    if fault := first_fault(op, device, trials):
        (number, problem), name = fault, "gpu" if device.name == "gpu" else "cpu"
        path = write_script(op.spec, trials, name, has_reference=False) if script else None
        problem = f"in call {number + 1} of {len(trials)} in a row on the same op, {problem}"
        raise Mismatch(describe_failure(op.spec, trials[number], problem, name, seed, path))


def replay(op: Runnable, trial: Trial | Sequence[Trial], device: str | None = None) -> None:
    """Raises Mismatch if the op is wrong on this one call, or on any of these calls in a row."""
    if not isinstance(trial, Trial):
        _replay_sequence(op, find_device(device), trial, 0, script=False)
        return
    checker = Checker(op.spec, find_device(device))
    if problem := checker.problem(trial, accuracy=True):
        raise Mismatch(describe_failure(op.spec, trial, problem, checker.device.name, trial.seed, None))


def replay_gradient(op: Runnable, trial: Trial) -> None:
    """Raises Mismatch if differences show the derived gradient to be wrong on this call."""
    if problem := wrong_gradient(op.spec, trial):
        raise Mismatch(describe_failure(op.spec, trial, problem, None, trial.seed, None))


class Drawn(NamedTuple):
    trial: Trial
    features: Features
    kernels: int
    duties: Duties


@dataclass
class _Tally:
    elements: int = 0
    undecided: int = 0

    def add(self, judge: Judge) -> None:
        self.elements += sum(allowed.range.low.size for allowed in judge.allowed)
        self.undecided += sum(int(allowed.undecided.sum()) for allowed in judge.allowed)

    @property
    def share(self) -> float:
        return self.undecided / max(self.elements, 1)


@dataclass
class Checker:
    spec: Spec
    device: Device
    reference: Reference | None = None
    shrinks: bool = True
    # A check that leaves more than this share of elements undecided has shown too little to pass.
    most_undecided: float = 0.5
    # The elements that came from finite inputs, and from ordinary random ones.
    finite: _Tally = field(default_factory=_Tally)
    ordinary: _Tally = field(default_factory=_Tally)

    def run(self, examples: int, seed: int, progress: Callable[[int], object] | None = None) -> Report:
        differences = self._differences(examples, seed)
        chosen = self.choose(examples, seed)
        random, done, sources = Random(seed), 0, set[str]()
        pool = ThreadPoolExecutor(os.cpu_count())
        try:
            executables = (
                [compile_call(call, t.target(self.device.target)) for call in self._calls(t)]
                for t, _ in chosen
            )
            builds = [
                {own.source: pool.submit(self.device.build, own) for own in each} for each in executables
            ]
            for i, ((base, _), built) in enumerate(zip(chosen, builds, strict=True)):
                for build in built.values():
                    build.result()
                sources |= built.keys()
                for trial, kinds in self._variations(
                    base, examples * (i + 1) // len(chosen) - done, done, random
                ):
                    accuracy = kinds <= set(RANDOM_KINDS)
                    if self.problem(trial, accuracy):
                        raise self._mismatch(trial, accuracy, seed)
                    done += 1
                    if progress:
                        progress(done)
        finally:
            pool.shutdown(cancel_futures=True)
        # Many a right formula says nothing near overflow, where a good share of the calls are.
        shares = [tally.share for tally in (self.finite, self.ordinary) if tally.elements]
        if min(shares, default=0) > self.most_undecided:
            raise Mismatch(
                f"{self.spec.name}: rounding could move {self.finite.share:.0%} of the "
                "results almost anywhere, so the kernel cannot be shown to be right. "
                "Look for a cancellation in the spec, or compute in float64."
            )
        if (
            differences
            and self.most_undecided < 1
            and differences.judged <= _LEAST_JUDGED * differences.elements
        ):
            raise Mismatch(
                f"{self.spec.name}: differences could judge only {differences.judged:,} of "
                f"{differences.elements:,} elements, so the gradient cannot be shown to be right. On small "
                "calls of random values, the spec's results are nearly never finite and smooth."
            )
        elements, undecided = astuple(self.finite)
        covered = frozenset().union(*(found for _, found in chosen))
        return Report(
            self.spec.name,
            self.device.name,
            seed,
            done,
            len(sources),
            elements,
            undecided,
            covered,
            differences,
        )

    def _differences(self, examples: int, seed: int) -> Verdict | None:
        """None unless it is the gradient of some float output."""
        if not (self.spec.origin and self.spec.origin.given):
            return None
        count = max(examples // _CALLS_FOR_EACH_DIFFERENCE, _FEWEST_DIFFERENCES)
        return check_gradient(self.spec, count, seed, self.shrinks)

    def _calls(self, trial: Trial) -> list[Call]:
        """The one that a trial makes, or the two of a gradient under autograd."""
        passes = Passes.of(self.spec, trial, self.device.target)
        return [*map(prepared, passes.calls() if passes else [trial.call(self.spec)])]

    def _plans(self, trial: Trial) -> list[tuple[Call, Plan]]:
        return [(call, plan_call(call, trial.target(self.device.target))) for call in self._calls(trial)]

    def choose(self, examples: int, seed: int) -> list[tuple[Trial, Features]]:
        """One call for each kernel to build. A long check spends more of its calls on each."""
        count = math.ceil(min(examples, math.sqrt(examples * EXAMPLES)) / _CALLS_FOR_EACH_KERNEL)
        drawn = self.draw(count * _DRAWS_FOR_EACH_KERNEL, seed)
        first = covering([own.duties for own in drawn], count // 2)
        varied = most_varied([own.features for own in drawn], count, first)
        ranked = [drawn[i] for i in varied]
        # A call that takes many kernels counts for more.
        spent = accumulate(((1 + own.kernels) / 2 for own in ranked), initial=0)
        return [
            (own.trial, own.features) for own, before in zip(ranked, spent, strict=False) if before < count
        ]

    def draw(self, count: int, seed: int) -> list[Drawn]:
        on_gpu = self.device.name == "gpu"
        drawn: list[Drawn] = []
        refusals: list[Error] = []

        @st.composite
        def trials(draw: st.DrawFn) -> Trial | None:
            try:
                return Drawer(
                    self.spec,
                    Choices.varied(draw),
                    2**17 if on_gpu else 2**14,
                    self._passable(),
                    # A far view takes many gigabytes of addresses, which `ulimit -v` would refuse.
                    far=not on_gpu and resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY,
                ).trial()
            except (CallError, SpecError) as error:
                refusals.append(error)
                return None

        trials_drawn: list[Trial | None] = []

        @hypothesis.seed(seed)
        @hypothesis.settings(
            max_examples=count,
            database=None,
            deadline=None,
            derandomize=False,
            phases=[hypothesis.Phase.generate],
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(trials())
        def collect(trial: Trial | None) -> None:
            trials_drawn.append(trial)

        collect()
        for trial in filter(None, trials_drawn):
            plans = self._plans(trial)
            launches = [launch for _, plan in plans for launch in plan.launches]
            threads = sum(launch.blocks * launch.threads for launch in launches)
            is_quick = len(launches) <= _MOST_LAUNCHES if on_gpu else threads <= _MOST_EMULATED_THREADS
            if is_quick or not drawn:
                found = frozenset().union(*(features(trial, *own) for own in plans))
                own_duties = frozenset().union(*(duties(trial, *own) for own in plans))
                drawn.append(Drawn(trial, found, sum(len(plan.kernels) for _, plan in plans), own_duties))
        if not drawn:
            raise NoValidCall(f"none of the calls that were drawn is valid. The last gave: {refusals[-1]}")
        return drawn

    def _passable(self) -> list[str] | None:
        """The keywords that the user's reference takes. The others keep their defaults."""
        if self.reference is None:
            return None
        try:
            parameters = inspect.signature(self.reference).parameters.values()
        except ValueError:
            return []
        return None if any(p.kind is p.VAR_KEYWORD for p in parameters) else [p.name for p in parameters]

    def _variations(
        self, base: Trial, count: int, first: int, random: Random
    ) -> Iterator[tuple[Trial, set[str]]]:
        trial = base
        for number in range(first, first + count):
            kind = KINDS[number % len(KINDS)]
            kinds = {
                name: kind if i == 0 or random.random() < 0.6 else random.choice(KINDS)
                for i, name in enumerate(base.inputs)
            }
            if number > first and (number - first) % _CALLS_FOR_EACH_SHAPE == 0:
                trial = self._neighbour(base, random)
            filled = trial.filled(kinds.__getitem__, random.getrandbits(31), extreme=self.reference is None)
            call = trial.call(self.spec)
            yield with_hard_rows(with_offsets(filled, call), call), set(kinds.values())

    def _neighbour(self, base: Trial, random: Random) -> Trial:
        """The call with another length along one dimension, if that needs no other kernel."""
        call = base.call(self.spec)
        dims = sorted(given_dims(self.spec, base, call.shapes))
        if not dims:
            return base
        dim = random.choices(dims, [math.log2(call.shapes.lengths[axis][i] + 2) for axis, i in dims])[0]
        length = call.shapes.lengths[dim[0]][dim[1]]
        length = max(
            length + random.choice([-1, 1]) * random.choice([1, 2, 4, 16, 16 * (length // 64) or 1]), 0
        )
        lengths = tuple(length if i == dim[1] else n for i, n in enumerate(call.shapes.lengths[dim[0]]))
        shapes = replace(call.shapes, lengths={**call.shapes.lengths, dim[0]: lengths})
        inputs = {name: np.zeros(shapes.of(name), values.dtype) for name, values in base.inputs.items()}
        try:
            trial = replace(base, inputs=inputs).fitted(self.spec)
            old, new = ([plan.kernels for _, plan in self._plans(own)] for own in (base, trial))
            return trial if new == old else base
        except CallError:
            return base

    def problem(self, trial: Trial, accuracy: bool) -> str | None:
        if passes := Passes.of(self.spec, trial, self.device.target):
            return self._problem_in_passes(passes, accuracy)
        return self._ran(self.spec, trial, accuracy)[0]

    def _problem_in_passes(self, passes: Passes, accuracy: bool) -> str | None:
        specs, kept = passes.specs, ", ".join(f"`{name}`" for name in passes.specs.kept)
        problem, results = self._ran(specs.forward, passes.forward, accuracy)
        if problem:
            return f"under autograd, in the forward pass that keeps {kept}, {problem}"
        backward = passes.backward(dict(zip(specs.forward.outputs, results, strict=True)))
        problem, results = self._ran(specs.backward, backward, accuracy)
        if problem:
            return f"under autograd, in the backward pass that reads {kept}, {problem}"
        # Near overflow or a tie, two passes may round one value in two ways, and be far from any one pass.
        if accuracy and (problem := passes.judge(passes.trial.call(self.spec)).fault_in(results)):
            return f"under autograd, the two passes that share {kept} are not the plain gradient: {problem}"
        return None

    def _ran(self, spec: Spec, trial: Trial, accuracy: bool) -> tuple[str | None, list[Array]]:
        """What is wrong with one call, and its results."""
        call = trial.call(spec)
        judge = Judge.of(call)
        arguments = judge.arguments
        if problem := broken_law(arguments) or (
            self._disagreement(judge, trial) if spec is self.spec else None
        ):
            return problem, []
        try:
            results = self.device.run(spec, trial)
        except KernelFault as fault:
            return str(fault), []
        if problem := judge.fault_in(results) or (judge.inaccuracy_in(results) if accuracy else None):
            return broken_law(arguments, any_values=True) or problem, []
        if spec.is_backward == self.spec.is_backward and all(
            np.isfinite(x).all() for x in call.arrays.values()
        ):
            # A broadcast input or a number repeats itself, so that ties and cancellations are the rule.
            read = {node.name for node in call.program.nodes if isinstance(node, Input)}
            repeated = {name for name, view in trial.views.items() if view.broadcast} | call.constants
            is_ordinary = accuracy and read.isdisjoint(repeated)
            for tally in (self.finite, self.ordinary)[: 1 + is_ordinary]:
                tally.add(judge)
        return None, results

    def _disagreement(self, judge: Judge, trial: Trial) -> str | None:
        reference, arrays = self.reference, judge.arguments.arrays
        if reference is None:
            return None
        gradients = self.spec.inputs.keys() - self.spec.written.inputs.keys()
        if gradients.intersection(self._passable() or ()) - arrays.keys():  # It may have no default for one.
            return None

        def attempt(convert: Callable[[Array], Array]) -> str | None:
            given = {name: convert(array) for name, array in arrays.items()}
            required = [given.pop(name) for name, tensor in self.spec.inputs.items() if not tensor.optional]
            try:
                with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                    answer = reference(*required, **given, **trial.keywords)
            except Exception as error:  # noqa: BLE001
                # NumPy refuses many empty arrays for which the language has an answer.
                return f"your reference raised {error!r}." if all(a.size for a in arrays.values()) else None
            return judge.disagreement_with(answer)

        def precise(array: Array) -> Array:
            return array.astype(np.float64) if from_numpy(array.dtype).is_float else array.copy()

        # The question is what the spec means, so the reference's own rounding should not decide it.
        return attempt(precise) and attempt(np.copy)

    def _mismatch(self, trial: Trial, accuracy: bool, seed: int) -> Mismatch:
        if self.shrinks:
            trial = shrink(self.spec, trial, lambda smaller: bool(self.problem(smaller, accuracy)))
        problem = self.problem(trial, accuracy) or "a call gave a wrong result once, and then a right one."
        script = write_script(self.spec, [trial], self.device.name, self.reference is not None)
        return Mismatch(describe_failure(self.spec, trial, problem, self.device.name, seed, script))


def judge_of(op: Runnable, *args: Any, **keywords: Any) -> Judge:
    """The judge of one call on NumPy arrays."""
    return Judge.of(resolve(op.spec, args, keywords))
