"""The dtypes that an op's inputs take under `torch.autocast`."""

from collections.abc import Mapping
from functools import lru_cache

from kgen.dtypes import FLOAT32, DType
from kgen.ir import products
from kgen.lang.program import resolve_types, typical_program
from kgen.lang.spec import Spec


@lru_cache(maxsize=1024)
def has_matrix_product(spec: Spec) -> bool:
    return products.has_matrix_product(typical_program(spec).nodes)


def casts(spec: Spec, given: Mapping[str, DType], low: DType) -> dict[str, DType]:
    """The new dtype of each input that changes, where `low` is autocast's own.

    A spec with a matrix product takes `low` for float32. In any other, the inputs that share a type variable
    take the widest of their dtypes. One that is updated must stay itself, so others of its type follow it.
    A backward pass takes what its forward pass was given, and casts nothing.
    """
    if spec.origin:
        return {}
    fixed = {spec.inputs[name].type: given[name] for name in spec.updates.values() if name in given}
    wanted = _free_casts(spec, given, low) | {
        name: fixed[variable]
        for name, dtype in given.items()
        if (variable := spec.inputs[name].type) in fixed and dtype.is_float and fixed[variable].is_float
    }
    return {n: to for n, to in wanted.items() if to is not given[n] and n not in spec.updates.values()}


def _free_casts(spec: Spec, given: Mapping[str, DType], low: DType) -> dict[str, DType]:
    floats = {name: dtype for name, dtype in given.items() if dtype.is_float}
    shared: dict[str, set[DType]] = {}
    for name, dtype in floats.items():
        shared.setdefault(spec.inputs[name].type, set()).add(dtype)
    if not has_matrix_product(spec):
        widest = {name: _widest(shared[spec.inputs[name].type]) for name in floats}
        return {name: dtype for name, dtype in widest.items() if dtype is not floats[name]}
    bound = {spec.inputs[name].type: dtype for name, dtype in given.items()}
    bound |= {
        variable: low
        for variable, dtypes in shared.items()
        if dtypes <= {FLOAT32, low} and low in spec.types.get(variable, ())
    }
    types = resolve_types(spec, bound)
    return {n: low for n, dtype in floats.items() if dtype is FLOAT32 and types[spec.inputs[n].type] is low}


def _widest(dtypes: set[DType]) -> DType:
    """Neither 16-bit float holds the other."""
    size = max(dtype.size for dtype in dtypes)
    widest = [dtype for dtype in dtypes if dtype.size == size]
    return widest[0] if len(widest) == 1 else FLOAT32
