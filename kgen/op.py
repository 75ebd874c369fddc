"""An op: a spec that can be called."""

import os
import pickle
from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from kgen.call import Call, bound_arguments, resolve, signature
from kgen.documentation import CudaSource, docstring
from kgen.errors import CallError, SpecError
from kgen.lang.parse import listed, parse_keys, parse_text
from kgen.lang.program import validate
from kgen.lang.spec import Spec
from kgen.lang.syntax import Site
from kgen.pipeline import compile_call
from kgen.running import check_fit_on_gpu, check_fit_on_host, delivered, prepared, run, target_of, to_host
from kgen.runtime import cpu, gpu, nvrtc
from kgen.runtime.arrays import HOST
from kgen.runtime.emulator import emulate
from kgen.runtime.exchange import Exchange, is_array
from kgen.runtime.forms import describers
from kgen.target import CPU, Target

_MOST_REMEMBERED = 1024

Launcher = gpu.Launcher | cpu.Launcher


class Op:
    """Call it with arrays of NumPy, CuPy, PyTorch or any library with DLPack. It runs where they live."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.name = self.__name__ = spec.name
        self.__doc__ = docstring(spec)
        self.__signature__ = signature(spec)
        self._result: Any = _result_type(tuple(spec.outputs)) if len(spec.outputs) > 1 else None
        # For each form of call seen: its launcher, and its arrays' places among the arguments.
        self._repeats: dict[object, tuple[Launcher, slice | list[int]]] = {}

    def __repr__(self) -> str:
        return f"<kgen op {self.name}{self.__signature__}>"

    def __reduce__(self) -> tuple[Callable[[bytes], "Op"], tuple[bytes]]:
        return _unpickled, (pickle.dumps((dict(self.spec.keys), self.name, self.spec.site)),)

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        # Every line here counts, since a small call is over in ten microseconds.
        values = (*args, *keywords.values()) if keywords else args
        try:
            form = (len(args), *keywords, *[describers[type(value)](value) for value in values])
        except (KeyError, RuntimeError):  # No form tells all about these arguments.
            form = None
        repeat = self._repeats.get(form)
        if repeat is None:
            return self._first_call(args, keywords, form)
        launcher, places = repeat
        inputs = values[places] if type(places) is slice else [values[place] for place in places]
        if "out" not in keywords or keywords["out"] is None:
            outputs = launcher.run(inputs)
        elif launcher.may_share_memory(inputs, outs := listed(keywords["out"])):
            return self._first_call(args, keywords, None)
        else:
            outputs = launcher.run(inputs, outs)
        return tuple.__new__(self._result, outputs) if self._result else outputs[0]

    def _first_call(self, args: tuple[Any, ...], keywords: Mapping[str, Any], form: object) -> Any:
        arguments, exchange = self._exchanged(args, keywords)
        if exchange.borrowed:
            return self.pack(exchange.finish(self.unpack(self(**arguments))))
        given = resolve(self.spec, (), arguments)
        call = prepared(given)
        launcher = _launcher(call)
        inputs = {name: array for name, array in call.arrays.items() if name not in call.constants}
        names = [*list(self.__signature__.parameters)[: len(args)], *keywords]
        if form and call is given:
            if len(self._repeats) >= _MOST_REMEMBERED:
                self._repeats.clear()
            places = [*map(names.index, inputs)]
            self._repeats[form] = launcher, slice(len(places)) if places == [*range(len(places))] else places
        outs = call.outs if any(out is not None for out in call.outs) else None
        return self.pack(delivered(given, launcher.run([*inputs.values()], outs)))

    def _exchanged(
        self, args: tuple[Any, ...], keywords: Mapping[str, Any]
    ) -> tuple[dict[str, Any], Exchange]:
        """The arguments by name, with every array as a view that a kernel can take."""
        arguments = bound_arguments(self.spec, args, keywords)
        outs = {f"out[{i}]": out for i, out in enumerate(listed(arguments["out"]))}
        values = {name: arguments[name] for name in self.spec.inputs} | outs
        arrays = {name: value for name, value in values.items() if is_array(value)}
        exchange = Exchange(self.name, arrays, [name for name in outs if name in arrays])
        values |= exchange.views
        out = None if arguments["out"] is None else tuple(values.pop(name) for name in outs)
        return arguments | {name: values[name] for name in self.spec.inputs} | {"out": out}, exchange

    def resolve(self, /, *args: Any, **keywords: Any) -> Call:
        return resolve(self.spec, (), self._exchanged(args, keywords)[0])

    def pack(self, outputs: Sequence[Any]) -> Any:
        """Outputs as a call returns them: one array, or a named tuple."""
        return self._result._make(outputs) if self._result else outputs[0]

    def unpack(self, result: Any) -> list[Any]:
        return list(result) if self._result else [result]

    def source(self, /, *args: Any, **keywords: Any) -> CudaSource:
        """The CUDA that this call would run. For arrays on the CPU, what an H100 would."""
        call = prepared(self.resolve(*args, **keywords))
        return CudaSource(compile_call(call, target_of(call)).source)

    def explain(self, /, *args: Any, **keywords: Any) -> str:
        """That CUDA's plan in words, as `kgen explain` prints it."""
        from kgen.tools.explain import explain

        call = prepared(self.resolve(*args, **keywords))
        return explain(call, target_of(call))

    def reference(self, /, *args: Any, **keywords: Any) -> Any:
        """NumPy's answer, worked out from the spec in float64 and rounded once."""
        from kgen.verify.reference import Arguments, reference

        call = self.resolve(*args, **keywords)
        on_host = {name: to_host(array) for name, array in call.arrays.items()}
        outputs = reference(Arguments(call.program, call.shapes, call.scalars, on_host))
        return self.pack(delivered(call, outputs) if call.device == HOST else outputs)

    def emulate(self, /, *args: Any, **keywords: Any) -> Any:
        """Runs the CUDA source on the CPU, with every access checked. NumPy arrays in and out."""
        call = self.resolve(*args, **keywords)
        if call.device != HOST:
            raise CallError(f"{self.name}: `emulate` takes NumPy arrays, but got arrays on a GPU.")
        check_fit_on_host(call)
        return self.pack(run(call, Target(), emulate))

    def with_schedule(self, **keys: Any) -> "Op":
        """The same op with these `[schedule]` keys set, whichever schedule applies."""
        old = listed(self.spec.keys.get("schedule", []))
        if "when" in keys:
            schedules = [keys, *old]
        else:
            schedules = [
                {**schedule, **keys} for schedule in ([*old, {}] if all("when" in s for s in old) else old)
            ]
        return define(self.name, **{**self.spec.keys, "schedule": schedules})

    def as_torch(self, backward: Callable[..., Any] | None = None) -> Any:
        """A PyTorch custom op, which `torch.compile` can trace.

        `backward` is a function or another op. It gets, by name, whichever it asks for of this op's
        arguments, its outputs, and `grad_NAME` for each output. It gives the inputs' gradients in order,
        or as fields named `grad_NAME`.
        """
        from kgen.torch_ops import custom_op

        return custom_op(self, backward)


