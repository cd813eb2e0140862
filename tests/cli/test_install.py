"""The installed tree, which is all that the image takes from the build, and the conda package's recipe."""

import os
import re
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SYSTEM = re.compile(r"(ld-linux.*|lib(c|m|mvec|dl|rt|pthread|resolv|util))\.so\.\d+")


@pytest.fixture
def tree(build, tmp_path):
    command = [ROOT / "scripts/with-env.sh", "build", "cmake", "--install", build, "--prefix", "/opt/graft"]
    subprocess.run(command, env=os.environ | {"DESTDIR": str(tmp_path / "staged")}, check=True)
    yield (tmp_path / "staged/opt/graft").rename(tmp_path / "moved")
    shutil.rmtree(tmp_path / "moved")  # It is large.


def test_a_moved_tree_trains_with_its_own_libraries(tree, tiny, rows_file, tmp_path):
    train = ["train", "--model", tiny("llama"), "--data", rows_file, "--output", tmp_path / "run"]
    commands = [[program, "--help"] for program in (tree / "bin").iterdir()]
    commands.append([tree / "bin/graft", *train, "--kernels", "reference"])  # These call MKL.
    for command in commands:
        result = subprocess.run(command, env={"LD_DEBUG": "libs"}, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-2000:]
        loaded = [Path(path).resolve() for path in re.findall(r"calling init: (\S+)", result.stderr)]
        assert any(path.name.startswith("libtorch_cpu") for path in loaded)
        assert [path for path in loaded if tree not in path.parents and not SYSTEM.fullmatch(path.name)] == []
    assert (tmp_path / "run/adapter_model.safetensors").exists()

    script = tree / "share/bash-completion/completions/graft"
    assert "-F _graft" in subprocess.check_output(["bash", "-c", 'source "$0"; complete -p graft', script], text=True)


@pytest.mark.unsanitized
def test_the_conda_package_requires_what_is_linked(build):
    """`make package-check` builds and installs it."""
    recipe = runpy.run_path(ROOT / "scripts/package.py")["recipe"](build, [build / "bin/graft", build / "bin/tune"])
    version = subprocess.check_output([build / "bin/graft", "--version"], text=True).split()[1]
    assert recipe["package"]["version"] == version
    needed = [entry.split() for entry in recipe["requirements"]["run"]]
    names = {name for name, *_ in needed}
    assert names >= {"__glibc", "libtorch", "libarrow", "aws-sdk-cpp", "libcurl", "libzip", "libexpat"}
    assert not names & {"gtest", "cmake", "cli11"}
    assert any(entry[0] == "libtorch" and entry[-1].startswith(("cpu", "cuda")) for entry in needed)
