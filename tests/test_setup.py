"""Other drivers and GPUs than this machine's."""

import os
import re
import shutil
import subprocess
from types import SimpleNamespace

import pytest

import kgen
from kgen.cli.terminal import target_named
from kgen.pipeline import compile_call
from kgen.runtime import gpu, nvrtc
from kgen.tools import doctor
from tests.helpers import ROOT, array


@pytest.mark.skipif(not shutil.which("make"), reason="no make")
@pytest.mark.parametrize(
    ("header", "capability", "extras"),
    [
        ("Driver Version: 570.86    CUDA Version: 12.8", "9.0", "demo,cuda12"),
        ("Driver Version: 580.65    CUDA Version: 13.0", "7.5", "demo,cuda13"),
        ("Driver Version: 580.65    CUDA Version: 13.0", "7.0", "demo,cuda12"),
        ("KMD Version: 610.43    CUDA UMD Version: 13.3", "12.1", "demo,cuda13"),
        ("KMD Version: 700.01    CUDA UMD Version: 14.0", "10.3", "demo,cuda13"),
        ("No devices were found", "", "demo"),
    ],
)
def test_make_installs_the_extra_for_the_driver_and_the_gpu(tmp_path, header, capability, extras):
    script = f'#!/bin/sh\nif [ $# = 0 ]; then echo "| {header} |"; else echo {capability}; fi\n'
    (tmp_path / "nvidia-smi").write_text(script)
    (tmp_path / "nvidia-smi").chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    steps = subprocess.check_output(["make", "-nB", "demo"], cwd=ROOT, env=environment, text=True)
    assert re.findall(r"-e '\.\[(.*)\]'", steps) == [extras]


@pytest.mark.parametrize("arch", ["sm_87", "sm_103a", "sm_121"])
def test_a_product_compiles_for_other_gpus(arch):
    pytest.importorskip("cuda.bindings.nvrtc")
    if nvrtc.version() < (12, 9):
        pytest.skip("this NVRTC is older than these GPUs")
    target, halves = target_named(arch), array("float16", 2048, 2048)
    source = compile_call(kgen.ops.matmul.resolve(halves, halves), target).source
    assert f".target {arch.rstrip('a')}" in nvrtc.ptx(source, target.arch)


@pytest.mark.parametrize(("arch", "remedy"), [(70, "the extra `cuda12`"), (990, "Upgrade")])
def test_a_gpu_that_nvrtc_does_not_know_gets_its_remedy(monkeypatch, arch, remedy):
    pytest.importorskip("cuda.bindings.nvrtc")
    if arch == 70 and nvrtc.version()[0] == 12:
        pytest.skip("this NVRTC knows sm_70")
    with pytest.raises(kgen.Error, match=f"does not know sm_{arch}.*{remedy}"):
        nvrtc.compile_cubin("", arch)
    runtime = SimpleNamespace(getDeviceCount=lambda: 2, driverGetVersion=lambda: 13000)
    cupy = SimpleNamespace(cuda=SimpleNamespace(runtime=runtime), __version__="14")
    monkeypatch.setattr(doctor, "load_cupy", lambda: cupy)
    monkeypatch.setattr(gpu, "has_gpu", lambda: True)
    monkeypatch.setattr(gpu, "describe", lambda device: {"name": b"GPU", "totalGlobalMem": 2**34})
    monkeypatch.setattr(gpu, "properties", lambda device: ((90, arch)[device], 80, 2048))
    ((works, detail),) = (finding for part, *finding in doctor.findings() if part == "NVRTC")
    assert not works and remedy in detail
