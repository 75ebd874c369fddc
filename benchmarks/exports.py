"""Times exports with named lengths in a C++ program, beside Python's calls on the same arrays."""

import statistics
import struct
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from random import Random

import torch

import kgen
from benchmarks.formulas import relative_error
from kgen.tools.clock import median_microseconds

EDGES = Path(__file__).parent.parent / "examples" / "edges.toml"
_EXPORTS = {
    "edges": [EDGES, "image=uint8[1,h,w]", "taps=float32[5]"],
    "decoding": ["attention", "query=bfloat16[8,32,1,128]", "key=bfloat16[8,8,n,128]", "value=bfloat16[8,8,n,128]"],
    "prefill": ["attention", "query=bfloat16[32,n,128]", "key=bfloat16[8,n,128]", "value=bfloat16[8,n,128]", "causal=true"],
}  # fmt: skip
_NVCC = ["nvcc", "-std=c++17", "-O2", "--fmad=false", "-gencode=arch=compute_90a,code=sm_90a"]
_IMAGES, _LONGEST, _DEPTH, _PITCH = 50, 8192, 128, 512
# As in the program.
_CALLS = 20


def build(folder):
    def compiled(name):
        export = [sys.executable, "-m", "kgen", "export", *_EXPORTS[name], "--name", name, "--arch", "sm_90"]
        subprocess.run([*export, "-o", folder], check=True, stdout=sys.stderr)
        subprocess.run([*_NVCC, "--split-compile=4", "-c", f"{name}.cu"], cwd=folder, check=True)
        return f"{name}.o"

    with ThreadPoolExecutor() as pool:
        objects = [*pool.map(compiled, _EXPORTS)]
    program = [Path(__file__).with_suffix(".cu"), *objects]
    subprocess.run([*_NVCC, "-I.", *program, "-o", "exports"], cwd=folder, check=True)


def _pitched(height, width, dtype):
    step = _PITCH // dtype.itemsize
    return torch.empty(1, height, width + -width % step, dtype=dtype, device="cuda")[..., :width]


def _calls(values):
    """Each line for the program, with Python's call for it."""
    random, edges = Random(0), kgen.load(EDGES)
    taps = torch.tensor([1, 4, 6, 4, 1], device="cuda") / 16
    for _ in range(_IMAGES):
        height, width = (int(200 * 30 ** random.random()) for _ in range(2))
        image, out = (_pitched(height, width, dtype) for dtype in (torch.uint8, torch.float32))
        image.copy_(values.view(torch.uint8)[: height * width].view(1, height, width))
        yield f"edges {height} {width}", partial(edges, image, taps, out=out)
    for name in ("decoding", "prefill"):
        for n in sorted({round(_LONGEST ** (step / 23)) for step in range(24)}):
            lengths = [(8, 32, 1), *[(8, 8, n)] * 2] if name == "decoding" else [(32, n), *[(8, n)] * 2]
            shapes = [torch.Size([*own, _DEPTH]) for own in lengths]
            arrays = [values[i * _DEPTH :][: own.numel()].view(own).clone() for i, own in enumerate(shapes)]
            yield f"{name} {n}", partial(kgen.ops.attention, *arrays, causal=name == "prefill")


def _times(call):
    """In a loop, and in a graph."""
    timed = partial(median_microseconds, wait=lambda _: torch.cuda.synchronize(), round_seconds=0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(_CALLS):
            call()
    return timed([call] * 3 * _CALLS), timed([graph.replay] * 3) / _CALLS


def compare(folder):
    values = torch.randn(8 * 8 * (_LONGEST + 1) * _DEPTH, dtype=torch.bfloat16, device="cuda")
    values.view(torch.uint8).cpu().numpy().tofile(folder / "values")
    ratios = {name: [] for name in _EXPORTS}
    pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
    with subprocess.Popen([folder / "exports", folder / "values"], **pipes) as program:
        for line, call in _calls(values):
            expected = call()
            _times(call)  # A GPU that has been idle runs faster at first.
            ours = _times(call)
            program.stdin.write(f"{line}\n".encode())
            program.stdin.flush()
            theirs = struct.unpack("2d", program.stdout.read(16))
            result = torch.frombuffer(bytearray(program.stdout.read(expected.nbytes)), dtype=expected.dtype)
            error = relative_error(result.cuda().view(expected.shape), expected.float())
            assert error <= torch.finfo(expected.dtype).eps, f"{line}: the results differ by {error:.1e}"
            ratios[line.split()[0]].append([a / b for a, b in zip(theirs, ours, strict=True)])
            print(line, *(f"{time:.1f}" for time in (*theirs, *ours)), f"{error:.0e}", file=sys.stderr)
    print("| C++ / Python | calls | in a loop, median | worst | in a graph, median | worst |")
    print("| --- |" + " --: |" * 5)
    for name, own in ratios.items():
        figures = (f"{f(way):.2f}" for way in zip(*own, strict=True) for f in (statistics.median, max))
        print(f"| {name} | {len(own)} | {' | '.join(figures)} |")


def run():
    with tempfile.TemporaryDirectory() as folder:
        build(Path(folder))
        compare(Path(folder))
