"""Makes a conda channel of the programs in a build folder, and the Python wheels.

Usage: package.py BUILD DIST      (`make package` supplies the tools)
"""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import yaml

ROOT = Path(__file__).resolve().parents[1]
GLIBC = re.compile(r"(ld-linux.*|lib(c|m|mvec|dl|rt|pthread|resolv|util))\.so\.\d+")

Record = dict[str, Any]  # An installed package's record in conda-meta/.


def cached(build: Path, name: str) -> str:
    """Returns a variable from the build's CMakeCache.txt."""
    (value,) = re.findall(rf"^{name}:\w+=(.*)", (build / "CMakeCache.txt").read_text(), re.MULTILINE)
    return str(value)


def linked_libraries(build: Path, programs: list[Path]) -> set[str]:
    headers = subprocess.check_output([cached(build, "CMAKE_OBJDUMP"), "--private-headers", *programs], text=True)
    return {name for name in re.findall(r"NEEDED +(\S+)", headers) if not GLIBC.fullmatch(name)}


def owner(file: Path, installed: list[Record]) -> Record:
    for record in installed:
        if str(file) in record["files"]:
            return record
    raise SystemExit(f"The programs link {file}, which no package of the build environment has. Add one to env/.")


def requirements(environment: Path, libraries: set[str]) -> dict[str, list[str]]:
    """Derives the requirements from the libraries that were linked, so that there is no second list to keep."""
    asked_for = yaml.safe_load(Path(f"{environment}.yml").read_text())["dependencies"]
    environment = environment.resolve()
    installed = [json.loads(file.read_text()) for file in environment.glob("conda-meta/*.json")]
    files = {environment / "lib" / library for library in libraries}
    files |= {file.resolve() for file in files}  # libgomp is a link to another package's file.
    linked = {(record := owner(file.relative_to(environment), installed))["name"]: record for file in sorted(files)}
    (sysroot,) = (record for record in installed if record["name"].startswith("sysroot_"))
    return {
        # Each host package's run_exports give its compatible later versions, and this package inherits them.
        "host": [f"{name} =={record['version']} {record['build']}" for name, record in linked.items()],
        "run": [
            f"__glibc >={sysroot['version']}",
            *(f"{name} >={record['version']}" for name, record in linked.items()),
            # A version range can't tell the CPU build from the CUDA build, so the build string is required too.
            *(
                f"{variant[1]} * {variant[2]}"
                for entry in asked_for
                if (variant := re.fullmatch(r"([\w-]+)[<=>].*\d=(.+)", entry)) and variant[1] in linked
            ),
        ],
    }


def recipe(build: Path, programs: list[Path]) -> dict[str, Any]:
    environment = Path((build / "environment").read_text().strip())
    filled: dict[str, Any] = yaml.safe_load((ROOT / "deploy/conda/recipe.yaml").read_text())
    filled["package"]["version"] = cached(build, "CMAKE_PROJECT_VERSION")
    # conda's cache goes by the file's name, so two builds of one version must not share it.
    digest = hashlib.sha256(b"".join(program.read_bytes() for program in programs)).hexdigest()[:7]
    filled["build"]["string"] = f"{'cuda' if cached(build, 'GRAFT_CUDA') == 'ON' else 'cpu'}_h{digest}"
    filled["requirements"] = requirements(environment, linked_libraries(build, programs))
    return filled


def make_channel(build: Path, channel: Path, scratch: Path) -> None:
    staged, output = scratch / "staged", scratch / "output"
    install = [cached(build, "CMAKE_COMMAND"), "--install", str(build), "--component", "programs"]
    subprocess.run([*install, "--prefix", staged], check=True)
    filled = recipe(build, sorted((staged / "bin").iterdir()))
    file = scratch / "recipe/recipe.yaml"
    file.parent.mkdir()
    file.write_text(yaml.safe_dump(filled, sort_keys=False))

    variables = {"GRAFT_STAGED": str(staged)}
    if filled["build"]["string"].startswith("cuda"):  # This lets a machine without a driver solve it.
        variables["CONDA_OVERRIDE_CUDA"] = "12.9"
    options = ["--channel", "conda-forge", "--no-include-recipe", "--package-format", "conda:10"]
    command = ["rattler-build", "build", "--recipe", str(file), "--output-dir", str(output), *options]
    subprocess.run(command, env=os.environ | variables, check=True)
    # The files are copied without their modes, because rattler-build lets only the owner read the package.
    for index in output.glob("*/repodata.json"):
        shutil.copytree(index.parent, channel / index.parent.name, copy_function=shutil.copyfile)


def main() -> None:
    build, dist = (Path(argument).resolve() for argument in sys.argv[1:])
    with tempfile.TemporaryDirectory(dir=build) as name:
        scratch = Path(name)
        made = scratch / "dist"
        make_channel(build, made / "conda", scratch)
        subprocess.run(
            [sys.executable, "-m", "pip", "wheel", ROOT, "--no-deps", "--wheel-dir", made],
            check=True,
            env=os.environ | {"GRAFT_PUBLISHED": "1"},
        )
        subprocess.run([cached(build, "CMAKE_COMMAND"), "--install", build, "--prefix", scratch / "tree"], check=True)
        subprocess.run([sys.executable, ROOT / "python/engine/engine_wheels.py", scratch / "tree", made], check=True)
        dist.mkdir(exist_ok=True)
        for old in dist.glob("graft_llm*.whl"):
            old.unlink()
        shutil.rmtree(dist / "conda", ignore_errors=True)
        for new in made.iterdir():
            shutil.move(new, dist)
    print(*dist.glob("conda/*/*.conda"), *dist.glob("*.whl"), sep="\n")


if __name__ == "__main__":
    main()
