"""An op: a spec that can be called."""

import os
import sys
from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kgen.call import Call, resolve, signature
from kgen.errors import CallError, SpecError
from kgen.lang.parse import check_tile_axes, parse_keys, parse_schedule, parse_text
from kgen.lang.program import validate
from kgen.lang.spec import Schedule, Spec
from kgen.lang.syntax import Site
from kgen.pipeline import compile_call
from kgen.plan.target import Target, target_for
from kgen.runtime import gpu, nvrtc
from kgen.runtime.arrays import HOST, aligned_empty, layout_of
from kgen.runtime.emulator import emulate
from kgen.runtime.executable import Executable

_MOST_REMEMBERED = 1024

# Runs an executable on inputs and on the arrays given as `out=`.
Runner = Callable[[Executable, Sequence[Any], Sequence[Any]], Sequence[Any]]


class Op:
    """Call it with NumPy or CuPy arrays. It runs where they live, and returns the same kind."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.name = self.__name__ = spec.name
        self.__doc__ = spec.doc
        self.__signature__ = signature(spec)
        self._result: Any = namedtuple("Result", spec.outputs) if len(spec.outputs) > 1 else None
        # For each form of call seen on a GPU: its launcher, and its inputs' places among the arguments.
        self._repeats: dict[tuple[Any, ...], tuple[gpu.Launcher, list[Any] | None]] = {}

    def __repr__(self) -> str:
        return f"<kgen op {self.name}{self.__signature__}>"

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        values = (*args, *keywords.values()) if keywords else args
        form = _form(values, keywords)
        repeat = self._repeats.get(form)
        if repeat is None:
            return self._first_call(args, keywords, form)
        launcher, places = repeat
        inputs = (
            values if places is None else [values[place] if type(place) is int else place for place in places]
        )
        if "out" not in keywords or (outs := keywords["out"]) is None:
            outputs = launcher.run(inputs)
        else:
            outs = outs if isinstance(outs, tuple | list) else (outs,)
            if gpu.may_share_memory(inputs, outs):
                return self._first_call(args, keywords, ())
            outputs = launcher.run(inputs, outs)
        return tuple.__new__(self._result, outputs) if self._result else outputs[0]

    def _first_call(self, args: tuple[Any, ...], keywords: Mapping[str, Any], form: tuple[Any, ...]) -> Any:
        given = resolve(self.spec, args, keywords)
        if given.device == HOST:
            return self.pack(run(given, Target(), emulate))
        nvrtc.warm_up()
        call = prepared(given)
        launcher = gpu.Launcher(compile_call(call, target_of(call)), call.device)
        inputs = [
            gpu.upload(a, call.device) if name in call.constants else a for name, a in call.arrays.items()
        ]
        if form and call is given:
            names = [*list(self.__signature__.parameters)[: len(args)], *keywords]
            places = [
                a if name in call.constants else names.index(name)
                for name, a in zip(call.arrays, inputs, strict=True)
            ]
            if len(self._repeats) >= _MOST_REMEMBERED:
                self._repeats.clear()
            in_order = len(places) == len(names) and all(
                type(p) is int and p == i for i, p in enumerate(places)
            )
            self._repeats[form] = launcher, None if in_order else places
        return self.pack(_delivered(given, launcher.run(inputs, call.outs)))

    def pack(self, outputs: Sequence[Any]) -> Any:
        """Outputs as a call returns them: one array, or a named tuple."""
        return self._result._make(outputs) if self._result else outputs[0]

    def source(self, /, *args: Any, **keywords: Any) -> str:
        """The CUDA that this call would run. For NumPy arrays, what an H100 would."""
        call = prepared(resolve(self.spec, args, keywords))
        return compile_call(call, target_of(call)).source

    def reference(self, /, *args: Any, **keywords: Any) -> Any:
        """NumPy's answer, worked out from the spec in float64 and rounded once."""
        from kgen.verify.reference import Arguments, reference

        call = resolve(self.spec, args, keywords)
        on_host = {
            name: array if isinstance(array, np.ndarray) else array.get()
            for name, array in call.arrays.items()
        }
        outputs = reference(Arguments(call.program, call.shapes, call.scalars, on_host))
        return self.pack(_delivered(call, outputs) if call.device == HOST else outputs)

    def emulate(self, /, *args: Any, **keywords: Any) -> Any:
        """Runs the CUDA source on the CPU, with every access checked. NumPy arrays in and out."""
        call = resolve(self.spec, args, keywords)
        if call.device != HOST:
            raise CallError(f"{self.name}: `emulate` takes NumPy arrays, but got CuPy ones. Use `.get()`.")
        return self.pack(run(call, Target(), emulate))

    def with_schedule(self, **keys: Any) -> "Op":
        """The same op with these `[schedule]` keys set, whichever schedule applies."""
        new = parse_schedule(keys, Site(self.name) / "schedule")
        old = (*self.spec.schedules, Schedule())
        changes = {key: getattr(new, key) for key in keys}
        spec = replace(
            self.spec, schedules=(new, *old) if new.when else tuple(replace(s, **changes) for s in old)
        )
        check_tile_axes(spec)
        if new.when:
            validate(spec)
        return Op(spec)


