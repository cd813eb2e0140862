"""Every parallel layout must take the same steps as one process. Other files compare one process with PyTorch."""

import functools
import random
import shutil

import pytest
from harness import Graft, make_model, make_rows, write_rows
from layouts import LAYOUTS, STEPS, TP, assert_same_run
from objective_harness import add_tokenizer, make_pairs
from tiny_configs import GEMMA4_EXPERTS, VOCABULARY

DROPOUT = {"hidden_dropout": 0.1, "attention_dropout": 0.1}


@pytest.fixture(scope="module")
def job(build, tmp_path_factory):
    """job(kind) returns a command, its options, and the folder of its run as one process."""
    folder = tmp_path_factory.mktemp("layouts")
    graft = Graft(build, folder)
    # The model is wide enough for whole NF4 blocks in each shard, and for the four pieces of --overlap weight.
    shape = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 16, "attention_bias": True, "mlp_bias": True}
    model = make_model(folder / "model", "llama", **shape)

    def pretraining():
        from megatron_harness import write_corpus

        rng = random.Random(0)
        documents = [[rng.randrange(3, 40) for _ in range(rng.randrange(5, 50))] + [2] for _ in range(200)]
        options = {"num_layers": 2, "hidden_size": 128, "num_attention_heads": 4, "vocab_size": VOCABULARY, "eod_id": 2}
        options |= {"data_path": write_corpus(folder / "corpus", documents), "split": "8,1,1", "seq_length": 32}
        options |= {"micro_batch_size": 2, "global_batch_size": 24, "train_iters": 20, "lr": 3e-3, "eval_iters": 1}
        return options | {"init_method_std": 0.15, "eod_mask_loss": True, "reset_attention_mask": True}

    @functools.cache
    def run(kind):
        if kind == "pretrain":
            command, options = "pretrain", pretraining() | DROPOUT
        elif kind == "dpo":
            chat_model = add_tokenizer(make_model(folder / "chat", "llama", **shape))
            command, options = (
                "train",
                {"model": chat_model, "data": write_rows(folder / "pairs.jsonl", make_pairs(40))},
            )
            options |= STEPS | DROPOUT | {"objective": "dpo", "lora_dropout": 0.1, "lr": 3e-4}
        else:
            command, options = "train", {"model": model, "data": write_rows(folder / "rows.jsonl", make_rows(20))}
            options |= STEPS | DROPOUT | {"method": kind} | ({} if kind == "full" else {"lora_dropout": 0.1})
            options |= {"lora_bias": True, "train_bias": "all"} if kind.endswith("lora") else {}
        options |= {"save_every": 10}
        graft(command, output=folder / kind, **options)
        return command, options, folder / kind

    return run


