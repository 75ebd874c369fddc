"""Runs a spec on arrays, and remembers each form of call so that its repeats go straight to the launch."""

import threading
from collections import deque, namedtuple
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import count
from sys import modules
from typing import Any, Protocol
from weakref import WeakValueDictionary

from kgen.api.recipes import NewShapes, Recipe
from kgen.api.writers import Sharing, Writer
from kgen.call import Call, bound_arguments, resolve, seed_of, signature
from kgen.errors import OutOfHostMemory
from kgen.lang.parse import listed
from kgen.lang.program import seed_params
from kgen.lang.spec import Spec
from kgen.running import delivered, prepared
from kgen.runtime.arrays import is_tensor
from kgen.runtime.exchange import Exchange, is_array, python_value
from kgen.runtime.forms import Form, describers

# A call with long lists counts as one more for each so many items, since its form spells them all out.
_MOST_REMEMBERED, _ITEMS_IN_A_CALL = 1024, 32
_remembering = threading.Lock()

specs: "WeakValueDictionary[str, Spec]" = WeakValueDictionary()
_serials = count()

# Says that a remembered call cannot be repeated just now.
Veto = Callable[[], bool] | None
# It takes the arrays, no `out`, and the seeds.
Launch = Callable[[Sequence[Any], None, Sequence[int]], Sequence[Any]]


class Repeater(Protocol):
    def run(self, inputs: Sequence[Any], outs: None, seeds: Sequence[int], /) -> Sequence[Any]: ...


Runner = Repeater | Writer
# Where a call's arrays are among its arguments.
Places = slice | list[int]
# A form's runner, its arrays' places, its veto, and what it counts as.
Repeat = tuple[Runner, Places, Veto, int]


