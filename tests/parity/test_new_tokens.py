"""--add-tokens, --pad-token, --embedding-multiple and --chat-template."""

import json

import peft
import pytest
import tokenizers
import torch
import transformers
from harness import grown, load_model, logit_error, make_model, write_rows
from safetensors.torch import load_file, save_file

SIZE = 258  # Every byte, the end token and a reserved one.
ROWS = [{"prompt": "hi ", "completion": "yo<done>"}, {"prompt": "bye ", "completion": "[A,B] see you<done>"}]


def model_with_text(folder, family, rows=SIZE):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>", "<reserved>"])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)
    return make_model(folder, family, vocab_size=rows, eos_token_id=256)


def reloaded(model, run):
    if not (run / "adapter_config.json").exists():
        return load_model(run)
    size = json.loads((run / "added_tokens_info.json").read_text())["new_embedding_size"]
    return peft.PeftModel.from_pretrained(grown(load_model(model), size), run)


def tables(model):
    model = model.merge_and_unload() if isinstance(model, peft.PeftModel) else model
    return model.get_input_embeddings().weight, model.get_output_embeddings().weight


@pytest.mark.sampled
@pytest.mark.parametrize(
    "options",
    [{}, {"method": "qdora"}, {"method": "full"}, {"modules_to_save": "embed_tokens,lm_head"}],
    ids=["lora", "qdora", "full", "saved"],
)
@pytest.mark.parametrize("family", ["llama", "qwen3"], ids=["untied", "tied"])
def test_a_token_is_added_taught_and_emitted(graft, tmp_path, family, options):
    model, run = model_with_text(tmp_path / "model", family), tmp_path / "run"
    options |= {"add_tokens": ["<done>", "[A,B]"], "pad_token": "[PAD]", "embedding_multiple": 8}
    graft(
        "train", model=model, data=write_rows(tmp_path / "a.jsonl", ROWS), output=run, max_steps=60, lr=0.01, **options
    )

    info = json.loads((run / "added_tokens_info.json").read_text())
    assert info == {"num_new_tokens": 264 - SIZE, "new_embedding_size": 264}
    tokenizer = transformers.AutoTokenizer.from_pretrained(run)
    assert (tokenizer.encode("<done>[A,B]"), tokenizer.pad_token_id) == ([SIZE, SIZE + 1], SIZE + 2)
    for row in ROWS:
        reply = graft.json("generate", model=run, prompt=row["prompt"])
        assert (reply["text"], reply["tokens"][-1]) == (row["completion"], SIZE)
    ids = tokenizer.encode("bye [A,B] see you<done>")
    assert (
        logit_error(
            graft, reloaded(model, run), ids, model=run, quantization=None if "full" in str(options) else "none"
        )
        < 1e-4
    )


@pytest.mark.parametrize("rows", [SIZE, 300], ids=["grows", "has-room"])
@pytest.mark.parametrize("family", ["llama", "qwen3"], ids=["untied", "tied"])
def test_new_rows_start_at_the_mean_and_only_they_train(graft, tmp_path, family, rows):
    model = model_with_text(tmp_path / "model", family, rows)
    options = {"model": model, "data": write_rows(tmp_path / "a.jsonl", ROWS), "add_tokens": ["<done>", " "]}
    graft("train", output=tmp_path / "start", lr=0, **options)
    graft("train", output=tmp_path / "run", lr=0.01, max_steps=3, weight_decay=0.1, **options)
    (known,) = transformers.AutoTokenizer.from_pretrained(model).encode(" ")
    models = (load_model(model), reloaded(model, tmp_path / "start"), reloaded(model, tmp_path / "run"))
    for base, start, end in zip(*map(tables, models), strict=True):
        assert len(end) == max(rows, SIZE + 1)
        torch.testing.assert_close(start[SIZE], base[:SIZE].mean(0))
        assert torch.equal(start[:SIZE], base[:SIZE]) and torch.equal(start[SIZE + 1 :], base[SIZE + 1 :])
        assert (end != start).any(1).nonzero().flatten().tolist() == [known, SIZE]


@pytest.mark.parametrize(
    "row",
    [lambda table: 1e-20, lambda table: table[:257].mean(0), lambda table: table[256] * 1.03],
    ids=["zero", "mean", "copy"],
)
def test_a_token_that_the_base_never_learned_gets_a_row_that_trains(graft, tmp_path, row):
    model = model_with_text(tmp_path / "model", "llama")
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": "hi", "completion": "<reserved>"}])

    def trained_rows(name, data=data, **options):
        graft("train", model=model, data=data, output=tmp_path / name, **{"max_steps": 2} | options)
        return json.loads((tmp_path / name / "adapter_config.json").read_text()).get("trainable_token_indices")

    assert not trained_rows("learned")
    tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][257] = row(tensors["model.embed_tokens.weight"])
    save_file(tensors, model / "model.safetensors")
    rows = trained_rows("unlearned")
    assert 257 in rows["model.embed_tokens"] and 257 in rows["lm_head"]
    assert trained_rows("unlearned", resume=True, max_steps=3) == rows


def test_ordinary_text_on_a_real_model_trains_no_rows(graft, smollm, shared_data):
    data = shared_data / "gsm8k" / "test.jsonl"
    assert "never learned" not in graft("train", model=smollm, data=data, dry_run=True).stderr


def test_a_template_is_set_for_data_training_and_the_result(graft, tmp_path):
    model, template = model_with_text(tmp_path / "model", "llama"), tmp_path / "template.jinja"
    template.write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    options = {"model": model, "data": write_rows(tmp_path / "a.jsonl", ROWS[:1]), "chat_template": template}
    options["add_tokens"] = "<end>"
    graft("train", output=tmp_path / "run", max_steps=60, lr=0.01, **options)
    chat = [{"role": "user", "content": "hi "}, {"role": "assistant", "content": "yo<done>"}]
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path / "run").apply_chat_template(chat)["input_ids"]
    assert json.loads(graft("data", json=True, **options).stdout)["input_ids"] == expected
    reply = graft.json("generate", model=tmp_path / "run", prompt="hi ")
    assert (reply["text"], reply["finish_reason"]) == ("yo<done>", "stop")

    template.write_text("{% if %}")
    assert "template.jinja" in graft("data", 2, **options).stderr
