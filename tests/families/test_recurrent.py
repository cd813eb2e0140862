"""Models with the gated delta rule or a short convolution, whose state runs along a row and can't be rewound."""

import random

import pytest
from harness import family_of, load_model, logit_error, make_adapter, make_model, mean_loss, write_rows
from serving_harness import serve
from test_serving import LAYOUTS, Family, check_until_mixed
from tiny_configs import VOCABULARY
from training import compare_training

FAMILY = "qwen3_5_text"
FAMILIES = [FAMILY, "lfm2", "granitemoehybrid", "nemotron_h", "falcon_h1"]


@pytest.mark.parametrize(
    "settings",
    [
        {"linear_conv_kernel_dim": 2, "linear_key_head_dim": 40, "linear_value_head_dim": 12},
        {"linear_num_value_heads": 2, "layer_types": ["full_attention", "linear_attention"]},
        {"layer_types": ["linear_attention"] * 2, "tie_word_embeddings": True},
    ],
)
def test_other_shapes(graft, tmp_path, settings):
    model = make_model(tmp_path / "model", FAMILY, **settings)
    assert logit_error(graft, load_model(model), model=model) < 1e-4


@pytest.mark.sampled
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kernels", ["fused", "reference"])
def test_long_rows_that_are_packed_together_equal_each_row_alone(graft, tmp_path, tiny, family, kernels):
    rng = random.Random(0)
    ids = [[1, 5, 9, 13, *(rng.randrange(VOCABULARY) for _ in range(length))] for length in (1, 60, 61, 124, 70)]
    rows = [{"input_ids": row, "labels": [-100] * 4 + row[4:]} for row in ids]
    reference = load_model(tiny(family))
    expected = sum(mean_loss(reference, [row]).item() * (len(row["labels"]) - 4) for row in rows) / 316
    options = {"data": write_rows(tmp_path / "rows.jsonl", rows), "precision": "fp32", "kernels": kernels}
    assert graft.json("eval", model=tiny(family), **options)["loss"] == pytest.approx(expected, rel=1e-5)
    compare_training(graft, tmp_path, tiny(family), "full", rows, steps=3, kernels=kernels, micro_batch_tokens=400)


def test_the_convolution_trains_only_in_full(graft, tmp_path, tiny, rows_file):
    options = {"model": tiny(FAMILY), "data": rows_file}
    refused = graft("train", 2, output=tmp_path / "run", modules_to_save="conv1d", **options)
    assert "trains only with --method full" in refused.stderr
    adapter = make_adapter(tmp_path / "adapter", tiny(FAMILY), modules_to_save=["conv1d"])
    assert "conv1d.weight can't be applied" in graft("eval", 2, adapter=adapter, **options).stderr


@pytest.fixture(scope="module", params=FAMILIES)
def served(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    kinds = {"lora": {}, "dora": {"use_dora": True}, "norms": {"modules_to_save": ["norm"]}}
    return Family(folder, make_model(folder / "model", request.param), kinds)


@pytest.mark.sampled
@pytest.mark.parametrize("layout", ["one", "fully-sharded"])
def test_mixed_batches_and_reused_prefixes(build, served, layout):
    if layout != "one" and family_of(served.model) == "granitemoehybrid":
        pytest.skip("its one Mamba group can't be divided")
    with serve(build, served.model, served.adapters, max_num_batched_tokens=29, **LAYOUTS[layout]) as server:
        check_until_mixed(served, server, len(served.references), tokens=40)
        # These prompts part after 40 tokens. The second leaves a snapshot after 32, which the third starts from.
        hits = []
        for ending in range(3):
            served.check(server, [("lora", [*range(100, 140), *[ending] * 20])], tokens=4)
            hits.append(server.metric("vllm:prefix_cache_hits_total"))
        assert [hits[1] - hits[0], hits[2] - hits[1]] == [0, 32]


def test_preemption_changes_no_reply(build, served):
    # Half of the cache holds states, and the other half 10 pages, which is less than the requests need.
    page = 16 * 4 * 2 * 2 * (8 if family_of(served.model) == "lfm2" else 24)
    with serve(build, served.model, served.adapters, kv_cache_memory_bytes=21 * page + 1024) as server:
        served.check(server, tokens=60)
        assert server.metric("vllm:num_preemptions_total") > 0
