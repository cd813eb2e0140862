"""Runs the same training steps in Graft and in transformers + PEFT, and compares them."""

import contextlib
from unittest import mock

import peft
import pytest
import torch
from harness import load_model, make_adapter, read_metrics, train_reference, write_rows
from safetensors.torch import load_file
from tiny_configs import BALANCED

SETTINGS = {"batch_size": 4, "lr": 3e-3, "warmup_steps": 2, "weight_decay": 0.3}


@contextlib.contextmanager
def routing_margins():
    """Gives a list that gets, for each top-k, the least relative gap between a chosen value and one left out."""
    margins, topk = [], torch.topk

    def watched(values, k, dim=-1, **options):
        if k < values.shape[dim]:
            last, left = topk(values.detach(), k + 1, dim).values.movedim(dim, 0)[-2:]
            margins.append(((last - left) / last.abs()).nan_to_num(1).min().item())
        return topk(values, k, dim, **options)

    with mock.patch("torch.topk", watched), mock.patch("torch.Tensor.topk", watched):
        yield margins


def train_with_transformers(model, method, start, rows, steps, settings):
    """Returns the trained model, its history, and its trained weights before and after."""
    reference = load_model(model, nf4=method.startswith("q"))
    if method == "full" and reference.config.model_type in BALANCED:
        reference.config.output_router_logits = True
    if start:
        reference = peft.PeftModel.from_pretrained(reference, start, is_trainable=True)

    def weights():
        state = peft.get_peft_model_state_dict(reference) if start else reference.state_dict()
        return {name: tensor.detach().clone() for name, tensor in state.items()}

    before = weights()
    return reference, train_reference(reference, rows, steps, **settings), before, weights()


def compare_training(graft, folder, model, method, rows, steps=20, settings=SETTINGS, deviation=0.05, **options):
    start = None
    if method != "full":
        adapter = options.pop("adapter", {})
        start = make_adapter(folder / "start", model, deviation, use_dora="dora" in method, **adapter)
    # Where two experts tie to within rounding, correct programs choose differently. The rows are then taken in another
    # order. Only the reference is consulted, so a fault in Graft can't cause a retry.
    for _ in rows:
        with routing_margins() as margins:
            reference, expected, before, after = train_with_transformers(model, method, start, rows, steps, settings)
        if min(margins, default=1) > 4e-6:
            break
        rows = [*rows[1:], rows[0]]

    run = folder / "run"
    data = write_rows(folder / "rows.jsonl", rows)
    options |= {"method": method, "init_adapter": start, "max_steps": steps, "no_shuffle": True, "precision": "fp32"}
    graft("train", model=model, data=data, output=run, **settings, **options)
    for ours, theirs in zip(read_metrics(run), expected, strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-4), ours
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-3), ours
        assert ours["lr"] == pytest.approx(theirs["lr"], rel=1e-9)

    saved = load_model(run).state_dict() if method == "full" else load_file(run / "adapter_model.safetensors")
    # PEFT also saves a frozen embedding or head that has an adapter, and Graft doesn't.
    assert saved.keys() == {name for name in after if not name.endswith("base_layer.weight")}
    for name, tensor in saved.items():
        error, change = tensor - after[name], after[name] - before[name]
        # The keys' bias has no gradient, so AdamW magnifies rounding there.
        if name.endswith(("c_attn.bias", "c_attn.base_layer.bias", "c_attn.lora_B.bias")):
            kept = torch.ones_like(change, dtype=torch.bool)
            kept[reference.config.n_embd : (len(kept) + reference.config.n_embd) // 2] = False
            error, change = error[kept], change[kept]
        if name.endswith("k_proj.bias") and reference.config.model_type == "glm4":  # RoPE turns half of each head.
            error, change = (each.view(-1, 2, reference.config.head_dim // 2)[:, 0] for each in (error, change))
        assert error.norm() <= 0.01 * change.norm(), name
    return run, reference
