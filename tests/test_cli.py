import json
import os
import shutil
import subprocess
import sys
import tomllib
from importlib.util import find_spec

import numpy as np
import pytest
from PIL import Image
from skimage import data

from kgen.resources import SPECS
from kgen.runtime.gpu import has_gpu
from tests.helpers import ROOT, STOCK
from tests.pages import blocks

EXPECTED = data.astronaut().transpose(2, 0, 1) / np.float32(255)


@pytest.fixture
def kgen(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    Image.fromarray(data.astronaut()).save(tmp_path / "my photo.png")

    def run(*words, **environment):
        environment = {**os.environ, **environment}
        command = [sys.executable, "-m", "kgen", *words]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
        )

    return run


def test_list(kgen):
    assert set(STOCK) <= set(kgen("list").stdout.split())


def test_gen(kgen, tmp_path):
    assert kgen("gen", "to_tensor").stdout == (ROOT / "generated/to_tensor.cu").read_text()
    kgen("gen", "sum", "x=float16[100000,100000]", "axis=0", "-o", "sum.cu")
    assert "const float16* __restrict__ x" in (tmp_path / "sum.cu").read_text()


def test_a_spec_as_windows_saves_it(kgen, tmp_path):
    text = (SPECS / "to_tensor.toml").read_text().replace("\n", "\r\n")
    (tmp_path / "to tensor-2.toml").write_bytes(text.encode("utf-8-sig"))
    assert "to_tensor_2_kernel(" in kgen("gen", "to tensor-2.toml").stdout


def test_run(kgen, tmp_path, device):
    kgen("run", "to_tensor", "image=my photo.png", "-o", "tensor.npy", "--device", device)
    np.testing.assert_array_equal(np.load(tmp_path / "tensor.npy"), EXPECTED, strict=True)
    kgen("run", "min_max", "image=tensor.npy", "-o", "both.npz", "--device", device)
    assert np.load(tmp_path / "both.npz")["max"].tolist() == [1, 1, 1]


@pytest.mark.parametrize(("mode", "channels"), [("P", 3), ("L", 1), ("RGBA", 4)])
def test_run_sees_an_images_colours(kgen, tmp_path, mode, channels):
    Image.new("RGB", (5, 4), "white").convert(mode).save(tmp_path / "white.png")
    kgen("run", "to_tensor", "image=white.png", "-o", "tensor.npy")
    np.testing.assert_array_equal(
        np.load(tmp_path / "tensor.npy"), np.ones((channels, 4, 5), np.float32), strict=True
    )


def test_a_new_spec_goes_through_the_workbench(kgen, tmp_path):
    kgen("new", "my op")
    assert kgen("new", "my op").returncode == 2
    assert json.loads((tmp_path / "kgen.schema.json").read_text())["title"] == "kgen spec"
    assert "ok my op" in kgen("check", "my op.toml", "--examples", "12").stdout
    assert "sm_80 with 108" in kgen("explain", "my op.toml", "--arch", "sm_80").stdout
    kgen("bench", "my op.toml", "x=float32[n,64]", "--sweep", "n=8,16", "--json", "b.json", "--plot", "b.png")
    assert [row["bytes"] for row in json.loads((tmp_path / "b.json").read_text())] == [4096, 8192]
    assert Image.open(tmp_path / "b.png").width > 100
    kgen("export", "my op.toml", "-o", "out")
    assert "int my_op_launch(" in (tmp_path / "out/my_op.h").read_text()


def test_ptx_and_sass_are_plain_in_a_pipe(kgen):
    pytest.importorskip("cuda.bindings.nvrtc")
    text = kgen("explain", "transpose", "--ptx", "--sass").stdout
    assert "ld.global" in text and "LDG.E" in text and "\x1b" not in text


@pytest.mark.gpu
@pytest.mark.alone
def test_tune_writes_its_winner(kgen, tmp_path):
    text = (SPECS / "to_tensor.toml").read_text() + "\n[schedule]\nvector = 1  # Slow.\nthreads = 32\n"
    (tmp_path / "slow.toml").write_text(text)
    if not find_spec("tomlkit"):  # Only `--write` needs it.
        assert tomllib.loads(kgen("tune", "slow.toml", "--seconds", "5").stdout)["schedule"][0]["when"]
        return
    assert "Added it" in kgen("tune", "slow.toml", "--seconds", "5", "--write").stderr
    tuned = (tmp_path / "slow.toml").read_text()
    assert 'when = "size(' in tuned and "# Slow." in tuned


