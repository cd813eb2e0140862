"""A tokenizer and template that are copied with edits must read the same in transformers and in Graft."""

import functools
import json
import shutil
import subprocess

import pytest
from harness import SMOLLM
from text_harness import random_texts, run_probe, train_ranks, train_sentencepiece, write_config, write_ranks
from transformers import AutoTokenizer

TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<done>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
EDITS = {
    "added_tokens": ["<turn>", "<PAD>", "<done>", "<turn>", 'é"\\ 中'],
    "pad_token": "<PAD>",
    "chat_template": TEMPLATE,
}
NEW = ["<turn>", "<done>", 'é"\\ 中', "<PAD>"]
CHAT = {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}], "tools": [{"name": "f"}]}
OLD_FILES = {
    "special_tokens_map.json": {
        "pad_token": {"content": "<old>", "rstrip": True},
        "additional_special_tokens": ["<l>"],
    },
    "added_tokens.json": {"<r>": 50257},
    "tokenizer_config.json": {"chat_template": "old", "add_bos_token": True},
    "chat_template.json": {"chat_template": "older"},
    "additional_chat_templates/tool_use.jinja": "old tools",
}
SOURCES = ["smollm", "gpt2", "old_files", "qwen2", "sentencepiece", "ranks"]


@pytest.fixture(scope="module")
def source(download, tmp_path_factory):
    @functools.cache
    def get(name):
        folder = tmp_path_factory.mktemp(name)
        if name == "sentencepiece":
            return write_config(train_sentencepiece(folder), tokenizer_class="LlamaTokenizer", legacy=True)
        if name == "ranks":
            write_ranks(folder / "original/tokenizer.model", train_ranks())
            return folder
        for path in download(SMOLLM if name == "smollm" else "openai-community/gpt2", weights=False).iterdir():
            if path.suffix in (".json", ".txt") and (name in ("smollm", "gpt2") or path.name != "tokenizer.json"):
                shutil.copyfile(path, folder / path.name)
        if name == "qwen2":
            (folder / "config.json").write_text('{"model_type": "qwen2"}')
        for path, content in OLD_FILES.items() if name == "old_files" else []:
            (folder / path).parent.mkdir(exist_ok=True)
            (folder / path).write_text(json.dumps(content))
        return folder

    return get


@pytest.fixture
def copy(build):
    def run(source, target, **edits):
        command = [build / "tests/bin/text_files_probe", source, target, json.dumps(edits)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise ValueError(done.stderr)
        return target

    return run


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_without_edits_the_files_are_copied_as_they_are(copy, source, tmp_path):
    expected = {
        name: data
        for name, data in contents(source("old_files")).items()
        if name not in ("config.json", "generation_config.json")
    }
    assert contents(copy(source("old_files"), tmp_path / "a")) == expected
    ranks = contents(source("ranks"))["original/tokenizer.model"]
    assert contents(copy(source("ranks"), tmp_path / "b")) == {"tokenizer.model": ranks}


def test_a_link_is_followed_only_to_a_file_of_the_same_kind(copy, tmp_path):
    model = tmp_path / "model"
    (model / "additional_chat_templates").mkdir(parents=True)
    for name in ("tokenizer.json", "additional_chat_templates/key"):
        target = tmp_path / name.split("/")[-1]
        target.write_text("{}")
        (model / name).symlink_to(target)
    assert contents(copy(model, tmp_path / "a")) == {"tokenizer.json": b"{}"}
    (model / "merges.txt").symlink_to(tmp_path / "key")
    with pytest.raises(ValueError, match="merges.txt: is a link out of its folder"):
        copy(model, tmp_path / "b")


@pytest.mark.parametrize("name", SOURCES)
def test_edits_read_the_same_in_transformers(build, copy, source, tmp_path, name):
    # The target starts with the model's config.json, and with files that the edits make stale.
    shutil.copytree(source(name), tmp_path, dirs_exist_ok=True)
    reference = AutoTokenizer.from_pretrained(copy(source(name), tmp_path, **EDITS))
    plain = ["\n\n1 <old>  <l> <r>", *random_texts(300)]
    texts = plain + [f"a{token}b {token} c{token}{token}" for token in NEW]
    before, after = run_probe(build, source(name), plain), run_probe(build, tmp_path, texts)

    assert [our.ids for our in after.encoded] == reference(texts).input_ids
    assert [our.ids for our in after.encoded[: len(plain)]] == [our.ids for our in before.encoded]
    assert reference.convert_tokens_to_ids(NEW) == list(range(before.size, before.size + len(NEW)))
    assert after.size == len(reference) == before.size + len(NEW)
    assert after.named == [*before.named[:2], "<PAD>", before.named[3]]
    assert after.named == [reference.bos_token, reference.eos_token, reference.pad_token, reference.unk_token]
    assert after.special_ids == [*before.special_ids, reference.pad_token_id]
    assert reference.decode(reference.convert_tokens_to_ids(["<done>", "<PAD>"]), skip_special_tokens=True) == "<done>"

    request = json.dumps({"chats": [CHAT], "mode": "plain"})
    done = subprocess.run([build / "tests/bin/chat_probe", tmp_path], input=request, capture_output=True, text=True)
    reply = json.loads(done.stdout)
    text = reference.apply_chat_template(CHAT["messages"], CHAT["tools"], tokenize=False)
    assert text == "<turn>user\nQ<done>\n<turn>assistant\nA<done>\n"
    assert reply["results"] == [{"text": text}]
    assert reply["end_of_turn"] == reference.convert_tokens_to_ids("<done>")
    assert not {*OLD_FILES} - {"tokenizer_config.json"} & {*contents(tmp_path)}

    once = contents(tmp_path)
    assert contents(copy(tmp_path, tmp_path, **EDITS)) == once


def test_what_is_one_token_already_stays_as_it_is(build, copy, source, tmp_path):
    copy(source("smollm"), tmp_path, added_tokens=["<|im_start|>", "the", " the", "é"], pad_token="<|endoftext|>")
    before, after = (run_probe(build, folder, ["other then café"]) for folder in (source("smollm"), tmp_path))
    assert (after.size, after.special_ids, after.encoded[0].ids) == (
        before.size,
        before.special_ids,
        before.encoded[0].ids,
    )
    reference = AutoTokenizer.from_pretrained(tmp_path)
    assert reference.pad_token == after.named[2] == "<|endoftext|>"
    assert reference.chat_template == AutoTokenizer.from_pretrained(source("smollm")).chat_template


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"added_tokens": ["<a>", ""]}, "a token to add is empty"),
        ({"added_tokens": ["Ġthe"]}, 'is the vocabulary\'s name for " the"'),
        ({"chat_template": "\n"}, "the new chat template is empty"),
        ({"chat_template": "\n{% if %}"}, "the new chat template:2"),
    ],
)
def test_a_bad_edit_writes_nothing(copy, source, tmp_path, edits, message):
    with pytest.raises(ValueError, match=message):
        copy(source("gpt2"), tmp_path, **edits)
    assert not contents(tmp_path)


def test_a_new_token_never_takes_the_id_of_another(copy, tmp_path):
    (tmp_path / "tokenizer.json").write_text('{"model": {"vocab": {"a": 0, "b": 2}, "merges": []}}')
    with pytest.raises(ValueError, match="ids have gaps"):
        copy(tmp_path, tmp_path / "copy", added_tokens=["<done>"])
