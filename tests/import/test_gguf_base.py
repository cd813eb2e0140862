"""A GGUF file as the base model, against transformers and llama.cpp."""

import json
import shutil

import gguf
import peft
import pytest
import torch
import transformers
from harness import IDS, Graft, load_model, logit_error, logits_of, make_model, read_metrics
from llama_cpp_harness import Model, quantize, to_gguf
from serving_harness import serve
from test_gguf import LINEAR, YARN, gguf_targets, longrope, model_of, tolerance
from tiny_configs import FAMILIES, GEMMA4_EXPERTS, LARGE_GEMMA4, MISTRAL4

pytestmark = pytest.mark.usefixtures("own_cache")
SHORT = IDS[:40]
# K-quants need rows of 256 values.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 32, "deviation": 0.07}
TYPES = "F16 BF16 Q8_0 Q6_K Q5_K_M Q5_1 Q4_K_M Q4_0 IQ4_XS IQ4_NL Q3_K_M Q2_K"
FEW_STEPS = {"max_steps": 3, "lr": 3e-3, "precision": "fp32"}


def assert_llama_cpp_agrees(graft, file, run, family, exact=None):
    """`exact` is the file dequantised. With the file itself, llama.cpp would round the activations to 8 bits."""
    ours = graft.probe(SHORT, adapter=run)["logits"]
    with Model(exact or file) as base:
        assert (base.logits(SHORT, to_gguf(graft, run, "adapter")[0]) - ours).abs().max() < tolerance(family)
        assert (base.logits(SHORT) - ours).abs().max() > 0.1


def assert_served_with_rounding(graft, run, **options):
    """The median is compared, since rounding may send a token to another expert."""
    exact = graft.probe(SHORT, adapter=run)["logits"].log_softmax(-1)[range(len(SHORT) - 1), SHORT[1:]]
    with serve(graft.program.parents[1], run, threads=1, kv_cache_memory_bytes="64MiB", **options) as server:
        scores = server.complete(SHORT, echo=True, logprobs=0, max_tokens=0).logprobs.token_logprobs[1:]
    assert (torch.tensor(scores) - exact).abs().median() < 0.05


@pytest.mark.sampled
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_reads_back(graft, tmp_path, rows_file, family):
    model = model_of(tmp_path / "model", family)
    file = to_gguf(graft, model, "base", merge=True)[0]
    assert logit_error(graft, load_model(model), model=file) < 1e-4
    graft("train", model=file, data=rows_file, output=tmp_path / "run", lora_targets=gguf_targets(family), **FEW_STEPS)
    assert_llama_cpp_agrees(graft, file, tmp_path / "run", family)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rope_parameters": LINEAR, "attention_bias": True, "mlp_bias": True}),
        ("qwen2", {"rope_parameters": YARN}),
        ("qwen3", {"rope_parameters": YARN | {"attention_factor": 1.4}}),
        (
            "phi3",
            {"rope_parameters": longrope(3), "original_max_position_embeddings": 256, "max_position_embeddings": 999},
        ),
        ("gemma2", {"query_pre_attn_scalar": 3}),
        ("gemma4_text", GEMMA4_EXPERTS),
        ("gemma4_unified", LARGE_GEMMA4),
        ("gpt_bigcode", {"multi_query": False}),
        ("granitemoehybrid", {"num_local_experts": 0, "position_embedding_type": "rope"}),
        ("mistral3", MISTRAL4),
        ("nemotron_h", {"hybrid_override_pattern": "M-*-"}),
        ("qwen2_vl", {}),
        ("qwen3_vl", {}),
    ],
)
def test_other_settings_read_back(graft, tmp_path, family, settings):
    model = model_of(tmp_path / "model", family, **settings)
    assert logit_error(graft, load_model(model), model=to_gguf(graft, model, "base", merge=True)[0]) < 1e-4


@pytest.fixture(scope="module")
def wide(build, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    model = make_model(folder / "model", "llama", rope_parameters=None, **WIDE)
    return to_gguf(Graft(build, folder), model, "base", merge=True)[0]


@pytest.mark.sampled
@pytest.mark.parametrize("kind", TYPES.split())
def test_each_type_has_the_values_that_transformers_dequantises(graft, wide, kind):
    file = quantize(wide, kind)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, dtype=torch.float32)
    for kernels in ("fused", "reference"):
        assert logit_error(graft, theirs, model=file, kernels=kernels) < 1e-4