def test_doctor_says_what_to_install(kgen):
    lines = " ".join(kgen("doctor", CXX="no-such-compiler").stdout.split())
    assert "C++ compiler missing" in lines and "Install g++" in lines and "cache ok" in lines


def test_check_exits_with_1_for_a_mismatch(kgen, tmp_path):
    (tmp_path / "wrong.toml").write_text("""
        inputs = { x = "int8[k]" }
        outputs = { y = "int64[]" }
        compute = { y = "mine(x, over=k)" }
        reducers.mine = { args = ["x"], empty.v = "1", lift.v = "x", combine.v = "a.v + b.v", finish = "v" }
    """)
    assert kgen("check", "max", "--examples", "20").returncode == 0
    done = kgen("check", "max", "wrong.toml", "--examples", "20", "--seed", "3")
    assert done.returncode == 1
    assert "ok max: 20 calls" in done.stdout and "FAILED wrong:" in done.stdout


@pytest.mark.parametrize(
    ("words", "environment", "message"),
    [
        ("gen softmx", {}, "Did you mean `softmax`?"),
        ("gen sum x=float[3]", {}, "unknown dtype `float`"),
        ("gen sum data.npy", {}, "NAME=VALUE"),
        ("run sum x=missing.npy -o y.npy", {}, "cannot read missing.npy"),
        ("run sum x=int8[3] -o y.npy", {}, "needs contents"),
        ("run min_max image=[[1]] -o y.npy", {}, "writes a .npz file"),
        ("run sum x=[1] -o nowhere/y.npy", {}, "cannot write"),
        ("explain sum --arch sm_12", {}, "takes one of sm_70"),
        ("bench sum --sweep n=1,2", {}, "no argument uses `n`"),
        ("tune sum --write", {}, "kgen new NAME --like sum"),
        ("check sum --device emulator", {"CXX": "no-such-compiler"}, "Install g++ or clang++"),
        *([] if has_gpu() else [("check sum --device gpu", {}, "Install")]),
    ],
)
def test_bad_input_exits_with_2(kgen, words, environment, message):
    done = kgen(*words.split(), **environment)
    assert done.returncode == 2
    assert message in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_installed_it_runs_outside_the_checkout(kgen, tmp_path, route):
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(ROOT, project, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))

    def run(*command):
        subprocess.run(command, cwd=project, check=True, capture_output=True)

    pip = [sys.executable, "-m", "pip"]
    if route == "wheel":
        run(*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", "dist", ".")
        (package,) = (project / "dist").glob("kgen_cuda-*.whl")
    else:
        for words in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "All"],
        ):
            run("git", *words)
        package = f"git+{project.as_uri()}"
    run(*pip, "install", "--no-deps", "--no-build-isolation", "--target", site, package)
    shutil.rmtree(project)
    # An editable install would supply any module that this one lacks, so running it proves too little.
    shipped = [*(ROOT / "kgen").rglob("*.py*"), *(ROOT / "templates").rglob("*.*"), *SPECS.glob("*")]
    names = [
        str(file.relative_to(ROOT)).removeprefix("kgen/")
        for file in shipped
        if "__pycache__" not in file.parts
    ]
    assert [name for name in names if not (site / "kgen" / name).exists()] == []
    assert (site / "bin/kgen").exists()
    kgen("run", "to_tensor", "image=my photo.png", "-o", "tensor.npy", PYTHONPATH=str(site))
    np.testing.assert_array_equal(np.load(tmp_path / "tensor.npy"), EXPECTED)
    if find_spec("torch"):
        ((_, example),) = blocks("python", ["README"])
        program = [sys.executable, "-c", f"{example}print(kgen.__file__)"]
        printed = subprocess.check_output(
            program, cwd=tmp_path, env=os.environ | {"PYTHONPATH": site}, text=True
        )
        assert printed.splitlines()[-1].startswith(str(site))
