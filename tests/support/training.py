"""Runs the same training steps in Graft and in transformers + PEFT, and compares them."""

import peft
import pytest
import torch
from harness import MIXTURES, load_model, make_adapter, read_metrics, train_reference, write_rows
from safetensors.torch import load_file

SETTINGS = {"batch_size": 4, "lr": 3e-3, "warmup_steps": 2, "weight_decay": 0.3}


def compare_training(graft, folder, model, method, rows, steps=20, settings=SETTINGS, deviation=0.05, **options):
    start = None
    reference = load_model(model, nf4=method.startswith("q"))
    if method == "full" and reference.config.model_type in MIXTURES:
        reference.config.output_router_logits = True
    if method != "full":
        start = make_adapter(
            folder / "start", model, deviation, use_dora="dora" in method, **options.pop("adapter", {})
        )
        reference = peft.PeftModel.from_pretrained(reference, start, is_trainable=True)

    def weights():
        state = reference.state_dict() if method == "full" else peft.get_peft_model_state_dict(reference)
        return {name: tensor.detach().clone() for name, tensor in state.items()}

    before = weights()
    expected = train_reference(reference, rows, steps, **settings)
    after = weights()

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
        assert error.norm() <= 0.01 * change.norm(), name
    return run, reference
