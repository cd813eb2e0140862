"""pip's build back end for the CUDA engine. pip allows no back end outside this folder, so this hands over to it."""

import functools
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "engine"))
import engine_wheels

build_wheel = functools.partial(engine_wheels.build_wheel, cuda=True)
