"""Graft from Python: train, evaluate, generate and export. See docs/python.md.

`graft.trainer` runs jobs, on this machine or on Kubeflow Trainer.
"""

from graft._api import evaluate, export, generate, train
from graft._errors import Error, InputError
from graft._run import Run

__all__ = ["Error", "InputError", "Run", "evaluate", "export", "generate", "train"]
