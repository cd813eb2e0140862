"""Runs clang-tidy on every source in a build folder, skipping those that passed before with the same content."""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CACHE = Path(os.environ.get("GRAFT_CACHE", Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "graft"))


Flags = tuple[str, ...]


def with_own_headers(source: Path) -> list[Path]:
    """Library headers are left out: the environment's prefix, which is in the flags, is a hash of their versions."""
    found = [source]
    for file in found:
        for name in re.findall(r'#\s*include "([^"]+)"', file.read_text()):
            candidates = [folder / name for folder in (file.parent, ROOT / "src", ROOT / "tests")]
            found += [path for path in candidates if path.is_file() and path not in found]
    return found


def clang_flags(command: str) -> Flags:
    """GCC's command without its files, and with its standard library."""
    command = re.sub(r" -(o|c) \S+| -include \S*cmake_pch\S*| -Winvalid-pch| -Werror| -O\d", "", command)
    compiler, *flags = shlex.split(command)
    prefix, triple = Path(compiler).parents[1], Path(compiler).name.removesuffix("-g++")
    # Highway's kernels are the same text for every instruction set, so one is enough.
    only_one_target = "-DHWY_COMPILE_ONLY_STATIC"
    return (
        *flags,
        f"--target={triple}",
        f"--gcc-toolchain={prefix}",
        f"--sysroot={prefix / triple}/sysroot",
        only_one_target,
    )


def stamp(source: Path, flags: Flags) -> Path:
    """The file that exists once this content has passed."""
    digest = hashlib.sha256(" ".join([sys.prefix, *flags]).replace(str(ROOT), "").encode())
    for file in [ROOT / ".clang-tidy", *with_own_headers(source)]:
        digest.update(file.read_bytes())
    return CACHE / "tidy" / digest.hexdigest()


def library_headers(source: Path) -> set[str]:
    """But for Highway's, which are meant to be read again for each instruction set."""
    text = "".join(file.read_text() for file in with_own_headers(source))
    return set(re.findall(r"^#include <(?!hwy/).+>", text, re.MULTILINE))


def precompile(sources: list[Path], flags: Flags, header: Path) -> list[str]:
    """Parsing LibTorch and nlohmann_json is most of the work, so it is done once for sources with the same flags."""
    if len(sources) < 3:
        return []
    uses = Counter(line for source in sources for line in library_headers(source))
    header.write_text("".join(f"{line}\n" for line in sorted(uses) if uses[line] >= 3))
    options = ["-x", "c++-header", "-fpch-instantiate-templates", "-o", f"{header}.pch"]
    subprocess.run(["clang", "--driver-mode=g++", "--no-default-config", *flags, *options, header], check=True)
    return ["-include-pch", f"{header}.pch"]


def check(source: Path, flags: Flags, precompiled: list[str]) -> str:
    """Returns the findings; empty if there are none."""
    passed = stamp(source, flags)
    command: list[str | Path] = ["clang-tidy", "--quiet", source, "--", "--no-default-config", *flags, *precompiled]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        return result.stdout or result.stderr or f"{source}: clang-tidy ended with status {result.returncode}"
    passed.parent.mkdir(parents=True, exist_ok=True)
    passed.touch()
    return ""


def main() -> int:
    entries = json.loads((Path(sys.argv[1]) / "compile_commands.json").read_text())
    sources = {Path(e["file"]): clang_flags(e["command"]) for e in entries if "cmake_pch" not in e["file"]}
    groups: dict[Flags, list[Path]] = defaultdict(list)
    for source, flags in sources.items():
        if not stamp(source, flags).exists():
            groups[flags].append(source)

    failures = 0
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        headers = [Path(folder) / f"{index}.h" for index in range(len(groups))]
        precompiled = dict(zip(groups, pool.map(precompile, groups.values(), groups, headers), strict=True))
        checks = [pool.submit(check, source, flags, precompiled[flags]) for flags in groups for source in groups[flags]]
        for findings in filter(None, (each.result() for each in checks)):
            print(findings, flush=True)
            failures += 1
    print(f"clang-tidy: {len(sources)} files, {failures} with findings")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
