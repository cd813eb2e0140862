"""Gemma 4's borrowed keys and values, its per-layer inputs and its large heads."""

import pytest
import torch
from harness import load_model, logit_error, make_adapter, make_model, make_rows
from safetensors.torch import load_file, save_file
from serving_harness import serve
from test_serving import LAYOUTS, Family, check_until_mixed
from training import compare_training

FAMILY = "gemma4_text"


@pytest.mark.parametrize(("recomputed", "kernels"), [(0, "fused"), (3, "fused"), (5, "fused"), (2, "reference")])
def test_gradients_reach_the_lenders_across_recomputation(graft, tmp_path, tiny, recomputed, kernels):
    options = {"recompute_blocks": recomputed, "kernels": kernels, "micro_batch_tokens": 80}
    compare_training(graft, tmp_path, tiny(FAMILY), "full", make_rows(8), steps=3, **options)


def test_an_adapter_on_the_lenders_keys_alone(graft, tmp_path, tiny):
    adapter = {"target_modules": ["k_proj"], "layers_to_transform": [1]}
    compare_training(graft, tmp_path, tiny(FAMILY), "lora", make_rows(8), steps=3, adapter=adapter)


def test_heads_of_the_real_sizes(graft, tmp_path):
    sizes = {"head_dim": 256, "global_head_dim": 512, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = make_model(tmp_path / "model", FAMILY, deviation=0.05, **sizes)
    assert logit_error(graft, load_model(model), model=model) < 1e-4
    compare_training(graft, tmp_path, model, "lora", make_rows(8), steps=3)


def test_the_unused_modules_of_published_checkpoints_are_carried(graft, tmp_path, rows_file):
    model = make_model(tmp_path / "model", "gemma4")
    unused = "model.language_model.layers.4.self_attn.k_proj.weight"
    tensors = {name: each.clone() for name, each in load_file(model / "model.safetensors").items()}
    save_file(tensors | {unused: torch.ones(32, 64)}, model / "model.safetensors", {"format": "pt"})
    assert "has no use" not in graft("train", model=model, data=rows_file, output=tmp_path / "run", max_steps=1).stderr
    graft("export", adapter=tmp_path / "run", to="merged", output=tmp_path / "merged")
    assert load_file(tmp_path / "merged" / "model.safetensors").keys() == tensors.keys() | {unused}


def test_what_other_tools_could_not_use_is_refused(graft, tmp_path, tiny, rows_file):
    options = {"model": tiny(FAMILY), "data": rows_file, "output": tmp_path / "run"}
    assert "can't grow" in graft("train", 2, embedding_multiple=8, **options).stderr
    adapter = make_adapter(tmp_path / "adapter", tiny(FAMILY))
    refused = graft("export", 2, adapter=adapter, to="gguf", output=tmp_path / "gguf")
    assert "per_layer_model_projection, which llama.cpp can't apply" in refused.stderr


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    kinds = {"lora": {}, "dora": {"use_dora": True}, "norms": {"modules_to_save": ["per_layer_projection_norm"]}}
    return Family(folder, make_model(folder / "model", FAMILY), kinds)


@pytest.mark.parametrize("layout", ["one", "fully-sharded"])
def test_mixed_batches_with_reused_prefixes_and_preemption(build, served, layout):
    page = 16 * 4 * 2 * 2 * (8 + 16)  # Only the first two blocks have a cache.
    options = {"max_num_batched_tokens": 29, "kv_cache_memory_bytes": 12 * page}
    with serve(build, served.model, served.adapters, **options, **LAYOUTS[layout]) as server:
        check_until_mixed(served, server, len(served.references), tokens=40)
        for ending in range(2):
            served.check(server, [("lora", [*range(100, 140), *[ending] * 20])], tokens=4)
        assert server.metric("vllm:prefix_cache_hits_total") >= 32
        assert layout != "one" or server.metric("vllm:num_preemptions_total") > 0
