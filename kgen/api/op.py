"""An op: a spec that can be called."""

import os
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial, reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kgen.api.autocast import casts
from kgen.api.caller import Caller, Places, Repeat, Veto, host_memory
from kgen.api.documentation import CudaSource, Text, docstring
from kgen.api.meta import without_meta_tensors
from kgen.api.recipes import Families, Recipe
from kgen.call import Call, bound_arguments, resolve, signature
from kgen.dtypes import BFLOAT16, FLOAT16
from kgen.errors import CallError, SpecError
from kgen.lang.derived import backward_spec
from kgen.lang.parse import listed, parse_keys, parse_text
from kgen.lang.program import validate
from kgen.lang.spec import Spec
from kgen.lang.syntax import Site
from kgen.pipeline import compile_call
from kgen.replays import traced_choice
from kgen.running import check_fit_on_host, delivered, prepared, run, target_of, to_host
from kgen.runtime.arrays import HOST, is_tensor
from kgen.runtime.emulator import emulate
from kgen.runtime.exchange import refuse_out
from kgen.runtime.forms import Form
from kgen.runtime.tensors import interception_test, is_old_batch, needs_gradient, untraced
from kgen.target import Target

if TYPE_CHECKING:
    from kgen.api.saving import Saving
    from kgen.api.torch_autograd import Recorder


