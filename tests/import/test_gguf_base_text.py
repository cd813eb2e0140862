"""The tokenizer and the template of a GGUF base, against llama.cpp with the same file."""

import json
import subprocess
import unicodedata
from pathlib import Path

import pytest
import torch
import transformers
from harness import Graft, mean_loss, write_rows
from llama_cpp_harness import quantize, serve, to_gguf
from test_gguf_base import rewritten
from test_gguf_text import BYTE_LEVEL, assert_same_ids, byte_level, finish, pieces, texts
from text_harness import train_sentencepiece

pytestmark = pytest.mark.usefixtures("own_cache")
# Every name under which llama.cpp has a pre-tokenizer that Graft has too.
NAMES = "gpt-2 phi-2 olmo smollm starcoder refact qwen2 deepseek-r1-qwen qwen35 llama-bpe llama3 llama-v3 falcon3"
NAMES += " falcon-h1 lfm2 pixtral dbrx smaug-bpe glm4 chatglm-bpe deepseek-v3 tekken gpt-4o"


def folder_of(graft, file, rows_file):
    """Returns the folder of Hugging Face's files that Graft makes for the file."""
    graft("eval", model=file, data=rows_file)
    [folder] = (graft.scratch / "cache" / "gguf").iterdir()
    return folder


@pytest.fixture(scope="module")
def byte_level_file(build, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes")
    return to_gguf(Graft(build, folder), finish(folder / "model", byte_level(*BYTE_LEVEL["gpt-2"])), "out", True)[0]


@pytest.mark.sampled
@pytest.mark.parametrize("name", NAMES.split())
def test_byte_level_ids(graft, build, tmp_path, byte_level_file, rows_file, name):
    def rename(keys, _):
        keys["tokenizer.ggml.pre"] = name
        del keys["tokenizer.ggml.add_bos_token"]  # Each name has its own default.

    file = rewritten(byte_level_file, tmp_path / "model.gguf", rename)
    # llama.cpp has these patterns right only for ASCII, and Graft keeps to the ones that the models were trained with.
    inexact = name in ("tekken", "gpt-4o")
    chosen = [unicodedata.normalize("NFC", text) for text in texts() if text.isascii() or not inexact]
    assert_same_ids(build, folder_of(graft, file, rows_file), file, chosen)


@pytest.mark.parametrize("style", ["legacy", "gemma"])
def test_sentencepiece_ids(graft, build, tmp_path, rows_file, style):
    tokenizer = pieces(train_sentencepiece(tmp_path) / "tokenizer.model", style)
    file = to_gguf(graft, finish(tmp_path / "model", tokenizer), "out", merge=True)[0]
    assert_same_ids(build, folder_of(graft, file, rows_file), file, texts())


def test_an_unknown_pre_tokenizer_is_refused(graft, tmp_path, byte_level_file, rows_file):
    file = rewritten(
        byte_level_file, tmp_path / "x.gguf", lambda keys, _: keys.update({"tokenizer.ggml.pre": "viking"})
    )
    assert "the pre-tokenizers that are" in graft("eval", 2, model=file, data=rows_file).stderr


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_a_chat_has_one_bos_as_in_llama_server(graft, tmp_path, byte_level_file, start):
    template = start + "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}</s>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant: {% endif %}"
    change = {"tokenizer.chat_template": template}
    file = rewritten(byte_level_file, tmp_path / "chat.gguf", lambda keys, _: keys.update(change))
    with serve(file) as server:
        theirs = server.prompt_ids([{"role": "user", "content": "Hi there"}])
    chat = [{"role": "user", "content": "Hi there"}, {"role": "assistant", "content": "Yes?"}]
    row = graft.json("data", model=file, data=write_rows(tmp_path / "chat.jsonl", [{"messages": chat}]))
    assert row["input_ids"][: len(theirs) - 1] == theirs[:-1]  # The prompt's last space joins the answer's first word.


@pytest.fixture(scope="module")
def real_file(build, smollm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    return to_gguf(Graft(build, folder), smollm, "base", merge=True, dtype="bf16")[0]


@pytest.mark.slow
@pytest.mark.unsanitized
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K_M", "IQ4_XS"])
def test_a_real_models_loss_is_transformers(graft, tmp_path, smollm, real_file, kind):
    file = quantize(real_file, kind)
    chat = [{"role": "user", "content": "Capital of Peru, é 12?"}, {"role": "assistant", "content": "It is Lima."}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)
    prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
    ids = tokenizer.apply_chat_template(chat)["input_ids"][:-1]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, dtype=torch.float32)
    expected = mean_loss(theirs, [{"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]}]).item()
    ours = graft.json("eval", model=file, data=write_rows(tmp_path / "a.jsonl", [{"messages": chat}]), precision="fp32")
    print(f"{kind}: {ours['loss']} against {expected}")
    assert ours["loss"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
@pytest.mark.unsanitized
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K_M", "IQ4_XS"])
def test_the_demo_learns_and_llama_server_gives_its_replies(graft, build, tmp_path, real_file, kind):
    file, work = quantize(real_file, kind), tmp_path / "demo"
    script = Path(__file__).resolve().parents[2] / "examples" / "demo" / "run.sh"
    subprocess.run([script, build, work, file], check=True, capture_output=True)
    scores = graft.json("eval", adapter=work / "run", data=work / "test.jsonl", generate=True)
    print(kind, scores)
    assert scores["exact_match"] >= 0.95
    orders = [json.loads(line)["prompt"] for line in (work / "test.jsonl").read_text().splitlines()]
    with serve(file, "--lora", to_gguf(graft, work / "run", "adapter")[0]) as server:
        for order in orders[:20]:
            ours = graft.json("generate", adapter=work / "run", prompt=order, max_tokens=64)
            assert server.answer(order, max_tokens=64)["text"] == ours["text"]
