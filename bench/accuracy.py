"""Measures what lower precisions cost on real models: the gradient's error, and the validation loss after training."""

import json
import statistics
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from contenders import GRAFT, output_of
from huggingface_hub import snapshot_download
from peer import Row, summed_loss
from safetensors.torch import load_file
from workloads import WORK, Workloads

MODELS = {"135M": "HuggingFaceTB/SmolLM2-135M-Instruct", "360M": "HuggingFaceTB/SmolLM2-360M-Instruct"}
PRECISIONS = ["int16", "auto", "bf16", "int8"]
Gradient = dict[str, torch.Tensor]


def download(size: str) -> Path:
    return Path(snapshot_download(MODELS[size], allow_patterns=["*.json", "model.safetensors"]))


def nonzero_adapter(model: Path, folder: Path) -> peft.PeftModel:
    """Saves an adapter with a random B. A new adapter's B is zero, which would leave A with no gradient."""
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.005)
    adapted.save_pretrained(folder)
    assert isinstance(adapted, peft.PeftModel)
    return adapted


def pytorch_gradient(adapted: peft.PeftModel, row: Row, autocast: bool) -> Gradient:
    trained = {name.replace(".default", ""): p for name, p in adapted.named_parameters() if p.requires_grad}
    with torch.autocast("cpu", dtype=torch.bfloat16, enabled=autocast):
        loss = summed_loss(adapted.get_base_model(), [row], packed=False)
    mean = loss / sum(label != -100 for label in row["labels"][1:])
    return dict(zip(trained, torch.autograd.grad(mean, list(trained.values())), strict=True))


def graft_gradient(model: Path, adapter: Path, data: Path, precision: str) -> Gradient:
    """Reads the gradient from a checkpoint: after one step, AdamW's first moment is a tenth of it."""
    with tempfile.TemporaryDirectory() as run:
        flags = ["--init-adapter", adapter, "--max-steps", 1, "--lr", 0, "--clip-grad", 0, "--precision", precision]
        output_of(GRAFT, "train", "--model", model, "--data", data, "--output", run, *flags)
        state = load_file(Path(run) / "checkpoint-1" / "optimizer.safetensors")
        return {name.removeprefix("mean."): 10 * value for name, value in state.items() if name.startswith("mean.")}


def relative_error(gradient: Gradient, exact: Gradient) -> float:
    error = torch.cat([(gradient[name].view_as(value) - value).flatten() for name, value in exact.items()])
    return float(error.norm() / torch.cat([value.flatten() for value in exact.values()]).norm())


def gradient_errors(loads: Workloads, size: str, rows: int = 3) -> dict[str, str]:
    """For each precision, the relative L2 error against PyTorch's fp32 gradient, on each of the first rows alone."""
    model, adapter = download(size), WORK / f"nonzero-{size}"
    adapted = nonzero_adapter(model, adapter)
    errors: dict[str, list[float]] = {name: [] for name in [*PRECISIONS, "PyTorch's bf16 autocast"]}
    for line in loads.rows[:rows]:
        row, data = json.loads(line), loads.write("one-row", [line])
        exact = pytorch_gradient(adapted, row, autocast=False)
        for name, values in errors.items():
            ours = name in PRECISIONS
            gradient = graft_gradient(model, adapter, data, name) if ours else pytorch_gradient(adapted, row, True)
            values.append(relative_error(gradient, exact))
    return {name: f"{statistics.mean(each):.3f} ({min(each):.3f} to {max(each):.3f})" for name, each in errors.items()}


def validation_losses(loads: Workloads, size: str, batch_size: int) -> dict[str, str]:
    """For each precision, the loss on the first 100 test rows after 200 steps. The adapters are evaluated in fp32."""
    model = download(size)
    held_out = loads.write("held-out", (loads.gsm8k / "test.jsonl").read_text().splitlines()[:100])

    def loss(*flags: object) -> float:
        report = output_of(GRAFT, "eval", "--data", held_out, "--precision", "fp32", "--json", *flags)
        return float(json.loads(report)["loss"])

    def loss_after_training(precision: str) -> float:
        with tempfile.TemporaryDirectory() as run:
            flags = ["--max-steps", 200, "--batch-size", batch_size, "--precision", precision]
            output_of(GRAFT, "train", "--model", model, "--data", loads.gsm8k / "train.jsonl", "--output", run, *flags)
            return loss("--adapter", run)

    losses = {"before training": loss("--model", model)}
    losses |= {precision: loss_after_training(precision) for precision in ("fp32", "auto", "int8")}
    return {name: f"{value:.5f} ({value / losses['fp32'] - 1:+.2%})" for name, value in losses.items()}