class Op(Caller):
    """Call it with arrays of NumPy, CuPy, PyTorch or any library with DLPack. It runs where they live."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.__name__ = spec.name
        self.__doc__ = docstring(spec)
        self.__signature__ = signature(spec)
        # For calls under autograd: what is saved, the arguments' names, and the rest of a repeat.
        self._savings = Families[tuple["Saving", list[str], tuple[Places, Veto, int]]]()

    def __repr__(self) -> str:
        return f"<kgen op {self.name}{self.__signature__}>"

    def __reduce__(self) -> tuple[Callable[[bytes], "Op"], tuple[bytes]]:
        written = self.spec.written
        return _unpickled, (
            pickle.dumps((dict(written.keys), written.name, written.site, self.spec.derivations)),
        )

    def backward(self, wrt: str | Iterable[str] | None = None) -> "Op":
        """The op that gives `grad_NAME` for each float input, or for those in `wrt`.

        It takes this op's arguments and, by keyword, `grad_NAME` for each float output.
        """
        return op_of(backward_spec(self.spec, wrt))

    def _new_call(self, args: tuple[Any, ...], keywords: Mapping[str, Any], form: Form | None) -> Any:
        torch: Any = sys.modules.get("torch")
        if not hasattr(torch, "compiler"):  # It is not imported, or another thread is still at that.
            return super()._new_call(args, keywords, form)
        values = (*args, *keywords.values())
        if (
            torch.compiler.is_dynamo_compiling()
            or interception_test(autocast=True)()
            or any(map(is_old_batch, values))
        ):
            from kgen.api.torch_calls import plain_call

            if (result := plain_call(self, args, keywords)) is not None:
                return result
        with untraced():
            if any(is_tensor(value) and needs_gradient(value) for value in values):
                return self._recorded_call(args, keywords, form)
            return super()._new_call(args, keywords, form)

    def _recorded_call(self, args: tuple[Any, ...], keywords: Mapping[str, Any], form: Form | None) -> Any:
        """A new call that autograd is to record."""
        from kgen.api.saving import cheapest_saving

        spec, arguments = self.spec, bound_arguments(self.spec, args, keywords)
        names = [*list(arguments)[: len(args)], *keywords]
        given, read = {name: arguments[name] for name in names if name != "out"}, self._read(arguments)
        wrt = tuple(name for name in spec.inputs if is_tensor(v := arguments[name]) and needs_gradient(v))
        if any(out is not None for out in listed(arguments["out"])):
            refuse_out(self.name, wrt[0] if wrt else "out")
        views, exchange = self._exchanged(arguments | read, spec.updates.values())
        if read := read | exchange.as_own_tensors(wrt[0]):
            return self(**given | read)
        call = resolve(spec, (), views)
        with host_memory(self.name):
            recorder = self._recorder(saving := cheapest_saving(call, views, wrt), given)
            if form is not None and (recipe := Recipe.of(call, host_tensors=False)).suits_any_seeds:
                known = self._repeat_of(recipe, names, self._veto(call))
                self._remember(form, (recorder, *known))

                def choose(own: Mapping[str, Any]) -> "Saving":
                    own = self._exchanged(bound_arguments(spec, (), own))[0]
                    return cheapest_saving(resolve(spec, (), own), own, wrt)

                own = self._unseeded(names, arguments)
                trace = partial(traced_choice, spec, own, choose)
                self._savings.note(form, [*own.values()], trace, (saving, names, known))
            return self.pack(recorder.run([given[name] for name in recorder.names], None, call.seeds))

    def _recorder(self, saving: "Saving", arguments: Mapping[str, Any]) -> "Recorder":
        from kgen.api.torch_autograd import Recorder, UpdatingRecorder

        return (UpdatingRecorder if self.spec.updates else Recorder)(self.spec, saving, arguments, op_of)

    def _replayed(self, form: Form, values: Sequence[Any], keywords: Mapping[str, Any]) -> Repeat | None:
        if repeat := super()._replayed(form, values, keywords):
            return repeat
        if not (found := self._savings.replayed(form, values)):
            return None
        saving, names, (places, veto, weight) = found[1]
        if veto and veto():
            return None
        with untraced(), host_memory(self.name):
            given = {name: value for name, value in zip(names, values, strict=True) if name != "out"}
            return self._remember(form, (self._recorder(saving, given), places, veto, weight))

    def _veto(self, call: Call) -> Veto:
        dtypes = {name: dtype for name, dtype in call.program.inputs.items() if name not in call.constants}
        return interception_test(any(casts(self.spec, dtypes, low) for low in (BFLOAT16, FLOAT16)))

    def source(self, /, *args: Any, **keywords: Any) -> CudaSource:
        """The CUDA that this call would run. For arrays on the CPU and meta tensors, what an H100 would."""
        return CudaSource(compile_call(*self._described(args, keywords)).source)

    def explain(self, /, *args: Any, **keywords: Any) -> Text:
        """That CUDA's plan in words, as `kgen explain` prints it."""
        from kgen.explain.report import explain

        return Text(explain(*self._described(args, keywords)))

    def explain_passes(self, /, *args: Any, **keywords: Any) -> Text:
        """The program after each of the compiler's passes, as `kgen explain --passes` prints it."""
        from kgen.explain.passes import explain_passes

        return Text(explain_passes(*self._described(args, keywords)))

    def _described(self, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> tuple[Call, Target]:
        """A call that is planned and never run, so its tensors need no memory."""
        arguments = without_meta_tensors(self.spec, bound_arguments(self.spec, args, keywords))
        call = prepared(self.resolve(**arguments))
        return call, target_of(call)

    def reference(self, /, *args: Any, **keywords: Any) -> Any:
        """NumPy's answer, worked out from the spec in float64 and rounded once."""
        from kgen.verify.reference import Arguments, reference

        call = self.resolve(*args, **keywords)
        with host_memory(self.name):
            on_host = {name: to_host(array) for name, array in call.arrays.items()}
            outputs = reference(Arguments(call.program, call.shapes, call.scalars, on_host))
        return self.pack(call.fields(delivered(call.outs, outputs) if call.device == HOST else outputs))

    def emulate(self, /, *args: Any, **keywords: Any) -> Any:
        """Runs the CUDA source on the CPU, with every access checked. NumPy arrays in and out."""
        call = self.resolve(*args, **keywords)
        if call.device != HOST:
            raise CallError(f"{self.name}: `emulate` takes NumPy arrays, but got arrays on a GPU.")
        check_fit_on_host(call)
        with host_memory(self.name):
            return self.pack(call.fields(run(call, Target(), emulate)))

    def with_schedule(self, **keys: Any) -> "Op":
        """The same op with these `[schedule]` keys set, whichever schedule applies."""
        written, every = self.spec.written, listed(self.spec.keys.get("schedule", []))
        keys = {"backward": True, **keys} if self.spec.is_backward else keys
        old = [own for own in every if own.get("backward", False) == keys.get("backward", False)]
        if "when" in keys:
            schedules = [keys, *old]
        else:
            schedules = [
                {**schedule, **keys} for schedule in ([*old, {}] if all("when" in s for s in old) else old)
            ]
        schedules += [own for own in every if own not in old]
        return reduce(
            Op.backward,
            self.spec.derivations,
            define(written.name, **{**written.keys, "schedule": schedules}),
        )

    def as_torch(self, backward: Callable[..., Any] | None = None) -> Any:
        """A PyTorch custom op, which `torch.compile` can trace.

        Its gradient is derived, unless `backward` is a function or another op. That gets, by name, whichever
        it asks for of this op's arguments, its outputs, and `grad_NAME` for each output. It gives the inputs'
        gradients in order, or as fields named `grad_NAME`.
        """
        from kgen.api.torch_calls import custom_op

        return custom_op(self.key, backward)


# A worker unpickles the op again for every task, and should plan its calls only once.
@lru_cache(maxsize=256)
def _unpickled(state: bytes) -> Op:
    keys, name, site, derivations = pickle.loads(state)
    return reduce(Op.backward, derivations, Op(parse_keys(keys, name, site)))


# A derived op is asked for again at every step, and must remember its calls.
@lru_cache(maxsize=1024)
def op_of(spec: Spec) -> Op:
    return Op(spec)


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
