"""Parallel layouts as options, and the comparison of a run with that of one process."""

import pytest
from harness import read_metrics
from safetensors.torch import load_file

TP = {"nproc": 2, "tensor_parallel_size": 2}
SHARDED = {
    "sharded2": {"nproc": 2, "fully_sharded": True},
    "sharded3": {"nproc": 3, "fully_sharded": True, "use_distributed_optimizer": True},
    "sharded4": {"nproc": 4, "fully_sharded": True, "recompute_blocks": 1},
    "sharded2-tp2": TP | {"nproc": 4, "fully_sharded": True, "overlap": "hybrid"},
}
LAYOUTS = SHARDED | {
    "dp2": {"nproc": 2},
    "tp2": TP,
    "tp2-batch": TP | {"overlap": "batch"},
    "tp2-weight": TP | {"overlap": "weight"},
    "tp2-hybrid": TP | {"overlap": "hybrid"},
    "dp2-tp2": TP | {"nproc": 4, "overlap": "hybrid", "use_distributed_optimizer": True, "recompute_blocks": 1},
}
STEPS = {"batch_size": 5, "max_steps": 20, "lr": 3e-3, "weight_decay": 0.1, "precision": "fp32", "eval_split": 0.2}


def weights(run):
    return load_file(next(run.glob("*model.safetensors")))


def assert_same_run(run, alone, tolerance=1e-4, floor=1e-12):
    """`floor` is for a loss that is zero but for rounding, as GRPO's first is."""
    for key in ("loss", "eval_loss"):
        for ours, expected in zip(read_metrics(run, key), read_metrics(alone, key), strict=True):
            assert ours[key] == pytest.approx(expected[key], rel=tolerance, abs=floor), ours
            assert ours.get("grad_norm") == pytest.approx(expected.get("grad_norm"), rel=10 * tolerance), ours
    ours, expected = weights(run), weights(alone)
    assert ours.keys() == expected.keys()
    for name, tensor in expected.items():
        if not name.endswith("bias"):  # The keys' bias has no gradient, so AdamW magnifies rounding there.
            assert (ours[name] - tensor).norm() <= 10 * tolerance * tensor.norm(), name
