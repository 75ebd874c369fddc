"""How a call's executable becomes a launcher, and how calls of new shapes get one without being planned."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Generic, TypeVar

from kgen.api.writers import Launcher, with_gaps
from kgen.call import Call
from kgen.dtypes import Array
from kgen.formulas.replaying import Replay
from kgen.lang.program import BoundSpec, seed_params
from kgen.pipeline import compile_call
from kgen.replays import Family, traced
from kgen.running import check_fit_on_device, target_of
from kgen.runtime import cpu, gpu, nvrtc
from kgen.runtime.arrays import HOST
from kgen.runtime.executable import Executable
from kgen.runtime.forms import Form, family_of
from kgen.runtime.libraries import Library, library_of
from kgen.target import CPU, Target

_T = TypeVar("_T")
_MOST_FAMILIES = 64
# A call with more lengths, strides and items of lists is always planned.
_MOST_NUMBERS = 256


@dataclass(frozen=True)
class Recipe:
    """All that a launcher is made from, but for its executable. It holds none of the call's arrays."""

    program: BoundSpec
    target: Target
    device: int
    library: Library | None
    constants: Mapping[str, Array]
    # The inputs that are given as arrays, and whether those are tensors on the host.
    inputs: list[str]
    host_tensors: bool

    @classmethod
    def of(cls, call: Call, host_tensors: bool) -> "Recipe":
        constants = {name: array for name, array in call.arrays.items() if name in call.constants}
        inputs = [name for name in call.arrays if name not in constants]
        target, library = (
            (CPU, None) if call.device == HOST else (target_of(call), library_of(call.first_array))
        )
        return cls(call.program, target, call.device, library, constants, inputs, host_tensors)

    @property
    def suits_any_seeds(self) -> bool:
        """Under some switches a seed has another use, which no form tells."""
        return self.program.only_seeds.issuperset(seed_params(self.program.spec))

    def planned(self, call: Call) -> Launcher:
        if self.library:
            nvrtc.warm_up()
        check_fit_on_device(call)
        return self.launcher(compile_call(call, self.target))

    def launcher(self, executable: Executable) -> Launcher:
        if self.library:
            return with_gaps(
                gpu.Launcher(executable, self.device, self.library, self.constants), self.program
            )
        return with_gaps(cpu.Launcher(executable, self.constants, self.host_tensors), self.program)


class Families(Generic[_T]):
    """Those of one op's calls. A form ends with what describes each of the call's `values`."""

    def __init__(self) -> None:
        self._family = lru_cache(_MOST_FAMILIES)(lambda _: Family[_T]())

    def _located(self, form: Form, values: Sequence[Any]) -> tuple[Family[_T], list[Any]]:
        numbers: list[Any] = []
        start = len(form) - len(values)
        key: Hashable = form[:start], family_of(values, form[start:], numbers)
        return self._family(key), numbers

    def replayed(self, form: Form, values: Sequence[Any]) -> tuple[Any, _T] | None:
        family, numbers = self._located(form, values)
        return family.replayed(numbers)

    def note(
        self, form: Form, values: Sequence[Any], trace: Callable[[Collection[int]], Replay | None], beside: _T
    ) -> None:
        """Of a call that no replay served. `trace` is told which of its numbers may vary."""
        family, numbers = self._located(form, values)
        if len(numbers) <= _MOST_NUMBERS and family.is_due(numbers) and (replay := trace(family.varying)):
            family.add(replay, beside)


class NewShapes(Generic[_T]):
    """Launchers from replays."""

    def __init__(self) -> None:
        self._families = Families[tuple[Recipe, _T]]()

    def replayed(self, form: Form, values: Sequence[Any]) -> tuple[Launcher, Recipe, _T] | None:
        if not (found := self._families.replayed(form, values)):
            return None
        executable, (recipe, beside) = found
        return recipe.launcher(executable), recipe, beside

    def note(self, form: Form, arguments: Mapping[str, Any], recipe: Recipe, beside: _T) -> None:
        """Of a call that was planned. `arguments` has its values by name, in order."""
        if recipe.suits_any_seeds:
            trace = partial(traced, recipe.program.spec, arguments, recipe.target)
            self._families.note(form, [*arguments.values()], trace, (recipe, beside))