@pytest.mark.parametrize("kind", ["Q8_0", "Q6_K", "Q5_K_M", "Q5_0", "Q4_K_M", "Q4_0"])
def test_the_server_rounds_activations_no_worse_than_llama_cpp(build, wide, kind):
    file, ids = quantize(wide, kind), IDS[:31]  # From 32 tokens on, this build of llama.cpp dequantises.
    exact = logits_of(
        transformers.AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, dtype=torch.float32), ids
    )

    def error(scores):
        return (torch.as_tensor(scores) - exact.log_softmax(-1)[range(len(ids) - 1), ids[1:]]).square().mean().sqrt()

    def served(**options):
        with serve(build, file, threads=1, kv_cache_memory_bytes="16MiB", **options) as server:
            return server.complete(ids, echo=True, logprobs=0, max_tokens=0).logprobs.token_logprobs[1:]

    with Model(file) as theirs:
        assert error(served()) < 1.5 * error(theirs.logits(ids).log_softmax(-1)[range(len(ids) - 1), ids[1:]])
    assert error(served(precision="fp32")) < 1e-4


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("qwen3", {}),
        ("phi3", {"partial_rotary_factor": 1.0}),
        ("qwen3_5_text", {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "linear_num_value_heads": 4}),
        ("qwen3_moe", {"moe_intermediate_size": 32}),
        ("gpt_oss", {}),
        ("deepseek_v3", {"kv_lora_rank": 32, "qk_nope_head_dim": 32, "v_head_dim": 32, "moe_intermediate_size": 32}),
        ("gemma4_text", {"global_head_dim": 64, "hidden_size_per_layer_input": 32}),
    ],
)
def test_an_adapter_from_a_quantised_file_runs_beside_it(graft, tmp_path, rows_file, family, settings):
    shape = WIDE | settings
    if family in ("phi3", "deepseek_v3"):
        del shape["head_dim"]
    exact = to_gguf(graft, model_of(tmp_path / "model", family, **shape), "base", merge=True)[0]
    file = quantize(exact, "MXFP4_MOE" if family == "gpt_oss" else "Q4_K_M")
    graft("train", model=file, data=rows_file, output=tmp_path / "run", lora_targets=gguf_targets(family), **FEW_STEPS)
    assert_llama_cpp_agrees(graft, file, tmp_path / "run", family, exact=quantize(file, "F32"))
    assert_served_with_rounding(graft, tmp_path / "run")


@pytest.mark.parametrize("ranks", [1, 2])
def test_dora_and_the_tables_are_served_on_a_quantised_file(graft, tmp_path, rows_file, ranks):
    model = model_of(tmp_path / "model", "llama", **WIDE | {"tie_word_embeddings": True, "vocab_size": 320})
    file = quantize(to_gguf(graft, model, "base", merge=True)[0], "Q8_0")
    options = {"method": "dora", "lora_targets": ["q_proj", "down_proj", "embed_tokens", "lm_head"]}
    graft("train", model=file, data=rows_file, output=tmp_path / "run", **options, **FEW_STEPS)
    assert_served_with_rounding(graft, tmp_path / "run", tensor_parallel_size=ranks)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "qlora"},
        {"nproc": 2, "tensor_parallel_size": 2},
        {"nproc": 2},
        {"nproc": 3, "fully_sharded": True},
        {"kernels": "reference"},
    ],
    ids=["qlora", "tensor-parallel", "data-parallel", "fully-sharded", "reference"],
)
def test_packed_weights_train_as_their_values_do(graft, tmp_path, wide, rows_file, options):
    file = quantize(wide, "Q8_0")
    graft("train", model=file, data=rows_file, output=tmp_path / "packed", **FEW_STEPS, **options)
    graft("train", model=quantize(file, "F32"), data=rows_file, output=tmp_path / "plain", **FEW_STEPS)
    packed, plain = ([line["loss"] for line in read_metrics(tmp_path / run)] for run in ("packed", "plain"))
    assert packed == pytest.approx(plain, rel=1e-5)