def _form(values: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Any, ...]:
    """Everything about some arguments but the contents of GPU arrays. Empty if that cannot be told."""
    cupy = sys.modules.get("cupy")
    if cupy is None:
        return ()
    form: list[Any] = [*keywords]
    for value in values:
        kind = type(value)
        if kind is cupy.ndarray:
            memory = value.data
            form.append((value.shape, value.strides, value.dtype, memory.ptr & 15, memory.device_id))
        elif kind is int:
            form.append(value)
        elif kind in (str, bool, type) or value is None or isinstance(value, np.dtype):
            form.append((kind, value))
        elif kind is float or isinstance(value, np.generic):
            form.append((kind, repr(value)))  # 0.0 equals -0.0, and NaN nothing.
        elif isinstance(value, tuple | list) and (items := _form(value, {})):
            form.append((list, items))
        else:
            return ()
    return tuple(form)


def target_of(call: Call) -> Target:
    return Target() if call.device == HOST else target_for(*gpu.properties(call.device))


def prepared(call: Call) -> Call:
    """The call itself, or one with copies of the arrays that a kernel cannot use as they are."""
    outs = [layout_of(out) for out in call.outs]
    usable = tuple(
        out if layout and layout.is_addressable else None for out, layout in zip(call.outs, outs, strict=True)
    )
    copies = {}
    for name, array in call.arrays.items():
        layout = layout_of(array)
        if (
            layout
            and name not in call.constants
            and (not layout.is_addressable or any(o and layout.overlaps(o) for o in outs))
        ):
            copies[name] = array.copy() if layout.device != HOST else _host_copy(array)
    if not copies and all(new is old for new, old in zip(usable, call.outs, strict=True)):
        return call
    return replace(call, arrays={**call.arrays, **copies}, outs=usable)


def run(given: Call, target: Target, runner: Runner) -> Sequence[Any]:
    """Runs a call in full, with nothing remembered."""
    call = prepared(given)
    inputs = [_host_copy(array) if name in call.constants else array for name, array in call.arrays.items()]
    return _delivered(given, runner(compile_call(call, target), inputs, call.outs))


def _host_copy(array: Any) -> Any:
    copy = aligned_empty(array.shape, array.dtype if array.dtype.isnative else array.dtype.newbyteorder("="))
    copy[...] = array
    return copy


def _delivered(call: Call, outputs: Sequence[Any]) -> list[Any]:
    for out, output in zip(call.outs, outputs, strict=True):
        if out is not None and out is not output:
            out[...] = output
    return [output if out is None else out for out, output in zip(call.outs, outputs, strict=True)]


def _checked(spec: Spec) -> Op:
    validate(spec)
    return Op(spec)


def load(path: str | os.PathLike[str]) -> Op:
    """The op in a TOML file, named after the file."""
    try:
        text = Path(path).read_text("utf-8-sig")
    except OSError as error:
        raise SpecError(f"{path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise SpecError(
            f"{path}: a spec is UTF-8 text, and this is not ({error}). Save it as UTF-8."
        ) from None
    return _checked(parse_text(text, Path(path).stem, str(path)))


def loads(text: str, name: str = "op") -> Op:
    """The op in some TOML text."""
    return _checked(parse_text(text, name, name))


def define(name: str, /, **keys: Any) -> Op:
    """An op from a spec's keys, given as Python values."""
    return _checked(parse_keys(keys, name, Site(name)))
