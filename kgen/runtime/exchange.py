"""Arrays of any library, as views that a kernel can take, and results as the kind that was given.

NumPy arrays, CuPy arrays and tensors on a GPU are taken as they are. The rest come in through DLPack or
`__cuda_array_interface__`, which make the current stream wait for whatever is still writing them.
"""

import sys
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kgen.errors import CallError
from kgen.runtime.arrays import is_cupy, is_tensor, layout_of, numpy_as_tensor, tensor_as_numpy
from kgen.runtime.libraries import library_of, load_cupy

# DLPack's numbers for memory that the host can read: its own, and pinned.
_ON_HOST, _ON_GPU = (1, 3), (2, 13)

# Their owners cannot know that a kernel still reads these views, so each is kept until its event.
_in_use: deque[tuple[Any, object]] = deque()
_releasing = threading.Lock()


def is_array(value: Any) -> bool:
    protocols = ("__dlpack__", "__cuda_array_interface__")
    return not isinstance(value, np.generic) and any(
        hasattr(type(value), p) or p in getattr(value, "__dict__", ()) for p in protocols
    )


def _is_read_only(array: Any) -> bool:
    """JAX says so only through this interface, and withholds that for bfloat16."""
    interface = getattr(array, "__cuda_array_interface__", None)
    return bool(interface["data"][1] if interface else hasattr(type(array), "__cuda_array_interface__"))


class Exchange:
    """`arrays` has a call's inputs, and then its outs, whose names are in `written`."""

    def __init__(self, op: str, arrays: Mapping[str, Any], written: Sequence[str]) -> None:
        self.op, self.arrays, self.written = op, arrays, written
        self.first: Any = next(iter(arrays.values()), None)
        self.views = {name: self._view(name, array) for name, array in arrays.items()}
        self.borrowed = [name for name, view in self.views.items() if view is not arrays[name]]

    def _view(self, name: str, array: Any) -> Any:
        if isinstance(array, np.ndarray):
            return array
        if is_tensor(array):
            array = self._plain_tensor(name, array)
            if not array.is_cuda:
                return tensor_as_numpy(array)
            return array if is_tensor(self.first) else load_cupy().from_dlpack(array.detach())
        if not is_cupy(array):
            array = self._imported(name, array)
        as_tensor = is_cupy(array) and is_tensor(self.first) and self.first.is_cuda
        return sys.modules["torch"].from_dlpack(array) if as_tensor else array

    def _plain_tensor(self, name: str, tensor: Any) -> Any:
        torch = sys.modules["torch"]
        if tensor.requires_grad and torch.is_grad_enabled():
            problem = "needs a gradient, which a plain call would drop. Use `as_torch()`, or `.detach()`"
        elif tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            problem = "is a sparse, nested or quantized tensor, and kgen takes dense ones"
        elif tensor.device.type not in ("cpu", "cuda"):
            problem = f"is on the device `{tensor.device}`, and kgen runs on CUDA GPUs and the CPU"
        elif layout_of(tensor) is None:
            problem = f"has the dtype {tensor.dtype}, which kgen does not take"
        elif tensor.is_neg() and name in self.written:
            problem = "is a negated view, which cannot be written to"
        else:
            return tensor.resolve_neg()
        raise CallError(f"{self.op}: `{name}` {problem}.")

    def _imported(self, name: str, array: Any) -> Any:
        place = array.__dlpack_device__()[0] if hasattr(array, "__dlpack__") else None
        if place not in (None, *_ON_HOST, *_ON_GPU):
            raise CallError(f"{self.op}: `{name}` is on a device that is neither a CUDA GPU nor the CPU.")
        try:
            if place in _ON_HOST:
                # NumPy's DLPack has no bfloat16.
                return np.asarray(array) if hasattr(array, "__array__") else np.from_dlpack(array)
            if name in self.written and _is_read_only(array):
                raise ValueError("it is read-only")
            return load_cupy().from_dlpack(array) if place else load_cupy().asarray(array)
        except (BufferError, TypeError, ValueError) as error:
            raise CallError(f"{self.op}: `{name}` cannot be shared with kgen: {error}.") from None

    def finish(self, outputs: Sequence[Any]) -> list[Any]:
        """The outputs of a call on the views, as the caller's own arrays or of the first one's kind."""
        given = {id(self.views[name]): self.arrays[name] for name in self.written}
        on_gpu = not isinstance(outputs[0], np.ndarray)
        if on_gpu:
            self._protect_borrowed(outputs[0])
        for array in filter(is_tensor, given.values()):
            sys.modules["torch"].autograd.graph.increment_version(array)
        return [
            given[id(output)] if id(output) in given else self._as_first(output, on_gpu) for output in outputs
        ]

    def _as_first(self, output: Any, on_gpu: bool) -> Any:
        first = self.first
        if is_tensor(first):
            return output if on_gpu else numpy_as_tensor(output)
        if isinstance(first, np.ndarray) or is_cupy(first) or not hasattr(first, "__array_namespace__"):
            return output
        namespace = first.__array_namespace__()
        return namespace.from_dlpack(output) if on_gpu else namespace.asarray(output)

    def _protect_borrowed(self, output: Any) -> None:
        cupy, layout = load_cupy(), layout_of(output)
        assert layout is not None
        with cupy.cuda.Device(layout.device):
            done = cupy.cuda.Event(disable_timing=True)
            cupy.cuda.runtime.eventRecord(done.ptr, library_of(output).stream(layout.device))
        if set(self.borrowed) & set(self.written):
            done.synchronize()  # No protocol lets us make the owner's stream wait.
        with _releasing:
            _in_use.append((done, [self.views[name] for name in self.borrowed]))
            while _in_use and _in_use[0][0].done:
                _in_use.popleft()