def _launcher(call: Call) -> Launcher:
    constants = {name: array for name, array in call.arrays.items() if name in call.constants}
    if call.device == HOST:
        check_fit_on_host(call)
        return cpu.Launcher(compile_call(call, CPU), constants)
    nvrtc.warm_up()
    check_fit_on_gpu(call, call.device)
    like = next(
        array
        for array in (*call.arrays.values(), *call.outs)
        if is_array(array) and not any(array is c for c in constants.values())
    )
    return gpu.Launcher(compile_call(call, target_of(call)), call.device, like, constants)


@lru_cache(maxsize=1024)
def _result_type(fields: tuple[str, ...]) -> Any:
    """A named tuple that pickles, though no module has its class."""
    members = {"__slots__": (), "__reduce__": lambda result: (_result, (fields, tuple(result)))}
    return type("Result", (namedtuple("Result", fields),), members)


def _result(fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return _result_type(fields)._make(values)


# A worker unpickles the op again for every task, and should plan its calls only once.
@lru_cache(maxsize=256)
def _unpickled(state: bytes) -> Op:
    return Op(parse_keys(*pickle.loads(state)))


def _checked(spec: Spec) -> Op:
    validate(spec)
    return Op(spec)


def read_spec(path: str | os.PathLike[str]) -> str:
    try:
        return Path(path).read_text("utf-8-sig")
    except OSError as error:
        raise SpecError(f"{path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise SpecError(
            f"{path}: a spec is UTF-8 text, and this is not ({error}). Save it as UTF-8."
        ) from None


def load(path: str | os.PathLike[str]) -> Op:
    """The op in a TOML file, named after the file."""
    return _checked(parse_text(read_spec(path), Path(path).stem, str(path)))


def loads(text: str, name: str = "op") -> Op:
    """The op in some TOML text."""
    return _checked(parse_text(text, name, name))


def define(name: str, /, **keys: Any) -> Op:
    """An op from a spec's keys, given as Python values."""
    return _checked(parse_keys(keys, name, Site(name)))
