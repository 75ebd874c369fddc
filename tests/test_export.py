"""An exported call builds with nvcc alone, and gives the bits that Python gives."""

import shutil
import subprocess

import numpy as np
import pytest

from kgen import ops
from kgen.dtypes import DTYPES
from kgen.emit.library import identifiers
from kgen.target import Target
from kgen.tools.bench import Bench
from kgen.tools.export import export
from tests.helpers import array, formula
from tests.test_updates import ROWS

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")

CALLS = {
    "to_tensor": (ops.to_tensor, {"image": array("uint8", 3, 224, 224, 3)}),
    "min_max_loc": (
        ops.min_max_loc,
        {"image": array("float32", 1080, 1920), "mask": array("bool", 1080, 1920)},
    ),
    "mode": (ops.mode, {"x": array("int32", 64, 256, 256)}),
    "long mode": (ops.mode, {"x": array("int16", 3, 100_000)}),
    "clustered softmax": (ops.softmax, {"x": array("bfloat16", 300, 131072)}),
    "normalize_image": (
        ops.normalize_image,
        {"image": array("uint8", 5, 99, 101, 3), "mean": array("float32", 3), "std": array("float32", 3)},
    ),
    **{
        f"matmul {dtype}": (
            ops.matmul,
            {"a": array(dtype, 3, 1000, 1000), "b": array(dtype, 3, 1000, 1000), "activation": "gelu"},
        )
        for dtype in ("float32", "float16")
    },
    **{
        name: (
            ops.attention,
            {
                "query": array("bfloat16", 2, 8, queries, 64),
                **dict.fromkeys(["key", "value"], array("bfloat16", 2, 2, 3000, 64)),
                "causal": queries > 1,
            },
        )
        for name, queries in (("attention", 3000), ("decoding", 1))
    },
    "gradient": (
        ops.layer_norm.backward(),
        {
            "x": array("bfloat16", 3000, 768),
            **dict.fromkeys(["weight", "bias"], array("bfloat16", 768)),
            "grad_y": array("bfloat16", 3000, 768),
        },
    ),
    "put": (
        ROWS,
        {"x": array("float32", 9000, 64), "place": array("int64", 20_000), "v": array("float32", 20_000, 64)},
    ),
    "conv2d of few channels": (
        ops.conv2d,
        {"x": array("float16", 16, 61, 47, 3), "filter": array("float16", 5, 5, 3, 24), "pad": 2},
    ),
    "conv2d": (
        ops.conv2d,
        {
            "x": array("float16", 16, 61, 47, 64),
            "filter": array("float16", 3, 2, 64, 128),
            "stride": (1, 2),
            "pad": (2, 1),
        },
    ),
}

# Each argument is a file, which it uploads and, after two launches on dirty scratch, writes back.
PROGRAM = """
#include <cuda_runtime.h>
#include <fstream>
#include <sstream>
#include <vector>
#include "NAME.h"

struct Pointer {
  void* address;
  template <class T> operator T*() const { return static_cast<T*>(address); }
};

int main(int count, char** files) {
  std::vector<std::string> host(count);
  std::vector<Pointer> device(count);
  for (int i = 1; i < count; ++i) {
    std::ostringstream content;
    content << std::ifstream(files[i]).rdbuf();
    host[i] = content.str();
    cudaMalloc(&device[i].address, host[i].size());
    cudaMemcpy(device[i], host[i].data(), host[i].size(), cudaMemcpyDefault);
  }
  void* scratch;
  cudaStream_t stream;
  cudaMalloc(&scratch, UPPER_SCRATCH_BYTES);
  cudaMemset(scratch, 0xAB, UPPER_SCRATCH_BYTES);
  cudaStreamCreate(&stream);
  for (int run = 0; run < 2; ++run)
    if (NAME_launch(POINTERS, scratch, stream)) return 1;
  for (int i = 1; i < count; ++i) {
    if (cudaMemcpy(host[i].data(), device[i], host[i].size(), cudaMemcpyDefault)) return 2;
    std::ofstream(files[i]) << host[i];
  }
  device[1].address = nullptr;
  return NAME_launch(POINTERS, scratch, stream) == cudaErrorInvalidValue ? 0 : 3;
}
"""


def build(folder, call, target, *more):
    """With the command that the header gives."""
    files = export(call, target)
    for name, text in files.items():
        (folder / name).write_text(text)
    (line,) = (line for text in files.values() for line in text.splitlines() if line.startswith("//   nvcc"))
    command = [word for word in line.split()[1:] if not (more and word == "-c")]
    done = subprocess.run([*command, *more], cwd=folder, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr


@needs_nvcc
@pytest.mark.parametrize("name", ["min_max_loc", "matmul float16", "conv2d", "attention", "decoding"])
def test_it_builds_cleanly_and_its_header_is_c(name, tmp_path):
    op, arguments = CALLS[name]
    build(tmp_path, op.resolve(**arguments), Target())
    command = [
        "cc",
        "-std=c99",
        "-Wall",
        "-Werror",
        "-fsyntax-only",
        "-include",
        tmp_path / f"{op.name}.h",
        "-xc",
        "/dev/null",
    ]
    assert subprocess.run(command, check=False).returncode == 0


@pytest.mark.parametrize("name", CALLS)
def test_the_launcher_names_no_type_that_its_kernels_lack(name):
    op, arguments = CALLS[name]
    source = export(op.resolve(**arguments), Target())[f"{op.name}.cu"]
    kernels, launcher = source.split("// The launcher.")
    assert identifiers(launcher) & {*DTYPES, "Divisor", "TensorMap"} - {"bool"} <= identifiers(kernels)


@needs_nvcc
def test_the_launchers_own_names_are_ordinary_names(tmp_path):
    inputs = dict.fromkeys(
        ["stream", "scratch", "config", "new", "CHECK", "cudaSuccess", "uintptr_t", "clear", "clear_scratch"],
        "float32[i]",
    )
    op = formula(f"sum({' + '.join(inputs)}, over=i)", "float32[]", **inputs)
    build(tmp_path, op.resolve(*[array("float32", 10**6)] * len(inputs)), Target())
    assert (tmp_path / "formula.o").exists()


@needs_nvcc
@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_a_cpp_program_gets_pythons_bits(name, tmp_path):
    op, described = CALLS[name]
    bench = Bench(op, described, on_gpu=True)
    arrays = {name: array.get() for name, array in bench.call.arrays.items()}
    results = dict(zip(op.spec.outputs, op.unpack(op(**bench.sets[0])), strict=True))
    arrays |= {name: np.zeros(y.shape, y.dtype) for name, y in results.items() if name not in op.spec.updates}
    files = {name: tmp_path / f"{name}.bin" for name in arrays}
    for name, content in arrays.items():
        files[name].write_bytes(content.tobytes())
    pointers = ", ".join(f"device[{i + 1}]" for i in range(len(files)))
    program = PROGRAM.replace("NAME", op.name).replace("UPPER", op.name.upper()).replace("POINTERS", pointers)
    (tmp_path / "main.cpp").write_text(program)
    build(tmp_path, op.resolve(**described), bench.target, "main.cpp", "-o", "main")
    subprocess.run([tmp_path / "main", *files.values()], check=True)
    for name, result in results.items():
        file = files[op.spec.updates.get(name, name)]
        np.testing.assert_array_equal(
            np.fromfile(file, np.uint8), np.frombuffer(result.get().tobytes(), np.uint8)
        )