@pytest.mark.sampled
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["pretrain", "lora", "qlora", "dora", "qdora", "full", "dpo"])
def test_twenty_steps_with_dropout(graft, tmp_path, job, kind, layout):
    command, options, alone = job(kind)
    result = graft(command, output=tmp_path / "run", **options, **LAYOUTS[layout])
    assert "warning" not in result.stderr
    assert_same_run(tmp_path / "run", alone)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [
        ("llama", {}, {"method": "qdora", "micro_batch_tokens": 1}),
        ("llama", {"pad_token_id": 150}, {"method": "full", "kernels": "reference", "hidden_dropout": 0.1}),
        ("llama", {}, {"lora_targets": "q_proj,down_proj,embed_tokens,lm_head", "method": "dora"}),
        ("qwen3", {}, {"modules_to_save": "norm,up_proj,embed_tokens", "ensure_weight_tying": True}),
        ("qwen3", {}, {"embedding_multiple": 8}),
        ("qwen3_5_text", {}, {"method": "full"}),
        ("qwen3_5", {}, {"method": "dora", "modules_to_save": "norm"}),
        ("gemma2", {}, {"method": "full"}),
        ("gemma4_text", {}, {"method": "full"}),
        ("gemma4", {}, {"method": "dora", "recompute_blocks": 3}),
        ("lfm2", {}, {"method": "full"}),
        ("phi3", {}, {"lora_bias": True}),
        ("gpt2", {}, {"method": "dora", "train_bias": "all"}),
        ("gpt_bigcode", {"multi_query": False}, {"method": "full"}),
        ("mixtral", {}, {"method": "full"}),
        ("mixtral", {}, {}),
        ("qwen3_5_moe_text", {}, {"method": "full"}),
        ("qwen3_5_moe", {}, {"method": "dora", "lora_dropout": 0.1}),
        ("gemma4_text", GEMMA4_EXPERTS, {"method": "full"}),
        ("lfm2_moe", {}, {"method": "full"}),
        ("olmo3", {}, {"method": "full"}),
        ("glm4", {}, {"method": "dora"}),
        ("muse_glimmer", {}, {"method": "full"}),
        ("gpt_oss", {}, {"method": "full"}),
        ("deepseek_v3", {}, {"method": "full"}),
        ("deepseek_v2", {}, {}),
        ("nemotron_h", {}, {"method": "full"}),
        ("falcon_h1", {}, {"method": "full"}),
        ("falcon_h1", {}, {"method": "dora"}),
    ],
)
def test_families_and_adapter_features_with_a_shared_prefix(graft, tmp_path, family, settings, options):
    model = make_model(tmp_path / "model", family, **settings)
    options |= STEPS | {"model": model, "data": write_rows(tmp_path / "rows.jsonl", make_rows(20)), "max_steps": 6}
    graft("train", output=tmp_path / "alone", **options)
    layout = LAYOUTS["dp2-tp2" if family == "mixtral" else "tp2-weight" if family == "llama" else "tp2-hybrid"]
    graft("train", output=tmp_path / "run", **options, **layout)
    assert_same_run(tmp_path / "run", tmp_path / "alone")


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [
        ("pretrain", "dp2-tp2", None),
        ("qdora", None, "dp2-tp2"),
        ("full", "tp2", "dp2"),
        ("full", "sharded3", None),
        ("full", "dp2-tp2", "sharded4"),
        ("pretrain", "sharded2-tp2", "sharded3"),
        ("qdora", "sharded4", "tp2"),
        ("lora", None, "sharded2-tp2"),
    ],
)
def test_saved_under_one_layout_and_resumed_under_another(graft, tmp_path, job, kind, first, second):
    command, options, alone = job(kind)
    graft(command, output=tmp_path / "first", **options, **LAYOUTS.get(first, {}))
    shutil.copytree(tmp_path / "first" / "checkpoint-10", tmp_path / "run" / "checkpoint-10")
    shutil.copy(tmp_path / "first" / "metrics.jsonl", tmp_path / "run")
    assert (
        "resuming" in graft(command, output=tmp_path / "run", resume=True, **options, **LAYOUTS.get(second, {})).stderr
    )
    assert_same_run(tmp_path / "run", alone)


@pytest.mark.slow
def test_each_rank_keeps_only_its_shard(graft, tmp_path, job):
    """Uses GPT-2's width, so that the weights take more memory than the program itself."""
    command, options, _ = job("pretrain")
    options = options | {"hidden_size": 768, "num_layers": 4, "train_iters": 1, "eval_iters": 0}
    layouts = {"alone": {}, "tensor": TP, "optimizer": {"nproc": 2, "use_distributed_optimizer": True}}
    alone, tensor, optimizer = (
        graft.json(command, output=tmp_path / name, **options, **layouts[name]) for name in layouts
    )
    total = alone["trained_parameters"]
    assert alone["parameters_on_ranks"] == [total]
    assert tensor["parameters_on_ranks"] == pytest.approx([total / 2] * 2, rel=0.01)
    # A parameter takes 16 bytes. Tensor parallelism saves half of them (8), and the distributed optimiser half of the
    # two moments (4).
    for result, saved in ((tensor, 8), (optimizer, 4)):
        assert alone["planned_memory_bytes"] - result["planned_memory_bytes"] > 0.8 * saved * total


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"nproc": 4, "tensor_parallel_size": 4}, "The sizes that do: 1, 2"),
        ({"nproc": 3, "tensor_parallel_size": 2}, "--tensor-parallel-size"),
        ({"tensor_parallel_size": 2}, "--tensor-parallel-size"),
    ],
)
def test_a_layout_that_does_not_divide_is_refused(graft, tmp_path, tiny, rows_file, options, named):
    message = graft("train", 2, model=tiny("llama"), data=rows_file, output=tmp_path / "run", **options).stderr
    assert named in message and message.count("error:") == 1
    assert not (tmp_path / "run").exists()
