"""The vLLM layouts in vLLM itself. GRAFT_VLLM names Pythons that have it, separated by colons: see docs/testing.md."""

import json
import os
import subprocess
from pathlib import Path

import peft
import pytest
from export_harness import export
from harness import IDS, grown, load_model, logits_of, make_adapter, make_model
from safetensors.torch import load_file
from tiny_configs import VOCABULARY

PYTHONS = [python for python in os.environ.get("GRAFT_VLLM", "").split(":") if python]
ALONE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
# vLLM supports no smaller head size, and the transformers 4 that it runs on doesn't read rope_parameters.
SHAPE = {"head_dim": 32, "num_attention_heads": 2, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
BIASED = SHAPE | {"attention_bias": True, "mlp_bias": True}
PATTERNS = {"rank_pattern": {"q_proj": 17, "up_proj": 2}, "alpha_pattern": {r"1\.mlp\.up_proj": 3.5}}
NEW_TOKENS = {"vocabulary": VOCABULARY + 3, "trainable_token_indices": [VOCABULARY, VOCABULARY + 2]}
# Each case is a family, its config's settings, and PEFT's settings.
ANY_RELEASE = {
    "rslora": ("llama", SHAPE, {"use_rslora": True}),
    "patterns": ("qwen3", SHAPE, PATTERNS),
    "tables": ("llama", SHAPE, {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}),
    "token-rows": ("llama", SHAPE, {"trainable_token_indices": {"embed_tokens": [5, IDS[0]], "lm_head": [9]}}),
    "tied-token-rows": ("llama", SHAPE | {"tie_word_embeddings": True}, {"trainable_token_indices": [5, IDS[0]]}),
    "fused": (
        "phi3",
        SHAPE | {"sliding_window": None, "partial_rotary_factor": 1.0},
        {"alpha_pattern": {"qkv_proj": 3}},
    ),
}
ONLY_0_11 = {
    "lora-bias": ("llama", SHAPE, PATTERNS | {"lora_bias": True}),
    "trained-biases": ("llama", BIASED, {"bias": "all", "target_modules": ["q_proj"]}),
    "new-tokens": ("llama", SHAPE, NEW_TOKENS),
    "tied-new-tokens": ("llama", SHAPE | {"tie_word_embeddings": True}, NEW_TOKENS),
}


@pytest.mark.parametrize("python", PYTHONS or [pytest.param(None, marks=pytest.mark.skip("GRAFT_VLLM is not set"))])
def test_vllm_gives_pefts_logits_with_the_printed_flags(graft, tmp_path, python):
    ask = "import importlib.metadata as m; print(m.version('vllm'))"
    old = subprocess.check_output([python, "-c", ask], text=True).strip() == "0.11.0"
    jobs, expected = {}, {}
    for name, (family, shape, settings) in (ANY_RELEASE | ONLY_0_11 if old else ANY_RELEASE).items():
        model = make_model(tmp_path / name / "model", family, **shape)
        adapter = make_adapter(tmp_path / name / "adapter", model, **settings)
        size = settings.get("vocabulary", VOCABULARY)
        _, report = export(graft, adapter, "vllm-0.11" if old else "vllm-0.12", f"{name}/export")
        jobs[name] = {"serve": [*report["serve"], "--skip-tokenizer-init"], "ids": [*IDS[:20], size - 1, size - 3, 5]}
        tuned = peft.PeftModel.from_pretrained(grown(load_model(model), size), adapter)
        expected[name] = logits_of(tuned, jobs[name]["ids"])
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))

    script = Path(__file__).with_name("vllm_logits.py")
    subprocess.run([python, "-I", script, tmp_path], env=os.environ | ALONE, check=True)
    results = load_file(tmp_path / "logits.safetensors")
    for name, logits in expected.items():
        size = logits.shape[1]
        assert (results[name][:, :size] - logits).abs().max() < 1e-4, name
        assert (results[name][:, size:] < -1e30).all(), name
