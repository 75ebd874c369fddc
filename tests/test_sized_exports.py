"""An export with named lengths launches what its traces say, refuses what it cannot serve, and is right."""

import ctypes
import re
import subprocess
import sys
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import kgen
from kgen import ops
from kgen.cli.named import signature_of
from kgen.emit.render import render, template_of
from kgen.formulas.replaying import replay_of
from kgen.planning import plan_call
from kgen.runtime.arrays import aligned_empty
from kgen.runtime.emulator import emulate
from kgen.runtime.libraries import load_cupy
from kgen.target import Target
from kgen.tools import covering
from kgen.tools.effort import Rates, load_of
from kgen.tools.export import export, export_sized, written
from kgen.verify.devices import Mirror
from kgen.verify.judge import Judge
from kgen.verify.values import draw_values
from tests.helpers import ROOT, array, formula
from tests.test_export import needs_nvcc

SCALED = formula(
    "x.at(i=i + shift, outside=0) * bfloat16(gain) / sqrt(size(k))"
    " + maximum(mean(x, over=k), gain ** 2) * uniform(seed, into=i)",
    "float32[i, k]",
    x="float32[i, k]",
    params={"shift": 0, "gain": 1.5, "seed": 0},
)
SIGNATURES = {
    "scaled": (SCALED, "x=float32[rows,2*n+1] shift=3"),
    "decoding": (ops.attention, "query=bfloat16[2,8,1,64] key=bfloat16[2,2,n,64] value=bfloat16[2,2,n,64]"),
    "prefill": (ops.attention, "query=float16[4,n,64] key=float16[2,n,64] value=float16[2,n,64] causal=true"),
    "edges": (kgen.load(ROOT / "examples/edges.toml"), "image=uint8[1,h,w] taps=float32[5]"),
    "gradient": (ops.rms_norm.backward(), "x=bfloat16[rows,768] weight=bfloat16[768]"),
    "matmul": (ops.matmul, "a=float16[m,k] b=float16[k,64]"),
    "softmax": (ops.softmax, "x=float16[rows,n]"),
    "transpose": (ops.transpose, "x=float32[rows,n]"),
    "top": (ops.top_k, "x=float32[rows,n] count=4"),
}

# In place of CUDA. Each launch prints its grid and its numbers.
MOCK = r"""
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <iterator>
#include <limits>
#include <numeric>
#include <type_traits>
using uint8 = uint8_t;
using uint32 = uint32_t;
using uint64 = unsigned long long;
using int64 = long long;
using cudaStream_t = void*;
using cudaError_t = int;
struct bfloat16;
struct Divisor { int value; uint32 multiplier; };
enum { cudaSuccess, cudaErrorInvalidValue, cudaFuncAttributeMaxDynamicSharedMemorySize };
enum { cudaLaunchAttributeProgrammaticStreamSerialization };
struct cudaLaunchAttribute { int id; struct { int programmaticStreamSerializationAllowed; } val; };
struct cudaLaunchConfig_t { unsigned blocks, threads; size_t shared; void* stream; void* early; bool count; };
int cudaFuncSetAttribute(...) { return 0; }
struct uint4;
void clear_scratch() {}
template <typename T> void show(T value) {
  uint64 slot = 0;
  memcpy(&slot, &value, sizeof value);
  if (!std::is_pointer_v<T>) printf(" %llu", slot);
}
template <typename... Values>
int cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*)(), Values... values) {
  printf("%u %u", config->blocks, config->threads);
  (show(values), ...);
  return printf(";") < 0;
}
"""


def signature(name):
    op, words = SIGNATURES[name]
    return signature_of(op, words.split())


@cache
def covered(name):
    return covering.cover(signature(name), Target())


