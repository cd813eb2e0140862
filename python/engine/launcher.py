"""Graft's programs, with a private LibTorch that can't clash with the torch package. This is the commands' entry."""

import os
import signal
import sys
from pathlib import Path

FOLDER = Path(__file__).parent


def program(name: str) -> Path:
    """Returns the path of `graft` or `tune`. Raises an ImportError unless all the wheels are of the same build."""
    # Each wheel leaves a file in builds/, with the build that it is from.
    build, *wheels = (FOLDER / "wheels.txt").read_text().split()
    for wheel in wheels:
        mark = FOLDER / "builds" / wheel
        if not mark.exists() or mark.read_text() != build:
            raise ImportError(
                f"{wheel} is missing, or is from another build of Graft than {wheels[0]}; "
                f"run: pip install --force-reinstall {' '.join(wheels)}"
            )
    return FOLDER / "bin" / name


def run(name: str) -> None:
    try:
        path = program(name)
    except ImportError as error:
        sys.exit(f"error: {error}")
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execve(path, [name, *sys.argv[1:]], {"GRAFT_PYTHON": sys.executable} | dict(os.environ))


def graft() -> None:
    run("graft")


def tune() -> None:
    run("tune")
