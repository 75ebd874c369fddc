"""Device primitives and their twins, in kernels that are written by hand."""

import re
from types import SimpleNamespace

import numpy as np
import pytest

from kgen.dtypes import DTYPES
from kgen.emit.library import primitives_for
from kgen.emit.render import environment
from kgen.runtime import nvrtc
from kgen.runtime.emulator import emulate
from kgen.runtime.executable import Executable, Step
from kgen.runtime.gpu import Launcher
from tests.helpers import whole_numbers

FROM_REGISTERS = """
extern "C" __global__ void kernel(const uint32* a, const T* b, float* y) {
  auto& tile = dynamic_shared<SwizzledTile<T, COLUMNS, 32, DEPTH_MAJOR>>();
  for (int i = threadIdx.x; i < COLUMNS * 32; i += 128) *tile.at(i % COLUMNS, i / COLUMNS) = b[i];
  fence_for_async();
  __syncthreads();
  const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, pair = threadIdx.x % 4;
  uint32 words[2][4];
  float sums[COLUMNS / 2];
  for (int i = 0; i < 8; ++i) words[i / 4][i % 4] = a[(row + i % 2 * 8) * 16 + i / 2 * 4 + pair];
  settle_words(words);
  begin_products();
  for (int i = 0; i < 2; ++i) {
    wgmma_from_registers<T, DEPTH_MAJOR>(sums, words[i], descriptor(tile, 0, 16 * i), i);
  }
  commit_products();
  await_products<0>();
  settle(sums);
  for (int i = 0; i < COLUMNS / 2; ++i) {
    y[(row + i / 2 % 2 * 8) * COLUMNS + i / 4 * 8 + pair * 2 + i % 2] = sums[i];
  }
}
"""
EXP2 = """
extern "C" __global__ void kernel(const float* x, float* y) {
  for (int i = threadIdx.x; i < 1024; i += 128) y[i] = quick_exp2(x[i]);
}
"""
EVERY_FLOAT = """
extern "C" __global__ void kernel(float* y) {
  float worst = 0;
  for (uint64 bits = blockIdx.x * 256 + threadIdx.x; bits >> 32 == 0; bits += 1024 * 256) {
    const float x = __uint_as_float(bits), ours = %s(x);
    const double exact = %s(double(x)), ulp = ldexp(1.0, max(ilogb(exact), -126) - 23);
    const bool is_alike = exact != exact ? ours != ours : ours == ours && signbit(ours) == signbit(x);
    worst = is_alike ? fmaxf(worst, %s) : 1e9f;
  }
  y[blockIdx.x * 256 + threadIdx.x] = worst;
}
"""
# Without what the manual allows it below zero, and near underflow.
GELU_ERROR = "fabs(ours - exact) / (ulp + fabs(x) * 0x1p-149) - (x < 0) * 2.0 * x * x"


def source_of(kernel, *forms):
    instructions = [environment().get_template("wgmma.cu.j2").render(form) for form in forms]
    needed = primitives_for(kernel)
    return "\n".join([*needed, *instructions, kernel])


def emulated(source, shape, threads=128, maps=(), seed=0, **inputs):
    step = Step("kernel", 1, threads, 1, 32768, False, (*inputs, "y"), maps, (), "")
    executable = Executable(source, (step,), tuple(inputs), {"y": (shape, np.dtype(np.float32))}, {}, {})
    return emulate(executable, list(inputs.values()), [None], seed)[0]


@pytest.mark.parametrize(
    ("dtype", "depth_major", "columns"), [("float16", True, 40), ("bfloat16", False, 128)]
)
def test_wgmma_takes_its_rows_from_registers(dtype, depth_major, columns):
    rhs = SimpleNamespace(stored=DTYPES[dtype], depth_major=depth_major)
    names = f"using T = {dtype};\nconstexpr int COLUMNS = {columns}, DEPTH_MAJOR = {depth_major:d};"
    form = {"lhs": None, "rhs": rhs, "columns": columns, "total": DTYPES["float32"]}
    source = source_of(names + FROM_REGISTERS, form)
    a, b = whole_numbers("float32", 64, 32), whole_numbers("float32", 32, columns)
    stored = DTYPES[dtype].numpy
    np.testing.assert_array_equal(
        emulated(source, (64, columns), a=a.astype(stored), b=b.astype(stored)), a @ b
    )
    found = re.findall(
        rf"HGMMA\.64x{columns}x16\.F32(\S*) R\d+, R\d+, gdesc\[\w+\](\S*),", nvrtc.sass(source, 90)
    )
    assert found == [(".BF16" * (dtype == "bfloat16"), ".tnspB" * (not depth_major))] * 2


def test_the_quick_exponential_is_as_rough_in_the_emulator_as_a_gpu_may_be():
    edges = {0: 1, 1e-40: 1, -np.inf: 0, np.inf: np.inf, np.nan: np.nan, -126.5: 0, 128: np.inf}
    x = np.float32([*edges, *np.linspace(-125, 127, 1024 - len(edges))])
    y, rest = emulated(source_of(EXP2), x.shape, x=x), slice(len(edges), None)
    np.testing.assert_array_equal(y[: len(edges)], list(edges.values()))
    nearest = np.exp2(x[rest], dtype=np.float64).astype(np.float32)
    assert set(y[rest].view(np.int32) - nearest.view(np.int32)) == {-2, -1, 0, 1, 2}
    assert "MUFU.EX2" in nvrtc.sass(source_of(EXP2), 80)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ours", "exact", "error", "ulps"),
    [("quick_tanh", "tanh", "fabs(ours - exact) / ulp", 2), ("gelu", "gelu", GELU_ERROR, 8)],
    ids=["tanh", "gelu"],
)
def test_it_is_within_its_ulps_at_every_float(ours, exact, error, ulps):
    source = source_of(EVERY_FLOAT % (ours, exact, error))
    step = Step("kernel", 1024, 256, 1, 0, False, ("y",), (), (), "")
    executable = Executable(source, (step,), (), {"y": ((2**18,), np.dtype(np.float32))}, {}, {})
    (worst,) = Launcher(executable, 0).run([])
    assert 1 < float(worst.max()) <= ulps