def c_arguments(sized, call, numbers, pointers):
    """As C's types, up to the scratch."""
    named, pitches = numbers[: len(sized.names)], numbers[len(sized.names) :]
    pitches, scalars = dict(zip(sized.pitched, pitches, strict=False)), pitches[len(sized.pitched) :]
    arguments = []
    for name, dtype in call.program.dtypes.items():
        arguments += [ctypes.c_void_p(pointers[name])]
        arguments += [ctypes.c_size_t(pitches[name] * dtype.size)] if name in pitches else []
    others = (ctypes.c_double(x) if isinstance(x, float) else ctypes.c_int64(x) for x in (*named, *scalars))
    return [*arguments, *others]


@pytest.mark.parametrize("name", ["scaled", "decoding"])
def test_the_dispatcher_launches_what_some_plans_replay_gives(name, tmp_path, capfd):
    sized, (plans, share) = signature(name), covered(name)
    assert share == 1
    source = written(sized, plans, Target(), "exported")["exported.cu"]
    kernels = "".join(f"void {entry}() {{}}\n" for entry in re.findall(r"^(\w+_kernel\d*)\(", source, re.M))
    host = f"{MOCK}{kernels}namespace exported_kernels {{\n{source[source.index('#define CHECK') :]}"
    build = [
        "g++",
        "-std=c++17",
        "-ffp-contract=off",
        "-shared",
        "-fPIC",
        "-xc++",
        "-",
        "-o",
        tmp_path / "host.so",
    ]
    subprocess.run(build, input=host, text=True, check=True)
    library, flush = ctypes.CDLL(tmp_path / "host.so"), ctypes.CDLL(None).fflush
    library.exported_scratch_bytes.restype = ctypes.c_size_t
    replays = [
        replay_of(plan.trace, (plan.executable, plan.scratch_bytes, plan.zeroed_bytes, True))
        for plan in plans
    ]

    def printed(executable, scratch, zeroed, _):
        grids = [(-(-zeroed // 4096), 256, zeroed // 16)] * bool(zeroed)
        grids += [(step.blocks, step.threads, *step.slots) for step in executable.steps]
        return "".join(f"{' '.join(map(str, grid))};" for grid in grids), scratch

    def launched(numbers):
        call, aligned = sized.open_call, ctypes.c_void_p(256)
        arguments = c_arguments(sized, call, numbers, dict.fromkeys(call.program.dtypes, 256))
        status = library.exported(*arguments, aligned, None)
        flush(None)
        return status, capfd.readouterr().out

    for draw in sized.draws(300, 2**33, varied=True):
        numbers = [x * 0.77 if isinstance(x, float) else x for x in draw.numbers]
        offers = dict(printed(*found) for replay in replays if (found := replay(*numbers)))
        status, launches = launched(numbers)
        assert (status, launches) == (1, "") if not offers else status == 0 and launches in offers
        scratch = library.exported_scratch_bytes(*map(ctypes.c_int64, numbers[: len(sized.names)]))
        assert scratch >= offers.get(launches, 0)
    for length in (0, -1, 2**31, 2**63 - 1):
        assert launched([length, *draw.numbers[1:]]) == (1, "")
    for lopsided in (own for own in sized.ladders(2**28) if own.size > 2**24):
        grids = launched(lopsided.numbers)[1].split(";")[:-1]
        assert max(int(grid.split()[0]) for grid in grids) >= 16, f"{lopsided} leaves the GPU idle"
    too_close = [*draw.numbers[: len(sized.names)], 0, *draw.numbers[len(sized.names) + 1 :]]
    assert launched(too_close) == (1, "")


def filled(sized, numbers, seed):
    """The call with these numbers, on pitched arrays in host memory."""
    call, random = sized.call(numbers), np.random.default_rng(seed)
    layouts = {**call.arrays, **dict(zip(call.program.outputs, call.outs, strict=True))}
    arrays = {}
    for name, layout in layouts.items():
        memory = aligned_empty((layout.span[1] - layout.address,), np.dtype("u1"))
        arrays[name] = np.ndarray(layout.shape, layout.dtype, memory, 0, layout.strides)
        arrays[name][...] = draw_values("normal", call.program.dtypes[name], layout.shape, random)
    return replace(call, arrays={name: arrays[name] for name in call.arrays}), arrays


def hold_to_numpy(sized, plan, draws):
    source = render(plan.call.program, plan.plan.kernels)
    replay = replay_of(plan.trace, (plan.executable, True))
    for draw in draws:
        (call, arrays), (found, _) = filled(sized, draw.numbers, 0), replay(*draw.numbers)
        steps = tuple(replace(step, entry=source.entries[int(step.entry)]) for step in found.steps)
        outs = [arrays[output] for output in call.program.outputs]
        results = emulate(replace(found, source=source.text, steps=steps), [*call.arrays.values()], outs)
        assert Judge.of(call).fault_in(results) is None


@pytest.mark.parametrize("name", ["scaled", "decoding", "matmul", "softmax"])
def test_each_plan_is_right_for_small_calls_that_it_serves(name):
    sized, draws = signature(name), signature(name).draws(100, 2**15, varied=True)
    for plan in covered(name)[0][:4]:
        hold_to_numpy(sized, plan, [draw for draw in draws if plan.serves(*draw.numbers)][:4])


@pytest.mark.parametrize(
    ("name", "kind"), [("matmul", "product"), ("softmax", "reduce"), ("transpose", "tile")]
)
def test_a_large_call_of_any_alignment_has_a_plan_for_large_calls(name, kind):
    large = [
        plan
        for plan in covered(name)[0]
        if any(kind in template_of(x.kernel) and not x.job.is_small for x in plan.plan.launches)
    ]
    draws = [d for d in signature(name).draws(300, 2**28, varied=True) if min(d.measures) >= 256]
    assert len(draws) > 20
    assert [draw for draw in draws if not any(plan.serves(*draw.numbers) for plan in large)] == []


@pytest.mark.parametrize("name", ["matmul", "softmax"])
def test_a_lopsided_call_has_a_plan_about_as_wide_as_pythons(name):
    sized, rates = signature(name), Rates(Target().multiprocessors)
    draws = [draw for draw in sized.ladders(2**28) if draw.size > 2**22 and draw.numbers[1] > 8]
    assert len(draws) > 20
    for draw in draws:
        own = rates.effort(map(load_of, plan_call(sized.call(draw.numbers), Target()).launches))
        assert min(plan.effort(draw, rates) for plan in covered(name)[0]) < 5 * own, draw


def test_the_best_of_rows_of_any_length_are_served():
    sized, (plans, share) = signature("top"), covered("top")
    assert share == 1
    draws = [draw for draw in sized.ladders(2**13) if draw.numbers[0] == 3]
    (plan, *_) = (plan for plan in plans if all(plan.serves(*draw.numbers) for draw in draws))
    assert len(draws) > 5
    hold_to_numpy(sized, plan, draws)


def test_the_header_names_every_argument():
    header = " ".join(written(signature("scaled"), covered("scaled")[0], Target(), None)["formula.h"].split())
    assert "size_t formula_scratch_bytes(int64_t rows, int64_t n);" in header
    assert "y: float32[rows, 2 * n + 1]" in header and "with shift = 3" in header
    assert (
        "int formula_launch( const float* x, size_t x_pitch, float* y, size_t y_pitch, int64_t rows, "
        "int64_t n, double gain, int64_t seed, void* scratch, struct CUstream_st* stream);"
    ) in header


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("x=float32[rows/2,4]", "a length of `x` is a number, a name"),
        ("x=float32[rows//0,4]", "a length of `x` is a number, a name"),
        ("x=float33[rows,4]", "unknown dtype"),
        ("x=float32[rows]", "takes 2 dimensions"),
        ("x=float32[rows,4] x=float32[4,4]", "given twice"),
    ],
)
def test_bad_words_are_refused(words, message):
    with pytest.raises(kgen.CallError, match=message):
        export_sized(signature_of(SCALED, words.split()), Target())


@pytest.mark.parametrize("name", ["int", "two words", "9lives", "cudaMalloc", "a;b"])
def test_a_name_that_c_cannot_have_is_refused(name):
    with pytest.raises(kgen.Error, match="Give another name"):
        export(ops.sum.resolve(array("float32", 9)), Target(), name)


def test_maths_that_the_host_lacks_is_refused():
    op = formula("x * silu(gain)", "float32[i]", x="float32[i]", params={"gain": 1.0})
    with pytest.raises(kgen.Error, match="cannot work out `silu`"):
        export_sized(signature_of(op, ["x=float32[n]"]), Target())


@needs_nvcc
def test_several_exports_link_into_one_program(tmp_path):
    words = ["x=float32[4096] --name first", "x=float16[n] --name gelu"]
    (tmp_path / "op.toml").write_text(
        '[types]\nT = "floats"\n[inputs]\nx = "T[i]"\n[outputs]\ny = "T[i]"\n[compute]\ny = "gelu(x)"\n'
    )
    for own in words:
        subprocess.run(
            [
                sys.executable,
                "-m",
                "kgen",
                "export",
                tmp_path / "op.toml",
                *own.split(),
                "--arch",
                "sm_90",
                "-o",
                tmp_path,
            ],
            cwd=ROOT,
            check=True,
        )
    (tmp_path / "main.c").write_text(
        '#include "first.h"\n#include "gelu.h"\n'
        "int main(void) { return !first(0, 0, 0, 0) || !gelu(0, 0, 5, 0, 0) || gelu_scratch_bytes(5); }\n"
    )
    line = ["nvcc", "-std=c++17", "-arch=sm_90", "first.cu", "gelu.cu", "main.c", "-o", "main"]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    assert subprocess.run([tmp_path / "main"], check=False).returncode == 0


def built(name, folder, *more):
    for file, text in written(signature(name), covered(name)[0], Target(), "exported").items():
        (folder / file).write_text(text)
    line = [
        "nvcc",
        "-std=c++17",
        "--fmad=false",
        "-gencode=arch=compute_90a,code=sm_90a",
        "--split-compile=4",
    ]
    subprocess.run(
        [*line, "-shared", "-Xcompiler=-fPIC", "exported.cu", *more, "-o", "exported.so"],
        cwd=folder,
        check=True,
    )
    library = ctypes.CDLL(folder / "exported.so")
    library.exported_scratch_bytes.restype = ctypes.c_size_t
    return library


@needs_nvcc
@pytest.mark.gpu
@pytest.mark.parametrize("name", SIGNATURES)
def test_it_is_right_at_any_size_and_pitch(name, tmp_path):
    cupy = load_cupy()
    if cupy.cuda.Device().compute_capability != "90":
        pytest.skip("these are planned for Hopper")
    sized, library = signature(name), built(name, tmp_path)
    for seed, draw in enumerate(
        sized.draws(50, 2**17 if name in ("prefill", "matmul") else 2**19, varied=True)
    ):
        (call, arrays), mirror = filled(sized, draw.numbers, seed), Mirror()
        pointers = {own: mirror.view(x).data.ptr for own, x in arrays.items()}
        size = library.exported_scratch_bytes(*map(ctypes.c_int64, draw.numbers[: len(sized.names)]))
        scratch = cupy.full(size, 0xAB, "u1")
        arguments = c_arguments(sized, call, draw.numbers, pointers)
        assert library.exported(*arguments, ctypes.c_void_p(scratch.data.ptr), None) == 0
        results = [mirror.fetched(arrays[output]) for output in call.program.outputs]
        assert Judge.of(call).fault_in(results) is None
        for output, result in zip(call.program.outputs, results, strict=True):
            arrays[output][...] = result
        assert mirror.is_faithful()
