"""Makes the engine's wheels from a tree that `make install` wrote. It is also pip's build back end for this folder.

Usage: engine_wheels.py TREE DIST

The programs are no Python modules, so one wheel serves every Python. To keep each file under PyPI's limit of 100 MB,
LibTorch and MKL get wheels of their own, which install into the same folder. pip makes one wheel of a source, so that
one has everything.
"""

import hashlib
import os
import platform
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile
from wheel.wheelfile import WheelFile

ROOT = Path(__file__).resolve().parents[2]
(VERSION,) = re.findall(r"project\(graft VERSION ([0-9.]+)", (ROOT / "CMakeLists.txt").read_text())
TAG = f"py3-none-manylinux_2_34_{platform.machine()}"
# The ending of each further wheel's name, and how its libraries' names start. The first that fits a file takes it.
PARTS = {
    "libtorch": ("libtorch", "libc10"),
    "mkl": ("libmkl_core", "libmkl_intel", "libmkl_gnu", "libmkl_sequential", "libmkl_def"),
    "mkl-vml": ("libmkl_vml",),
    "mkl-kernels": ("libmkl_",),
}

Files = dict[str, Path]  # By their paths in the package.


def needed_by(file: Path) -> set[str]:
    with file.open("rb") as stream:
        dynamic: Any = ELFFile(stream).get_section_by_name(".dynamic")
        return {tag.needed for tag in dynamic.iter_tags("DT_NEEDED")} if dynamic else set()


def files_of(tree: Path) -> Files:
    """A wheel can't hold symbolic links, so each library goes under the names by which it is loaded."""
    programs, libraries = sorted((tree / "bin").iterdir()), sorted((tree / "lib/graft").iterdir())
    needed = {name for file in {*programs, *map(Path.resolve, libraries)} for name in needed_by(file)}
    linked = [file for file in libraries if file.name in needed]
    opened_later = {file.resolve() for file in libraries} - {file.resolve() for file in linked}
    return {f"bin/{file.name}": file for file in programs} | {
        f"lib/graft/{file.name}": file.resolve() for file in [*linked, *sorted(opened_later)]
    }


@dataclass
class Wheel:
    name: str
    files: Files

    def write(self, folder: Path, package: str, tree: Path, texts: dict[str, str], others: list[str] | None) -> str:
        """`others` is None for a wheel of libraries alone."""
        stem = f"{self.name.replace('-', '_')}-{VERSION}"
        info, licenses = f"{stem}.dist-info", tree / "share/licenses/graft"
        metadata = ["Metadata-Version: 2.1", f"Name: {self.name}", f"Version: {VERSION}", "Requires-Python: >=3.10"]
        metadata += ["Summary: A part of Graft's engine. Install graft-llm[train] or graft-llm[cuda]."]
        metadata += [f"Requires-Dist: {other}=={VERSION}" for other in others or []]
        with WheelFile(folder / f"{stem}-{TAG}.whl", "w") as wheel:
            for name, file in self.files.items():
                wheel.write(str(file), f"{package}/{name}")
            for name, text in texts.items():
                wheel.writestr(f"{package}/{name}", text)
            for file in sorted(filter(Path.is_file, licenses.rglob("*"))):
                wheel.write(str(file), f"{info}/licenses/{file.relative_to(licenses)}")
            if others is not None:
                scripts = f"[console_scripts]\ngraft = {package}:graft\ntune = {package}:tune\n"
                wheel.writestr(f"{info}/entry_points.txt", scripts)
            wheel.writestr(f"{info}/METADATA", "\n".join(metadata) + "\n")
            wheel.writestr(
                f"{info}/WHEEL", f"Wheel-Version: 1.0\nGenerator: graft\nRoot-Is-Purelib: false\nTag: {TAG}\n"
            )
        return f"{stem}-{TAG}.whl"


def make_wheels(tree: Path, folder: Path, parts: dict[str, tuple[str, ...]]) -> list[str]:
    """Returns the files' names, with the engine's first."""
    files = files_of(tree)
    is_cuda = "lib/graft/libtorch_cuda.so" in files
    engine = Wheel("graft-llm-engine" + "-cuda" * is_cuda, files)
    package = "graft_engine" + "_cuda" * is_cuda
    build = hashlib.sha256(files["bin/graft"].read_bytes()).hexdigest()[:16]
    others = []
    for ending, starts in parts.items():
        names = [name for name in files if Path(name).name.startswith(starts)]
        others.append(Wheel(f"{engine.name}-{ending}", {name: files.pop(name) for name in names}))
    names = [wheel.name for wheel in others]
    texts = {"__init__.py": (ROOT / "python/engine/launcher.py").read_text(), f"builds/{engine.name}": build}
    texts["wheels.txt"] = "\n".join([build, engine.name, *names]) + "\n"
    made = [engine.write(folder, package, tree, texts, names)]
    return made + [wheel.write(folder, package, tree, {f"builds/{wheel.name}": build}, None) for wheel in others]


def build_wheel(
    wheel_directory: str, config_settings: Any = None, metadata_directory: Any = None, cuda: bool = False
) -> str:
    # pip points these at its own build environment, where the compiler's tools would look for their modules.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    with tempfile.TemporaryDirectory() as tree:
        subprocess.run(
            ["make", "-C", ROOT, "install", f"PREFIX={tree}", f"CUDA={int(cuda)}"], env=variables, check=True
        )
        return make_wheels(Path(tree), Path(wheel_directory), {})[0]


if __name__ == "__main__":
    make_wheels(Path(sys.argv[1]), Path(sys.argv[2]), PARTS)
