"""Logits, NF4 weights, adapters and generated text, against transformers, bitsandbytes and PEFT."""

import bitsandbytes
import peft
import pytest
import torch
import transformers
from harness import edit_config, load_model, logit_error, make_model, make_rows, mean_loss, write_rows


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_sharded_weights(graft, tmp_path, family, tied, dtype):
    model = make_model(tmp_path / "model", family, dtype, shard_size="40KB", tie_word_embeddings=tied)
    assert len(list(model.glob("*.safetensors"))) > 2
    assert logit_error(graft, load_model(model), model=model) < 1e-4


def test_a_head_that_differs_from_the_embeddings_is_not_tied(graft, tmp_path):
    model = make_model(tmp_path / "model", "llama")
    edit_config(model, lambda config: config.update(tie_word_embeddings=True))
    assert logit_error(graft, load_model(model), model=model) < 1e-4


@pytest.mark.parametrize("name", ["llama", "gpt2", "smollm"])
def test_nf4_weights_are_those_of_bitsandbytes(graft, request, tiny, name):
    model = request.getfixturevalue(name) if name == "smollm" else tiny(name)
    ours = graft.probe([1], model=model, quantization="nf4", weights=True)
    modules = {
        n: m for n, m in load_model(model, nf4=True).named_modules() if isinstance(m, bitsandbytes.nn.Linear4bit)
    }
    assert modules.keys() == ours.keys() - {"logits"}
    for path, module in modules.items():
        expected = bitsandbytes.functional.dequantize_4bit(module.weight.data, module.weight.quant_state)
        torch.testing.assert_close(
            ours[path], expected, rtol=1e-6, atol=0, msg=lambda text, path=path: f"{path}: {text}"
        )


@pytest.mark.sampled
@pytest.mark.parametrize("method", ["lora", "dora", "qlora", "qdora"])
@pytest.mark.parametrize(("family", "targets"), [("llama", None), ("gpt2", None), ("gpt2", "attn.c_proj,c_fc")])
def test_peft_loads_our_adapters(graft, tmp_path, tiny, rows_file, family, targets, method):
    run = tmp_path / "run"
    graft(
        "train",
        model=tiny(family),
        data=rows_file,
        output=run,
        method=method,
        lora_targets=targets,
        max_steps=5,
        lr=0.003,
    )
    base = load_model(tiny(family), nf4=method.startswith("q"))
    assert logit_error(graft, base, adapter=run) > 1e-2
    assert logit_error(graft, peft.PeftModel.from_pretrained(base, run), adapter=run) < 1e-4


@pytest.mark.parametrize("method", ["dora", "qdora"])
def test_a_fresh_adapter_changes_nothing(graft, tmp_path, tiny, rows_file, method):
    graft("train", model=tiny("llama"), data=rows_file, output=tmp_path / "run", method=method, lr=0)
    assert logit_error(graft, load_model(tiny("llama"), nf4=method == "qdora"), adapter=tmp_path / "run") < 1e-4


def test_eval(graft, tmp_path, tiny):
    rows = make_rows(40)
    result = graft.json("eval", model=tiny("llama"), data=write_rows(tmp_path / "rows.jsonl", rows), precision="fp32")
    loss = mean_loss(load_model(tiny("llama")), rows)
    trained = sum(label != -100 for row in rows for label in row["labels"])
    assert len(result.pop("worst")) == 3
    assert result == pytest.approx(
        {"loss": loss.item(), "perplexity": loss.exp().item(), "trained_tokens": trained}, rel=1e-5
    )


@pytest.mark.slow
def test_greedy_chat_and_exact_match(graft, tmp_path, smollm):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(smollm), load_model(smollm)
    rows = []
    for prompt in ["What is 2 + 2?", "Hello!"]:
        ids = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        reply = model.generate(**ids, max_new_tokens=200, do_sample=False)[0, ids["input_ids"].shape[1] :]
        assert reply[-1] == tokenizer.eos_token_id
        rows.append({"prompt": prompt, "completion": tokenizer.decode(reply[:-1])})
        assert graft("generate", model=smollm, prompt=prompt).stdout == rows[-1]["completion"] + "\n"
    rows.append(rows[0] | {"completion": rows[0]["completion"][:-1]})
    result = graft.json("eval", model=smollm, data=write_rows(tmp_path / "rows.jsonl", rows), generate=True)
    assert result["exact_match"] == pytest.approx(2 / 3)


def test_real_gpt2_continues_a_long_raw_prompt(graft, download):
    folder = download("distilbert/distilgpt2")
    prompt = " ".join(str(number) for number in range(560))  # More than one batch of tokens.
    ids = transformers.AutoTokenizer.from_pretrained(folder)(prompt, return_tensors="pt")
    expected = load_model(folder).generate(**ids, max_new_tokens=12, do_sample=False)[0, -12:]
    assert graft.json("generate", model=folder, prompt=prompt, raw=True, max_tokens=12)["tokens"] == expected.tolist()


def test_sampling_follows_the_seed(graft, smollm):
    def sample(seed):
        return graft.json("generate", model=smollm, prompt="Name a thing.", temperature=1.5, seed=seed, max_tokens=8)

    assert sample(1) == sample(1) != sample(2)


@pytest.mark.unsanitized
def test_the_stop_token_is_learned_when_it_is_also_the_pad_token(graft, tmp_path, smollm):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)
    assert tokenizer.pad_token == tokenizer.eos_token
    rows = [{"prompt": "hi", "completion": "yo"}, {"prompt": "and a longer one", "completion": "has a longer answer"}]
    run = tmp_path / "run"
    graft("train", model=smollm, data=write_rows(tmp_path / "rows.jsonl", rows), output=run, max_steps=15, lr=1e-3)
    reply = graft.json("generate", adapter=run, prompt="hi")
    assert (reply["text"], reply["finish_reason"]) == ("yo", "stop")
    assert transformers.AutoTokenizer.from_pretrained(run).chat_template == tokenizer.chat_template
