"""Calls that are written out in one line, so that a test does not depend on what a seed draws."""

import re
from dataclasses import dataclass, fields

import numpy as np

import kgen
from kgen.dtypes import DTYPES
from kgen.lang.spec import Schedule
from kgen.pipeline import compile_call
from kgen.planning import plan_call
from kgen.running import prepared
from kgen.target import CPU, Target
from kgen.verify.check import Checker
from kgen.verify.coverage import features
from kgen.verify.devices import Device
from kgen.verify.toys import TOY
from kgen.verify.trial import Trial
from kgen.verify.values import KINDS, RANDOM_KINDS
from kgen.verify.views import View


@dataclass(frozen=True)
class NamedCall:
    op: kgen.Op
    trial: Trial
    on_cpu: bool = False

    def device(self, edit=str):
        return Device("cpu", CPU, edit) if self.on_cpu else Device("emulator", Target(), edit)

    def planned(self):
        return prepared(self.trial.call(self.op.spec)), self.trial.target(self.device().target)

    def source(self):
        return compile_call(*self.planned()).source

    def paths(self):
        call, target = self.planned()
        return {
            name for group, name in features(self.trial, call, plan_call(call, target)) if group == "paths"
        }

    def problem(self, edit=str, rounds=range(1)):
        """What the checker first finds wrong. In a round, the first input takes every kind of value."""
        checker, lead = Checker(self.op.spec, self.device(edit)), next(iter(self.trial.inputs))
        for turn in rounds:
            for number, kind in enumerate(KINDS):
                others = (kind, "normal", "small")[turn % 3]
                kinds = dict.fromkeys(self.trial.inputs, others) | {lead: kind}
                trial = self.trial.filled(kinds.get, turn * len(KINDS) + number)
                if problem := checker.problem(trial, accuracy={*kinds.values()} <= {*RANDOM_KINDS}):
                    return problem
        return None

    def arguments_text(self):
        """What `call` takes after the op."""
        trial = self.trial
        is_toy = TOY.keys() <= trial.toy.keys()
        changed = {key: value for key, value in trial.toy.items() if not is_toy or TOY.get(key, ()) != value}
        schedule = [
            (f.name, value) for f in fields(Schedule) if (value := getattr(trial.schedule, f.name, None))
        ]
        rest = {
            "views": {name: view for name, view in trial.views.items() if view != View()},
            "outs": dict(trial.outs),
            "schedule": {key: dict(value) if key == "tile" else value for key, value in schedule},
            "target": changed,
            "real": not is_toy,
            "cpu": self.on_cpu,
        }
        inputs = {name: f"{values.dtype}{list(values.shape)}" for name, values in trial.inputs.items()}
        given = {**inputs, **trial.keywords, **{key: value for key, value in rest.items() if value}}
        return ", ".join(f"{key}={value!r}" for key, value in given.items()).replace("'", '"')


def call(op, /, *, views=(), outs=(), schedule=None, target=(), real=False, cpu=False, **arguments):
    """As in `call("sum", x="float32[33, 70]", axis=1, views={"x": View(offset=1)}, schedule={"vector": 2})`.

    `op` is an op or a stock op's name. It is planned for the toy target, or with `real` for the true one,
    with the changes in `target`.
    """
    op = getattr(kgen.ops, op) if isinstance(op, str) else op
    inputs = {name: _zeros(arguments.pop(name)) for name in op.spec.inputs if name in arguments}
    if schedule:
        schedule = Schedule(**{**schedule, "tile": tuple(schedule.get("tile", {}).items())})
    toy = ({} if real else TOY) | dict(target)
    return NamedCall(op, Trial(inputs, arguments, dict(views), dict(outs), schedule, toy), cpu)


def _zeros(text):
    dtype, *lengths = re.findall(r"\w+", text)
    return np.zeros([*map(int, lengths)], DTYPES[dtype].numpy)