class Caller:
    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.name = spec.name
        # Its name in `specs`, since compiled PyTorch code can hold and compare only constants.
        self.key = f"{spec.name}#{next(_serials)}"
        specs[self.key] = spec
        self._result: Any = _result_type(tuple(spec.outputs)) if len(spec.outputs) > 1 else None
        self._repeats: dict[object, Repeat] = {}
        # Its keys, oldest first. A dictionary is slow to find its first key after many removals.
        self._forms: deque[Form] = deque()
        # A call that writes into its arguments has a way in which those share memory.
        self._new_shapes = NewShapes[tuple[Places, Veto, int, Sharing | None]]()
        self._new_launchers = NewShapes[None]()
        self._weight = 0
        # The params that a form leaves open, each with its place among the arguments and its default.
        self._seeds = [
            (name, [*signature(spec).parameters].index(name), spec.params[name].default)
            for name in seed_params(spec)
        ]

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        # Every line here counts, since a small call is over in ten microseconds.
        if "torch._dynamo" in modules and modules["torch"].compiler.is_dynamo_compiling():
            return self._new_call(args, keywords, None)
        form: Form | None
        values: Sequence[Any]
        seeds: Sequence[int] = ()
        try:
            if self._seeds:
                form, values, seeds = self._seeded_form(args, keywords)
            elif keywords:
                values = (*args, *keywords.values())
                form = (None, len(args), *keywords, *[describers[type(value)](value) for value in values])
            elif len(values := args) == 1:
                form = (describers[type(args[0])](args[0]),)
            else:
                form = tuple([describers[type(value)](value) for value in args])
        except (KeyError, RuntimeError):  # No form tells all about these arguments.
            form = None
        repeat = self._repeats.get(form)
        if repeat is None and not (form and (repeat := self._replayed(form, values, keywords))):
            return self._new_call(args, keywords, form)
        launcher, places, veto, _ = repeat
        if veto and veto():
            return self._new_call(args, keywords, form)
        inputs = values[places] if type(places) is slice else [values[place] for place in places]
        try:
            if type(launcher) is not Writer:
                outputs: Any = launcher.run(inputs, None, seeds)
            else:
                out = keywords.get("out")
                if (outputs := launcher.run(inputs, None if out is None else listed(out), seeds)) is None:
                    return self._new_call(args, keywords, form)
        except MemoryError:
            with host_memory(self.name):
                raise
        return tuple.__new__(self._result, outputs) if self._result else outputs[0]

    def _seeded_form(
        self, args: tuple[Any, ...], keywords: Mapping[str, Any]
    ) -> tuple[Form | None, list[Any], list[int]]:
        """A form that any seeds fit, the arguments in its order, and these seeds."""
        values, seeds = [*args, *keywords.values()], list[int]()
        for name, place, seed in self._seeds:
            if name in keywords:
                place = len(args) + [*keywords].index(name)
            if name in keywords or place < len(args):
                seed, values[place] = values[place], 0
            if (bits := seed_of(seed)) is None:
                return None, values, seeds
            seeds.append(bits)
        return (len(args), *keywords, *[describers[type(value)](value) for value in values]), values, seeds

    def _replayed(self, form: Form, values: Sequence[Any], keywords: Mapping[str, Any]) -> Repeat | None:
        """For a form that differs from earlier ones only in its lengths, strides and numbers."""
        if not (found := self._new_shapes.replayed(form, values)):
            return None
        launcher, recipe, (places, veto, weight, sharing) = found
        if sharing is None:
            return self._remember(form, (launcher, places, veto, weight))
        inputs = values[places] if type(places) is slice else [values[place] for place in places]
        writer = Writer(self.spec, recipe.inputs, inputs, listed(keywords.get("out")), recipe.device)
        writer.remember(sharing, launcher)
        return self._remember(form, (writer, places, veto, weight))

    def _new_call(self, args: tuple[Any, ...], keywords: Mapping[str, Any], form: Form | None) -> Any:
        """A call that is not known to repeat another. It is remembered if it has a form."""
        arguments = bound_arguments(self.spec, args, keywords)
        try:
            read = self._read(arguments)
            views, exchange = self._exchanged(arguments | read, self.spec.updates.values())
            host_tensors = not read and exchange.reads_only_host_tensors
            # No form has these arguments' values, or their owners' streams. What they became has one.
            if exchange.borrowed and not host_tensors:
                return self.pack(exchange.finish(self.unpack(self(**views))))
            if read:
                return self(**views)
            given = resolve(self.spec, (), views)
            call = prepared(given)
            recipe = Recipe.of(call, host_tensors)
            launcher, writes = recipe.planned(call), any(out is not None for out in call.destinations)
            arrays = [(arguments if host_tensors else call.arrays)[name] for name in recipe.inputs]
            if form is not None and call is given and recipe.suits_any_seeds:
                names = [*list(arguments)[: len(args)], *keywords]
                known = self._repeat_of(
                    recipe, names, self._veto(call) if is_tensor(exchange.first) else None
                )
                runner: Runner = (
                    Writer(self.spec, recipe.inputs, arrays, call.outs, call.device) if writes else launcher
                )
                runner, sharing = self._remember(form, (runner, *known))[0], None
                if isinstance(runner, Writer):
                    runner.remember(sharing := runner.sharing(arrays, call.outs), launcher)
                # Only arrays that are apart, or are the very same, stay so at other lengths.
                if not any(distance for _, _, distance in sharing or ()):
                    self._new_shapes.note(form, self._unseeded(names, arguments), recipe, (*known, sharing))
            outputs = launcher.run(arrays, call.fields(call.destinations) if writes else None)
            return self.pack(delivered(given.fields(given.destinations), outputs))
        except MemoryError:
            with host_memory(self.name):
                raise

    def _unseeded(self, names: Iterable[str], arguments: Mapping[str, Any]) -> dict[str, Any]:
        """These arguments, as their form has them."""
        return {name: 0 if name in seed_params(self.spec) else arguments[name] for name in names}

    def _repeat_of(self, recipe: Recipe, names: list[str], veto: Veto) -> tuple[Places, Veto, int]:
        """All but its runner. `names` are the arguments', as they came."""
        weight = 1 + sum(array.size for array in recipe.constants.values()) // _ITEMS_IN_A_CALL
        places = [*map(names.index, recipe.inputs)]
        return slice(len(places)) if places == [*range(len(places))] else places, veto, weight

    def _remember(self, form: Form, repeat: Repeat) -> Repeat:
        """Returns the form's own, which may be older."""
        forgotten = []
        with _remembering:
            if (known := self._repeats.setdefault(form, repeat)) is repeat:
                self._weight += repeat[-1]
                while self._forms and self._weight > _MOST_REMEMBERED:
                    forgotten.append(self._repeats.pop(self._forms.popleft()))
                    self._weight -= forgotten[-1][-1]
                self._forms.append(form)
        return known

    def launcher(self, arguments: Mapping[str, Any]) -> tuple[Launch, list[str]]:
        """What runs any call of this form on tensors, given those and the seeds, and their names in order."""
        try:
            form, values, _ = self._seeded_form((), arguments)
        except (KeyError, RuntimeError):
            form = None
        if form and (found := self._new_launchers.replayed(form, values)):
            return found[0].run, found[1].inputs
        views, exchange = self._exchanged(bound_arguments(self.spec, (), arguments))
        call = resolve(self.spec, (), views)
        recipe = Recipe.of(call, exchange.reads_only_host_tensors)
        if (
            prepared(call) is call
            and not self.spec.updates
            and (recipe.host_tensors or not exchange.borrowed)
        ):
            launcher = recipe.planned(call)
            if form:
                self._new_launchers.note(form, self._unseeded(arguments, arguments), recipe, None)
            return launcher.run, recipe.inputs
        others = {name: value for name, value in arguments.items() if name not in recipe.inputs}

        def launch(tensors: Sequence[Any], _: None, seeds: Sequence[int]) -> Sequence[Any]:
            given = zip((*recipe.inputs, *seed_params(self.spec)), (*tensors, *seeds), strict=True)
            return self.unpack(self(**others | dict(given)))

        return launch, recipe.inputs

    def _veto(self, call: Call) -> Veto:
        """For a call on tensors."""
        return None

    def _read(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The values now of the arrays that stand for numbers: params, and the items of lists."""
        spec, read = self.spec, {}
        for name, value in arguments.items():
            may_hold = isinstance(value, list | tuple) or (name not in spec.inputs and is_array(value))
            if may_hold and name != "out" and (plain := python_value(self.name, name, value)) is not value:
                read[name] = plain
        return read

    def _exchanged(
        self, arguments: dict[str, Any], updated: Collection[str] = ()
    ) -> tuple[dict[str, Any], Exchange]:
        """The arguments with every array as a view that a kernel can take."""
        outs = {f"out[{i}]": out for i, out in enumerate(listed(arguments["out"]))}
        values = {name: arguments[name] for name in self.spec.inputs} | outs
        arrays = {name: value for name, value in values.items() if is_array(value)}
        exchange = Exchange(self.name, arrays, [name for name in outs if name in arrays], updated)
        values |= exchange.views
        out = None if arguments["out"] is None else tuple(values.pop(name) for name in outs)
        return arguments | {name: values[name] for name in self.spec.inputs} | {"out": out}, exchange

    def resolve(self, /, *args: Any, **keywords: Any) -> Call:
        arguments = bound_arguments(self.spec, args, keywords)
        return resolve(self.spec, (), self._exchanged(arguments | self._read(arguments))[0])

    def pack(self, outputs: Sequence[Any]) -> Any:
        """Outputs as a call returns them: one array, or a named tuple."""
        return self._result(*outputs) if self._result else outputs[0]

    def unpack(self, result: Any) -> list[Any]:
        return list(result) if self._result else [result]


@contextmanager
def host_memory(op: str) -> Iterator[None]:
    """Says which op ran out of it. A GPU library's own error stays, since programs catch that by name."""
    try:
        yield
    except MemoryError as error:
        if type(error).__module__.partition(".")[0] not in ("builtins", "numpy"):
            raise
        detail = f" {error}." if str(error) else ""
        raise OutOfHostMemory(f"{op}: this process has run out of host memory.{detail}") from None


@lru_cache(maxsize=1024)
def _result_type(fields: tuple[str, ...]) -> Any:
    """A named tuple that pickles, though no module has its class."""
    members = {"__slots__": (), "__reduce__": lambda result: (_result, (fields, tuple(result)))}
    return type("Result", (namedtuple("Result", fields),), members)


def _result(fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return _result_type(fields)._make(values)
