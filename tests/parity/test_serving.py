"""The serving engine: every reply from a mixed batch is what transformers and PEFT give for that request alone."""

import functools
import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import peft
import pytest
import torch
from harness import grown, load_model, logits_of, make_adapter, make_model, make_rows, write_rows
from safetensors.torch import load_file, save_file
from serving_harness import serve
from test_adapters import FEATURES
from test_families import PHI3_LONG
from tiny_configs import VOCABULARY

GROWN = VOCABULARY + 3
KINDS = {
    "lora": {},
    "rslora": {"use_rslora": True, "r": 16, "lora_alpha": 16, "deviation": 0.01},
    "rank-1": {"r": 1, "lora_alpha": 2},
    "dora": {"use_dora": True},
    "lora-bias": {"lora_bias": True},
    "bias": {"bias": "all"},
    "new-tokens": {"vocabulary": GROWN, "trainable_token_indices": [VOCABULARY, VOCABULARY + 1, VOCABULARY + 2]},
}
LAYOUTS = {
    "one": {},
    "tensor": {"tensor_parallel_size": 2},
    "fully-sharded": {"tensor_parallel_size": 2, "fully_sharded_loras": True},
}


class Family:
    """A base with adapters, and PEFT's model for each."""

    def __init__(self, folder, model, kinds, nf4=False):
        self.model = model
        self.adapters = {name: make_adapter(folder / name, model, **kind) for name, kind in kinds.items()}
        self.references = {None: load_model(model, nf4)}
        for name, adapter in self.adapters.items():
            base = grown(load_model(model, nf4), kinds[name].get("vocabulary"))
            self.references[name] = peft.PeftModel.from_pretrained(base, adapter)

    def requests(self, each=2):
        """Yields ragged prompts with a common start, so that a prefix cached for one adapter could be misused for
        another."""
        rng = random.Random(0)
        for _ in range(each):
            for name, reference in self.references.items():
                last = reference.get_input_embeddings().weight.shape[0] - 1
                yield name, [*range(3, 23), *(rng.randrange(last) for _ in range(rng.randrange(30))), last, 9, 5]

    def check(self, server, requests=None, tokens=24, by_step=False):
        def ask(request):
            return server.complete(request[1], request[0], max_tokens=tokens, ignore_eos=True, logprobs=3)

        requests = list(requests or self.requests())
        with ThreadPoolExecutor(len(requests)) as pool:
            replies = list(pool.map(ask, requests))
        for (name, prompt), reply in zip(requests, replies, strict=True):
            ids, reference = prompt + reply.token_ids, self.references[name]
            if by_step:
                logits = torch.stack([logits_of(reference, ids[:end])[-1] for end in range(len(prompt), len(ids))])
            else:
                logits = logits_of(reference, ids[:-1])[len(prompt) - 1 :]
            expected, likeliest = logits.log_softmax(1).topk(3)
            assert reply.token_ids == likeliest[:, 0].tolist(), name
            assert len(reply.token_ids) == tokens
            actual = torch.tensor([sorted(top.values(), reverse=True) for top in reply.logprobs.top_logprobs])
            assert (actual - expected).abs().max() < 1e-4, name
            assert reply.logprobs.token_logprobs == pytest.approx(expected[:, 0].tolist(), abs=1e-4), name


def check_until_mixed(family, server, models, **options):
    """Repeats the check until a batch has mixed `models` models. On a busy machine, tiny replies may not overlap."""
    for _ in range(10):
        family.check(server, **options)
        if server.steps_mixing(models) > 0:
            return
    pytest.fail(f"no batch had {models} models")


@pytest.fixture(scope="module")
def with_all_kinds(tmp_path_factory):
    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        biases = {"attention_bias": True, "mlp_bias": True} if name == "llama" else {}
        return Family(folder, make_model(folder / "model", name, **biases), KINDS)

    return make


# Llama has column and row layers; GPT-2 fuses Q, K and V; Phi-3 fuses gate and up too.
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["llama", "gpt2", "phi3"])
def test_mixed_batches_match_peft(build, with_all_kinds, name, layout):
    family = with_all_kinds(name)
    options = {"enable_lora_bias": True, "max_num_batched_tokens": 29, **LAYOUTS[layout]}
    with serve(build, family.model, family.adapters, **options) as server:
        check_until_mixed(family, server, len(family.references), tokens=60)
        assert server.metric("vllm:prefix_cache_hits_total") > 0


@pytest.mark.sampled
@pytest.mark.parametrize("layout", ["one", "fully-sharded"])
@pytest.mark.parametrize("name", sorted({family for family, _, _ in FEATURES.values()}))
def test_every_feature_of_peft_is_served(build, tmp_path, tiny, name, layout):
    kinds = {feature: settings for feature, (family, settings, _) in FEATURES.items() if family == name}
    if name == "gemma2":
        kinds["norms"] = {"modules_to_save": ["post_attention_layernorm", "pre_feedforward_layernorm"]}
    if name == "llama":
        kinds["grown"] = {"vocabulary": GROWN, "modules_to_save": ["embed_tokens", "lm_head"]}
    family = Family(tmp_path, tiny(name), kinds)
    with serve(build, family.model, family.adapters, enable_lora_bias=True, **LAYOUTS[layout]) as server:
        check_until_mixed(family, server, 3)


