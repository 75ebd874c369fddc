"""Tensors on PyTorch's meta device, which have a layout and no memory, as arrays to plan a call for."""

import sys
from collections.abc import Mapping
from itertools import count
from typing import Any

from kgen.dtypes import named
from kgen.errors import CallError
from kgen.lang.parse import listed
from kgen.lang.spec import Spec
from kgen.runtime.arrays import is_tensor, phantom

# Phantoms lie this far apart, and beyond all real memory. One that overlapped an output would be copied.
_APART = 2**52


def without_meta_tensors(spec: Spec, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """If an input or an output is a meta tensor, every such tensor becomes a phantom, wherever it lives."""
    outs, addresses = listed(arguments["out"]), count(2**60, _APART)
    inputs = {name: arguments[name] for name in spec.inputs}
    if not any(is_tensor(value) and value.is_meta for value in (*inputs.values(), *outs)):
        return arguments

    def described(name: str, tensor: Any) -> Any:
        if not is_tensor(tensor) or tensor.layout is not sys.modules["torch"].strided or tensor.is_nested:
            return tensor
        if not (dtype := named(tensor.dtype)):
            raise CallError(f"{spec.name}: `{name}` has the dtype {tensor.dtype}, which kgen does not take.")
        strides = tuple(step * dtype.size for step in tensor.stride())
        address = next(addresses) + tensor.storage_offset() * dtype.size
        return phantom(dtype.numpy, tuple(tensor.shape), strides, address, writable=name == "out")

    out = None if arguments["out"] is None else tuple(described("out", out) for out in outs)
    return {**arguments, **{name: described(name, value) for name, value in inputs.items()}, "out": out}
