"""The sdist, its wheel and a git URL, in an environment of their own. ccache spares most compiling."""

import json
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest
import tiny
from package import vocabularies

from forerun import LLM

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

ROOT = Path(__file__).parents[2]
# These would point a command back at the checkout, or pin NumPy to this machine's CPU.
LEAKS = ("PYTHONPATH", "GIT_", "OPENBLAS_CORETYPE")
SCORE = """
import json, sys
from forerun import LLM, _native
print(json.dumps([_native.usable_isas(), LLM(sys.argv[1], threads=1, draft="off").score(sys.argv[2])]))
"""


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if not name.startswith(LEAKS)}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def pip(python, *arguments):
    return run(sys.executable, "-m", "pip", "--python", python, *arguments, cwd=python.parent)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The working tree as one commit, so that changes are tested before they are committed."""
    path = tmp_path_factory.mktemp("clone")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    run(*git, "init", cwd=path)
    run(*git, "--work-tree", ROOT, "add", ":/", cwd=path)
    run(*git, "commit", "--no-verify", "-m", "Test", cwd=path)
    run(*git, "checkout", ".", cwd=path)
    return path


@pytest.fixture(scope="module")
def sdist(clone, tmp_path_factory):
    for stray in ("model.gguf", "src/forerun/_native.old.so", "src/forerun/__pycache__/llm.pyc"):
        (clone / stray).parent.mkdir(exist_ok=True)
        (clone / stray).touch()
    out = tmp_path_factory.mktemp("sdist")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", out, cwd=clone)
    [file] = out.iterdir()
    return file


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    """pip installs an sdist by building this wheel."""
    out = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", sdist, cwd=out)
    [file] = out.iterdir()
    return file


@pytest.fixture(scope="module")
def python(wheel, tmp_path_factory):
    """Of an environment that holds the wheel and what it depends on, and not even pip."""
    path = tmp_path_factory.mktemp("environment")
    venv.create(path, symlinks=True)
    pip(path / "bin/python", "install", "--no-compile", wheel)
    return path / "bin/python"


def tracked(clone, *folders):
    return set(run("git", "ls-files", *folders, cwd=clone).splitlines())


def test_the_sdist_holds_the_source_and_nothing_stray(clone, sdist):
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert names - tracked(clone) == {"PKG-INFO"}
    assert names >= tracked(clone, "csrc", "docs", "src", "tests", "CMakeLists.txt", "LICENSE", "Makefile")


def test_the_wheel_holds_the_package_and_one_module(clone, wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {f"src/{name}" for name in archive.namelist() if ".dist-info/" not in name}
    [module] = names ^ tracked(clone, "src")
    assert Path(module).match("src/forerun/_native.*.so")


def test_the_wheel_runs_a_model_and_serves_the_playground(python, tmp_path):
    run(python, ROOT / "tests/package/check_installed.py", cwd=tmp_path)


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs x86-64 and qemu-user"
)
@pytest.mark.parametrize(("cpu", "sets"), [("Nehalem", ["portable"]), ("Haswell", ["avx2", "portable"])])
def test_the_wheel_gives_the_same_bits_on_an_old_cpu(python, tiny_folder, tmp_path, cpu, sets):
    text = "The same bits on every machine."
    printed = run("qemu-x86_64", "-cpu", cpu, python, "-c", SCORE, tiny_folder, text, cwd=tmp_path)
    assert json.loads(printed) == [sets, LLM(tiny_folder, threads=1, draft="off").score(text)]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="tokenizers 1 needs Python 3.11")
def test_tokenizers_1_gives_the_same_ids_as_the_version_that_transformers_takes(python, tmp_path):
    """The other tests run beside transformers, and hold the ids to its own."""
    command = [ROOT / "tests/package/token_facts.py", tiny.REAL, *vocabularies.write_all(tmp_path)]
    _, expected = json.loads(run(sys.executable, *command, cwd=tmp_path))
    version, found = json.loads(run(python, *command, cwd=tmp_path))
    assert version.startswith("1.")
    for model, facts in expected.items():
        assert found[model] == facts, model


def test_a_git_url_installs(clone, python, tmp_path):
    pip(python, "uninstall", "--yes", "forerun")
    pip(python, "install", "--no-compile", f"git+{clone.as_uri()}")
    run(python, ROOT / "tests/package/check_installed.py", cwd=tmp_path)


def test_a_compiler_that_lacks_an_instruction_set_fails_the_build(sdist, tmp_path):
    compiler = tmp_path / "old++"
    compiler.write_text('#!/bin/sh\ncase "$*" in *-mavx2* | *+dotprod*) exit 1;; esac\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", sdist]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"CXX": compiler}, capture_output=True)
    assert done.returncode == 1
    assert b"FORERUN_EVERY_ISA=OFF" in done.stderr