def test_dora_merges_into_a_model_that_transformers_loads(graft, tmp_path, wide, rows_file):
    file, run = quantize(wide, "Q4_K_M"), tmp_path / "run"
    graft("train", model=file, data=rows_file, output=run, method="dora", **FEW_STEPS)
    graft("export", adapter=run, to="merged", dtype="fp32", output=tmp_path / "merged")
    assert logit_error(graft, load_model(tmp_path / "merged"), adapter=run) < 1e-4
    theirs = transformers.AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, dtype=torch.float32)
    assert logit_error(graft, peft.PeftModel.from_pretrained(theirs, run), adapter=run) < 1e-4


def test_a_run_finds_its_file_again_and_refuses_another(graft, tmp_path, wide, rows_file):
    file, run = shutil.copy(quantize(wide, "Q8_0"), tmp_path / "model.gguf"), tmp_path / "run"
    graft("train", model=file, data=rows_file, output=run, **FEW_STEPS)
    assert json.loads((run / "adapter_config.json").read_text())["base_model_name_or_path"] == str(file)
    before = graft.json("eval", adapter=run, data=rows_file)["loss"]
    shutil.rmtree(tmp_path / "cache")
    assert graft.json("eval", adapter=run, data=rows_file)["loss"] == before
    shutil.copy(quantize(wide, "Q4_0"), file)
    assert "--allow-different-base" in graft("eval", 2, adapter=run, data=rows_file).stderr


def test_full_tuning_needs_an_unquantised_file(graft, tmp_path, wide, rows_file):
    options = {"data": rows_file, "output": tmp_path / "run", "method": "full", **FEW_STEPS}
    assert "stored in Q8_0" in graft("train", 2, model=quantize(wide, "Q8_0"), **options).stderr
    graft("train", model=wide, **options)
    tuned = load_model(tmp_path / "run")
    assert logit_error(graft, tuned, model=tmp_path / "run") < 1e-4
    assert (logits_of(tuned, IDS) - graft.probe(IDS, model=wide)["logits"]).abs().max() > 0.1


def rewritten(source, target, change):
    """Copies a file with the gguf package, after change(metadata, tensors) has edited the two dictionaries."""
    reader = gguf.GGUFReader(source)
    fields = {name: field for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    metadata = {name: field.contents() for name, field in fields.items()}
    tensors = {each.name: each.data for each in reader.tensors}
    change(metadata, tensors)
    writer = gguf.GGUFWriter(target, metadata.pop("general.architecture"))
    for name, value in metadata.items():
        writer.add_key_value(
            name, value, *fields[name].types if name in fields else [gguf.GGUFValueType.get_type(value)]
        )
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


BAD_FILES = {
    "the architectures that are: deepseek2": lambda keys, _: keys.update({"general.architecture": "rwkv7"}),
    "llama-gguf-split": lambda keys, _: keys.update({"split.count": 3}),
    "give a model's file": lambda keys, _: keys.update({"general.type": "adapter"}),
    "must be at most 4096": lambda keys, _: keys.update({"llama.block_count": 10**9}),
    "blk.1.ffn_up.weight is missing": lambda _, tensors: tensors.pop("blk.1.ffn_up.weight"),
    "has the shape": lambda keys, _: keys.update({"llama.feed_forward_length": 128}),
    "has no place": lambda _, tensors: tensors.update({"blk.0.attn_q_norm.weight": tensors["output_norm.weight"]}),
}


@pytest.mark.parametrize("named", BAD_FILES)
def test_a_file_that_cannot_be_used_is_refused_by_name(graft, tmp_path, wide, rows_file, named):
    file = rewritten(wide, tmp_path / "bad.gguf", BAD_FILES[named])
    message = graft("eval", 2, model=file, data=rows_file).stderr
    assert named in message and str(file) in message


@pytest.mark.parametrize(("kept", "named"), [(0, "not a GGUF file"), (100, "truncated"), (-1000, "truncated")])
def test_a_download_that_stopped_early(graft, tmp_path, wide, rows_file, kept, named):
    (tmp_path / "cut.gguf").write_bytes(wide.read_bytes()[:kept])
    assert named in graft("eval", 2, model=tmp_path / "cut.gguf", data=rows_file).stderr
