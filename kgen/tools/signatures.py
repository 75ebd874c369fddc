"""A call with names among its lengths and integer params, and calls of it drawn at random."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, product
from random import Random
from typing import Any

from kgen.call import Call, resolve
from kgen.errors import CallError
from kgen.formulas.numbers import Formula, given
from kgen.formulas.traces import Trace
from kgen.lang.program import seed_params
from kgen.lang.spec import Spec
from kgen.replays import APART
from kgen.runtime.arrays import HOST, StandIn, layout_of
from kgen.tile.job import ceil_div

# No named length or pitch is larger.
LONGEST = 2**31 - 1
# The ranges that all the lengths of a drawn call may be in.
_USUAL = [*[(128, 2**13)] * 5, (1, 2**14), (8, 2**20)]
_ANY = [*[(1, 2**14)] * 3, (1, 2**20), (1, 2**28)]
# Each length climbs by this factor while the others stay at each of these, such as a batch of one.
_RUNG, _BESIDE = 1.7, (1, 2, 3, 8, 130)
# A last dimension this short holds channels, and belongs to the row.
_MOST_CHANNELS = 4
# How a drawn call lies in memory: what its lengths are multiples of, and what its pitches are, in bytes.
_DENSE, _ODD, _PADDED = 0, 1, 512
_LAYOUTS = ((1, _ODD), (1, _PADDED), (1, _DENSE), (16, _PADDED), (16, _DENSE))
# Lengths are drawn this many times for each call that the spec is hoped to take.
_TRIES = 200

Values = dict[str, Any]


@dataclass(frozen=True)
class Draw:
    numbers: tuple[Any, ...]
    # The same with odd pitches, whose plan is likely to serve any.
    general: tuple[Any, ...]
    # Draws with the same have rows that are aligned alike.
    layout: int
    # The bytes of its largest array.
    size: int
    # What tells its plans apart: each named length, and their product if there are several.
    measures: tuple[int, ...]


@dataclass(frozen=True)
class Signature:
    """Its numbers are those of the names, then the pitches in elements, and then the scalars."""

    spec: Spec
    lengths: Sequence[str]
    integers: Sequence[str]
    # The arguments for some values of those names. Of an array, only the dtype and shape count.
    arguments: Callable[[Mapping[str, int]], Mapping[str, Any]]

    @property
    def names(self) -> list[str]:
        return [*self.lengths, *self.integers]

    @cached_property
    def typical(self) -> Values:
        """Some values of the names that the spec takes."""
        errors, random = [], Random(0)
        for _ in range(_TRIES):
            values = self._names(random, 16, _USUAL)
            try:
                resolve(self.spec, (), self.arguments(values))
                return values
            except CallError as error:
                errors.append(error)
        raise errors[0]

    @cached_property
    def open_call(self) -> Call:
        trace = Trace()
        values = {name: given(trace, value) for name, value in self.typical.items()}
        assert all(values[name] >= 1 for name in self.lengths)
        return resolve(self.spec, (), self.arguments(values))

    @cached_property
    def pitched(self) -> dict[str, int]:
        """For each array of rows whose shape is not fixed: the dimension that counts its rows."""
        call, found = self.open_call, {}
        for name in [
            name for name in call.program.dtypes if name not in (*call.constants, *self.spec.updates)
        ]:
            shape = call.shapes.of(name)
            if len(shape) > 1 and Formula in map(type, shape):
                has_channels = len(shape) > 2 and type(shape[-1]) is int and shape[-1] <= _MOST_CHANNELS
                found[name] = len(shape) - 2 - has_channels
        return found

    @cached_property
    def scalars(self) -> dict[tuple[str, int | None], Any]:
        """Each float param or item of one, and each seed, with the value that it was given."""
        found: dict[tuple[str, int | None], Any] = {}
        for name, value in self.open_call.scalars.params.items():
            items = enumerate(value) if isinstance(value, tuple) else [(None, value)]
            is_seed = name in seed_params(self.spec) and type(value) is int
            found |= {(name, item): own for item, own in items if type(own) is float or is_seed}
        return found

    def call(self, numbers: Sequence[Any]) -> Call:
        rest = iter(numbers)
        arguments = dict(self.arguments({name: next(rest) for name in self.names}))
        pitches = {name: next(rest) for name in self.pitched}
        for name, item in self.scalars:
            own: Any = arguments.get(name) if item else self.open_call.scalars.params[name]
            arguments[name] = next(rest) if item is None else (*own[:item], next(rest), *own[item + 1 :])
        dense = resolve(self.spec, (), arguments)
        arrays = {
            name: self._stand_in(dense, name, pitches.get(name), APART * place)
            for place, name in enumerate(dense.program.dtypes, 1)
            if name not in (*dense.constants, *self.spec.updates)
        }
        outs = tuple(arrays.pop(name, None) for name in self.spec.outputs)
        return resolve(self.spec, (), arguments | arrays | {"out": outs})

    def _stand_in(self, call: Call, name: str, pitch: int | None, address: int) -> StandIn:
        dtype = call.program.dtypes[name]
        given = layout_of(call.arrays.get(name))
        shape, strides, step = given.shape if given else call.shapes.of(name), [], 1
        for place in reversed(range(len(shape))):
            if pitch is not None and place == self.pitched[name]:
                if pitch < step:
                    raise CallError(f"{self.spec.name}: the rows of `{name}` overlap.")
                step = pitch
            strides.append(step * dtype.size)
            step *= shape[place]
        return StandIn(dtype.numpy, shape, tuple(strides[::-1]), address, HOST)

    def _names(self, random: Random, multiple: int, ranges: Sequence[tuple[int, int]]) -> Values:
        shortest, longest = random.choice(ranges)

        def drawn() -> int:
            return int(shortest * (longest / shortest) ** random.random())

        values = {name: multiple * ceil_div(drawn(), multiple) for name in self.lengths}
        return values | {name: drawn() - 1 for name in self.integers}

    def draws(self, count: int, most_bytes: int, varied: bool) -> list[Draw]:
        """With `varied`, lengths have any alignment and range further, and arrays differ in their layouts."""
        random = Random(count)
        drawn = (self._draw(random, most_bytes, varied) for _ in range(_TRIES + 10 * count))
        return [*dict.fromkeys(islice(filter(None, drawn), count))]

    def ladders(self, most_bytes: int) -> list[Draw]:
        """Lopsided calls, which chance would seldom draw, at even steps that leave no wide gap."""
        random, rungs = Random(0), sorted({int(_RUNG**n) for n in range(int(math.log(LONGEST, _RUNG)))})
        calls = (
            self.typical | dict.fromkeys(self.lengths, other) | {name: length}
            for name, other, length in product(self.lengths, _BESIDE, rungs)
        )
        distinct = {tuple(values.values()): values for values in calls}.values()
        drawn = (
            self._laid_out(own, random.randrange(len(_LAYOUTS)), random, most_bytes, True) for own in distinct
        )
        return [*filter(None, drawn)]

    def _draw(self, random: Random, most_bytes: int, varied: bool) -> Draw | None:
        layout = random.randrange(len(_LAYOUTS))
        multiple = random.choice([1, 1, 1, 2, 4, 8, 16, 128]) if varied else _LAYOUTS[layout][0]
        values = self._names(random, multiple, _ANY if varied or len(self.lengths) < 2 else _USUAL)
        return self._laid_out(values, layout, random, most_bytes, varied)

    def _laid_out(
        self, values: Values, layout: int, random: Random, most_bytes: int, varied: bool
    ) -> Draw | None:
        try:
            call = resolve(self.spec, (), self.arguments(values))
        except CallError:
            return None
        dtypes, pitches, odd = call.program.dtypes, list[int](), list[int]()
        size = max(math.prod(call.shapes.of(name)) * dtype.size for name, dtype in dtypes.items())
        for number, (name, place) in enumerate(self.pitched.items()):
            _, unit = random.choice(_LAYOUTS) if varied and random.random() < 0.3 else _LAYOUTS[layout]
            row, step = math.prod(call.shapes.of(name)[place + 1 :]), _PADDED // dtypes[name].size
            # Two pitches that were equal by chance would have to be so in every call.
            spare = 2 * number + 1
            odd.append((row | 31) + 2 * spare)
            pitches.append({_DENSE: row, _ODD: odd[-1], _PADDED: (row // step + spare) * step}[unit])
        if not 0 < size <= most_bytes or max((*pitches, *odd), default=0) > LONGEST:
            return None
        lengths = [values[name] for name in self.lengths]
        numbers, general = ((*values.values(), *own, *self.scalars.values()) for own in (pitches, odd))
        alike = _PADDED if _LAYOUTS[layout][0] > 1 else _LAYOUTS[layout][1]
        return Draw(numbers, general, alike, size, (*lengths, *[math.prod(lengths)] * (len(lengths) > 1)))
