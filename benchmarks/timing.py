"""How a call is timed, and how one array is shared between libraries."""

import math
import statistics
from functools import cache, partial

import cupy
import torch

from kgen.dtypes import DTYPES
from kgen.tools.clock import median_microseconds

TURNS, ROUND_SECONDS = 5, 0.03
# Input sets are rotated until they add up to this, well past the L2 cache.
ROTATED_BYTES = 200 * 2**20
MOST_SETS = 256


def _synchronize(_):
    torch.cuda.synchronize()


def microseconds(call, input_sets, wait=_synchronize, round_seconds=ROUND_SECONDS):
    """The median over five rounds of back-to-back calls, with the output's allocation."""
    return median_microseconds([partial(call, *inputs) for inputs in input_sets], wait, round_seconds)


def side_by_side(runs, round_seconds=ROUND_SECONDS):
    """Calls and their input sets in turns, so that the changing speed of host and GPU affects all alike.

    A turn is five rounds. In shorter ones, a call that draws more power would slow the other's clock.
    """
    turns = [[microseconds(*run, round_seconds=round_seconds) for run in runs] for _ in range(TURNS)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


@cache
def copy_bytes_per_microsecond():
    source = torch.empty(2**30, dtype=torch.uint8, device="cuda").random_()
    target = torch.empty_like(source)
    return 2 * source.numel() / microseconds(target.copy_, [(source,)])


def floor_microseconds(arrays):
    return sum(array.nbytes for array in arrays) / copy_bytes_per_microsecond()


def verdict(time, target, bases):
    """Two cells of a table: the most time that a workload may take, and whether it took no more."""
    factor, base = target
    if math.isnan(most := factor * bases[base]):  # No peer was timed.
        return " | "
    return f"{most:.1f} ({factor:.3g} x {base}) | {'yes' if time <= most else f'{time / most - 1:.1%} over'}"


def random_tensor(dtype, shape, below=None):
    if dtype == "bool":
        return torch.rand(shape, device="cuda") < 0.5
    kind = getattr(torch, dtype)
    if kind.is_floating_point:
        return torch.randn(shape, dtype=kind, device="cuda")
    low, high = (
        (0, below) if below else (max(torch.iinfo(kind).min, -(2**15)), min(torch.iinfo(kind).max, 2**15))
    )
    return torch.randint(low, high, shape, dtype=kind, device="cuda")


def as_cupy(tensor):
    """The same memory and strides."""
    storage, size = tensor.untyped_storage(), tensor.element_size()
    memory = cupy.cuda.UnownedMemory(storage.data_ptr(), storage.nbytes(), tensor)
    pointer = cupy.cuda.MemoryPointer(memory, tensor.storage_offset() * size)
    dtype = DTYPES[str(tensor.dtype).removeprefix("torch.")].numpy
    return cupy.ndarray(tensor.shape, dtype, pointer, [stride * size for stride in tensor.stride()])


def as_torch(array):
    """The same memory, of a dense array."""
    raw = torch.as_tensor(array.reshape(-1).view(cupy.uint8), device="cuda")
    return raw.view(getattr(torch, array.dtype.name.replace("uint64", "int64"))).reshape(array.shape)


def listed(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def verify(name, results, expected):
    """Raises unless kgen's results are PyTorch's, which were worked out in more precision."""
    for result, wanted in zip(map(as_torch, listed(results)), listed(expected), strict=True):
        assert result.shape == wanted.shape, f"{name}: shape {result.shape}, expected {wanted.shape}"
        if result.is_floating_point():
            overflows = wanted.to(result.dtype).isinf()
            assert result[overflows].isinf().all() if overflows.any() else True, f"{name}: should overflow"
            result, wanted = (
                (torch.where(overflows, 0, values) for values in (result, wanted))
                if overflows.any()
                else (result, wanted)
            )
            error = torch.linalg.vector_norm(result.to(wanted.dtype) - wanted, dtype=torch.float64)
            scale = torch.linalg.vector_norm(wanted, dtype=torch.float64)
            allowed = max(torch.finfo(result.dtype).eps, 2e-4 if result.numel() < 100 else 1e-5) * scale
            assert error <= allowed, f"{name}: relative error {error / scale:.1e}"
        else:
            # Only a near tie between two rounded distances may pick another index.
            wrong = torch.count_nonzero(result != wanted.to(result.dtype)).item()
            assert wrong <= result.numel() * 1e-5 * name.startswith("nearest"), (
                f"{name}: {wrong} elements differ"
            )


def free_memory():
    cupy.get_default_memory_pool().free_all_blocks()
    torch.cuda.empty_cache()
