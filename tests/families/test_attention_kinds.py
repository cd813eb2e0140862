"""Latent attention, whose cache holds no keys or values, and attention with sinks."""

import pytest
from harness import family_of, make_adapter, make_model, make_rows
from llama_cpp_harness import refusal
from serving_harness import serve
from test_experts import STACKS
from test_serving import LAYOUTS, Family, check_until_mixed
from training import compare_training

# The floats that each token takes in the cache, in both layers together.
CACHED = {"deepseek_v2": 2 * 24, "deepseek_v3": 2 * 24, "gpt_oss": 2 * 48}
LATENT = ["q_a_proj", "q_b_proj", "q_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]


@pytest.fixture(scope="module", params=CACHED)
def served(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    kinds = {"lora": {}, "dora": {"use_dora": True, "target_modules": LATENT}}
    kinds["experts"] = {"target_modules": ["o_proj"], "target_parameters": STACKS}
    return Family(folder, make_model(folder / "model", request.param), kinds)


@pytest.mark.sampled
@pytest.mark.parametrize("layout", ["one", "fully-sharded"])
def test_mixed_batches_and_reused_prefixes(build, served, layout):
    with serve(build, served.model, served.adapters, max_num_batched_tokens=29, **LAYOUTS[layout]) as server:
        check_until_mixed(served, server, len(served.references), tokens=20)
        assert server.metric("vllm:prefix_cache_hits_total") > 0


def test_preemption_changes_no_reply(build, served):
    page = 16 * 4 * CACHED[family_of(served.model)]
    with serve(build, served.model, served.adapters, kv_cache_memory_bytes=10 * page + 512) as server:
        served.check(server, tokens=60)
        assert server.metric("vllm:num_preemptions_total") > 0


def test_dora_on_latent_attention(graft, tmp_path, tiny):
    adapter = {"target_modules": LATENT}
    compare_training(graft, tmp_path, tiny("deepseek_v3"), "dora", make_rows(8), steps=6, adapter=adapter)


@pytest.mark.parametrize(
    ("family", "target"), [("deepseek_v3", "kv_b_proj"), ("glm4", "down_proj"), ("glm4_moe", "o_proj")]
)
def test_a_gguf_adapter_that_llama_cpp_would_ignore_or_crash_on_is_refused(graft, tmp_path, tiny, family, target):
    message = refusal(graft, make_adapter(tmp_path / "adapter", tiny(family), target_modules=[target]))
    assert target in message and "--merge" in message
