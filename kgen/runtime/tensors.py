"""What PyTorch can hide behind a tensor, or around a call, that a kernel given a pointer would miss."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from kgen.dtypes import named
from kgen.errors import CallError
from kgen.runtime.arrays import is_tensor


def why_unreadable(tensor: Any) -> str | None:
    """The end of a sentence about the tensor, unless its pointer and strides lead to its values."""
    torch = sys.modules["torch"]
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return "is a sparse, nested or quantized tensor, and kgen takes dense ones"
    if not (tensor.is_cuda or tensor.is_cpu):
        return f"is on the device `{tensor.device}`, and kgen runs on CUDA GPUs and the CPU"
    if not named(tensor.dtype):
        return f"has the dtype {tensor.dtype}, which kgen does not take"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"is a {type(tensor).__name__}, and kgen takes tensors that hold their own values"
    if _is_transformed(tensor) or (tensor.numel() and not _has_memory(tensor)):
        return "is a tensor with no storage of its own"
    return None


def _has_memory(tensor: Any) -> bool:
    try:
        return bool(tensor.untyped_storage().data_ptr())
    except RuntimeError:
        return False


def _is_transformed(tensor: Any) -> bool:
    return sys.modules["torch"]._C._functorch.is_functorch_wrapped_tensor(tensor)  # type: ignore[no-any-return]


def needs_gradient(tensor: Any) -> bool:
    return tensor.requires_grad and sys.modules["torch"].is_grad_enabled()  # type: ignore[no-any-return]


def is_old_batch(value: Any) -> bool:
    """Of the `vmap` that `is_grads_batched=` and `vectorize=` use, which is no transform."""
    return is_tensor(value) and sys.modules["torch"]._C._functorch.is_legacy_batchedtensor(value)


def refuse_tangents(op: str, values: Iterable[Any]) -> None:
    """Of forward mode. A transform such as `vmap` hides those of the tensors under it."""
    torch = sys.modules["torch"]
    forward_ad = torch.autograd.forward_ad
    if forward_ad._current_level < 0:
        return
    for value in values:
        if isinstance(value, (list, tuple)):
            refuse_tangents(op, value)
        elif isinstance(value, torch.Tensor) and (
            _is_transformed(value) or forward_ad.unpack_dual(value).tangent is not None
        ):
            raise CallError(
                f"{op}: kgen has no forward-mode derivatives, as `jvp` and `jacfwd` need, so a tangent "
                "would be dropped. Use reverse mode, or `.detach()`."
            )


@cache
def interception_test(autocast: bool) -> Callable[[], bool]:
    """Whether a tracer, a dispatch mode, a transform or (if asked) autocast must see each op.

    Every repeated call on tensors runs this test, so it has already looked up what it needs.
    """
    torch = sys.modules["torch"]
    modes, tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
    transforms, forward_ad = torch._C._are_functorch_transforms_active, torch.autograd.forward_ad
    casting = torch._C._is_any_autocast_enabled
    return lambda: (
        modes() or tracing() or transforms() or forward_ad._current_level >= 0 or (autocast and casting())
    )


@contextmanager
def untraced() -> Iterator[None]:
    """After a graph break, `torch.compile` would go on to trace kgen's own compiler."""
    set_tracer = sys.modules["torch"]._C._dynamo.eval_frame.set_eval_frame
    tracer = set_tracer(None)
    try:
        yield
    finally:
        set_tracer(tracer)