def test_vllms_layout_of_new_tokens(build, graft, tmp_path):
    tied = make_model(tmp_path / "model", "llama", tie_word_embeddings=True)
    family = Family(tmp_path, tied, {"new-tokens": KINDS["new-tokens"]})
    graft("export", adapter=family.adapters["new-tokens"], to="vllm-0.11", output=tmp_path / "old")
    assert (tmp_path / "old" / "new_embeddings.safetensors").exists()
    with serve(build, family.model, {"new-tokens": tmp_path / "old"}) as server:
        family.check(server, [each for each in family.requests() if each[0] in (None, "new-tokens")])
        with pytest.raises(openai.BadRequestError, match=f"token ids from 0 to {VOCABULARY - 1}"):
            server.complete([1, GROWN - 1])


@pytest.mark.parametrize("layout", ["one", "fully-sharded"])
def test_preemption_and_adapter_eviction_change_no_reply(build, with_all_kinds, layout):
    family = with_all_kinds("llama")
    page = 16 * 2 * 2 * 24 * 4 // LAYOUTS[layout].get("tensor_parallel_size", 1)
    options = {"max_loras": 2, "max_cpu_loras": 3, "kv_cache_memory_bytes": 10 * page, **LAYOUTS[layout]}
    with serve(build, family.model, family.adapters, enable_lora_bias=True, **options) as server:
        family.check(server, tokens=60)
        assert server.steps_mixing(4) == 0
        assert server.metric("vllm:num_preemptions_total") > 0
        assert server.metric("graft:adapter_evictions_total") > 0
        assert server.metric("graft:adapters_loaded") == 3


@pytest.mark.parametrize(
    "options", [{}, {"kernels": "reference"}, LAYOUTS["tensor"]], ids=["fused", "reference", "tensor"]
)
def test_an_nf4_base(build, tmp_path, tiny, options):
    family = Family(tmp_path, tiny("llama"), {"lora": {}, "dora": {"use_dora": True}}, nf4=True)
    with serve(build, family.model, family.adapters, quantization="nf4", **options) as server:
        family.check(server)


def test_longrope_starts_again_past_the_original_context(build, tmp_path):
    family = Family(tmp_path, make_model(tmp_path / "model", "phi3", **PHI3_LONG), {"lora": {}})
    with serve(build, family.model, family.adapters) as server:
        family.check(server, [(name, list(range(length))) for name in (None, "lora") for length in (35, 50)], 12, True)


def test_a_run_is_served_on_the_base_that_it_was_trained_on(build, graft, tmp_path, tiny):
    run, rows = tmp_path / "run", write_rows(tmp_path / "rows.jsonl", make_rows(4))
    graft("train", model=tiny("llama"), data=rows, output=run, method="qlora", max_steps=4, lr=0.02)
    family = Family(tmp_path, tiny("llama"), {}, nf4=True)
    family.references["tuned"] = peft.PeftModel.from_pretrained(load_model(tiny("llama"), nf4=True), run)
    with serve(build, run, served_model_name="tuned") as server:
        family.check(server, [("tuned", [4, 5, 6])])
        assert "NF4" not in server.log
    with serve(build, tiny("llama"), {"tuned": run}, quantization="none") as server:
        assert "trained on NF4" in server.log


@pytest.mark.parametrize("layout", ["one", "tensor"])
def test_an_evicted_adapter_whose_files_changed_is_not_passed_off_as_itself(build, tmp_path, with_all_kinds, layout):
    family = with_all_kinds("llama")
    adapters = {"dora": family.adapters["dora"], "lora": shutil.copytree(family.adapters["lora"], tmp_path / "lora")}
    with serve(build, family.model, adapters, max_loras=1, **LAYOUTS[layout]) as server:
        config = json.loads((adapters["lora"] / "adapter_config.json").read_text())
        (adapters["lora"] / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": 1}))
        with pytest.raises(openai.InternalServerError, match="no longer as it was"):
            server.complete([1, 2, 3], "lora")
        family.check(server, [("dora", [1, 2, 3])])


def test_an_adapter_that_overflows_fails_alone(build, tmp_path, with_all_kinds):
    family = with_all_kinds("llama")
    weights = shutil.copytree(family.adapters["lora"], tmp_path / "wild") / "adapter_model.safetensors"
    save_file({name: tensor * 1e30 for name, tensor in load_file(weights).items()}, weights)
    with serve(build, family.model, {"wild": weights.parent, "lora": family.adapters["lora"]}) as server:
        with pytest.raises(openai.InternalServerError, match="not finite"):
            server.complete(list(range(40)), "wild")
        family.check(server, [("lora", [1, 2, 3]), (None, list(range(40)))])


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("lora-bias", {}, "Adapter bias cannot be used for model.layers.0.mlp.down_proj without --enable-lora-bias."),
        ("bias", {}, "Adapter bias cannot be used for model.layers.0.mlp.down_proj without --enable-lora-bias."),
        ("rslora", {"max_lora_rank": 8}, "LoRA rank 16 is greater than max_lora_rank 8."),
        ("lora", {"max_loras": 3, "max_cpu_loras": 2}, "must be at least --max-loras"),
        ("lora", {"max_model_len": 129}, "only 128 positions"),
        ("lora", {"max_model_len": 128, "kv_cache_memory_bytes": "20KB"}, "raise --kv-cache-memory-bytes"),
        ("lora", {"tensor_parallel_size": 3}, "doesn't divide"),
        ("bias", {"tensor_parallel_size": 2}, "without --enable-lora-bias"),
    ],
)
def test_refusals_come_at_the_start(graft, with_all_kinds, kind, options, message):
    family = with_all_kinds("llama")
    result = graft("serve", 2, model=family.model, port=0, lora_modules=f"a={family.adapters[kind]}", **options)
    assert message in result.stderr
