"""What PyTorch can hide behind a tensor, or around a call, that a kernel given a pointer would miss."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from kgen.dtypes import named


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


def may_have_tangent(tensor: Any) -> bool:
    """In forward-mode differentiation. A transform such as `vmap` hides those of the tensors under it."""
    forward_ad = sys.modules["torch"].autograd.forward_ad
    return forward_ad._current_level >= 0 and (
        _is_transformed(tensor) or forward_ad.unpack_dual(tensor).tangent is not None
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
