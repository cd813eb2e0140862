"""The installed tree, which is all that the image takes from the build, and the conda package's recipe."""

import json
import os
import re
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SYSTEM = re.compile(r"(ld-linux.*|lib(c|m|mvec|dl|rt|pthread|resolv|util))\.so\.\d+")
HEADER_ONLY = {"cli11", "cpp-httplib", "nlohmann_json", "xxhash"}


@pytest.fixture(scope="module")
def tree(build, tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("tree")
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


def licensed_packages(prefix):
    """Returns the names of the packages for which an installation has a licence text."""
    folder = prefix / "share/licenses/graft"
    names = {line.split()[0] for line in (folder / "packages.txt").read_text().splitlines()}
    assert names == {path.relative_to(folder).parts[0] for path in folder.glob("*/**/*") if path.is_file()}
    return names


def test_the_tree_has_the_licence_of_each_library(tree, build):
    environment = Path((build / "environment").read_text().strip())
    bundled = {f"lib/{path.name}" for path in (tree / "lib/graft").iterdir() if not path.is_symlink()}
    records = [json.loads(path.read_text()) for path in environment.glob("conda-meta/*.json")]
    owners = {record["name"] for record in records if bundled & set(record["files"])}
    assert "libtorch" in owners and licensed_packages(tree) >= owners | HEADER_ONLY
    texts = [path.read_text() for path in (tree / "share/licenses/graft/libstdcxx").iterdir()]
    for title in ("GNU GENERAL PUBLIC LICENSE", "GCC RUNTIME LIBRARY EXCEPTION"):
        assert any(title in text for text in texts)


def test_the_conda_package_has_the_licences_of_what_is_compiled_in(build, tmp_path):
    install = ["cmake", "--install", build, "--component", "programs", "--prefix", tmp_path]
    subprocess.run([ROOT / "scripts/with-env.sh", "build", *install], check=True)
    names = licensed_packages(tmp_path)
    assert names >= HEADER_ONLY and not names & {"mkl", "gtest", "rapidcheck"}
    shutil.rmtree(tmp_path / "bin")  # The programs are large.


@pytest.mark.parametrize(
    ("removed", "message"),
    [
        (None, None),
        ("licenses/header-1-0/LICENSE", "No licence text was found for header 1"),
        ("licenses/static-1-0/LICENSE", "No licence text was found for static 1"),
        ("licenses/shared-1-0/LICENSE", "No licence text was found for shared 1"),
        ("conda-meta/header-1-0.json", "include/a+b.h would be shipped, but is in no package"),
    ],
)
def test_a_missing_licence_fails_the_installation(removed, message, tmp_path):
    environment = tmp_path / "environment"
    packages = {"header": "include/a+b.h", "static": "lib/libs.a", "shared": "lib/libd.so", "unused": "include/u.h"}
    for name, file in packages.items():
        record = json.dumps({"name": name, "version": "1", "license": "MIT", "files": ["bin/[", file]})
        contents = {file: "", f"conda-meta/{name}-1-0.json": record, f"licenses/{name}-1-0/LICENSE": name}
        for path in contents.keys() - {removed}:
            (environment / path).parent.mkdir(parents=True, exist_ok=True)
            (environment / path).write_text(contents[path])
    (tmp_path / "build.ninja").write_text(
        "rule compile\n  command = touch $out && echo $out: environment/include/a+b.h >d\n  depfile = d\n  deps = gcc\n"
        f"build main.o: compile\nbuild program: phony main.o {environment}/lib/libs.a\n"
    )
    in_environment = [ROOT / "scripts/with-env.sh", "build"]
    subprocess.run([*in_environment, "ninja", "-C", tmp_path], check=True)

    inputs = {"environment": environment, "ninja": "ninja", "build_folder": tmp_path, "shipped_targets": "program"}
    inputs |= {"bundled_libraries": environment / "lib/libd.so", "license_folder": tmp_path / "share/licenses/graft"}
    command = ["cmake", *(f"-D{name}={value}" for name, value in inputs.items()), "-P", "cmake/InstallLicenses.cmake"]
    result = subprocess.run([*in_environment, *command], cwd=ROOT, capture_output=True, text=True)
    if message:
        assert result.returncode != 0 and message in " ".join(result.stderr.split())
    else:
        assert result.returncode == 0, result.stderr
        assert licensed_packages(tmp_path) == {"header", "static", "shared"}


@pytest.mark.unsanitized
def test_the_conda_package_requires_what_is_linked(build):
    """`make package-check` builds and installs it."""
    recipe = runpy.run_path(ROOT / "scripts/package.py")["recipe"](build, [build / "bin/graft", build / "bin/tune"])
    version = subprocess.check_output([build / "bin/graft", "--version"], text=True).split()[1]
    assert recipe["package"]["version"] == version
    needed = [entry.split() for entry in recipe["requirements"]["run"]]
    names = {name for name, *_ in needed}
    assert names >= {"__glibc", "libtorch", "libarrow", "aws-sdk-cpp", "libcurl", "libzip", "libexpat"}
    assert names >= {"libcrc32c", "libiconv", "libprotobuf", "libsentencepiece", "openssl", "prometheus-cpp"}
    assert not names & {"gtest", "cmake", "cli11"}
    assert any(entry[0] == "libtorch" and entry[-1].startswith(("cpu", "cuda")) for entry in needed)
