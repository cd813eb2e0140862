"""Text that holds a word from --add-tokens must come back as it was: in Graft, in transformers and in llama.cpp."""

import json
import random
import subprocess

import pytest
from harness import make_model, write_rows
from llama_cpp_harness import Model, to_gguf
from text_harness import random_texts, run_probe, train_sentencepiece, write_config
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer

WORDS = ["Quillon", "Bäckerei", "BÃ¤ckerei", "São Tomé", "<c++|(é)>", "東京都"]
SENTENCEPIECE = {
    "normalizer": {},
    "metaspace-always": {"tokenizer_class": "LlamaTokenizer", "legacy": True},
    "metaspace-first": {"tokenizer_class": "LlamaTokenizer"},
}
KINDS = [*SENTENCEPIECE, "bytes", "bytes-with-prefix"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """base(kind) returns a new folder with a tokenizer. The kinds differ in how they add a space before a text."""
    pieces = (train_sentencepiece(tmp_path_factory.mktemp("pieces")) / "tokenizer.model").read_bytes()

    def make(kind):
        folder = tmp_path_factory.mktemp(kind)
        if kind in SENTENCEPIECE:
            (folder / "tokenizer.model").write_bytes(pieces)
            return write_config(folder, **SENTENCEPIECE[kind])
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=kind == "bytes-with-prefix")
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens(["</s>"])
        tokenizer.save(str(folder / "tokenizer.json"))
        return write_config(folder, eos_token="</s>")

    return make


def with_words(build, source, target, words):
    command = [build / "tests/bin/text_files_probe", source, target, json.dumps({"added_tokens": words})]
    subprocess.run(command, check=True)
    return target


def texts_with(words, count):
    generator = random.Random(0)
    pieces = [*words, *words, " ", " ", " the", "s", ",", "\n", "(", "é"]
    return ["".join(generator.choices(pieces, k=generator.randrange(1, 9))).strip() or "a" for _ in range(count)]


@pytest.mark.parametrize("kind", KINDS)
def test_text_around_added_words_is_kept(build, base, tmp_path, kind):
    source = base(kind)
    # The words are added in two rounds, as when a run starts from an earlier run's tokenizer.
    first = with_words(build, source, tmp_path / "first", WORDS[:3])
    folder = with_words(build, first, tmp_path / "second", WORDS)
    reference = AutoTokenizer.from_pretrained(folder)
    texts = texts_with(WORDS, 300)
    for text, ours in zip(texts, run_probe(build, folder, texts).encoded, strict=True):
        assert ours.plain_ids == reference.encode(text, add_special_tokens=False), text
        assert reference.decode(ours.plain_ids) == ours.decoded.decode(), text
        assert ours.decoded.decode().removeprefix(" " * (kind == "bytes-with-prefix")) == text
        for word in WORDS:
            assert ours.plain_ids.count(reference.convert_tokens_to_ids(word)) == text.count(word), text

    others = random_texts(300)
    before, after = (run_probe(build, each, others).encoded for each in (source, folder))
    assert [(text.ids, text.decoded) for text in after] == [(text.ids, text.decoded) for text in before]


def test_thousands_of_words_can_be_added(build, base, tmp_path):
    words = [f"Wort{index}x" for index in range(9000)]
    folder = with_words(build, base("normalizer"), tmp_path, words)
    text = f"{words[-1]}, {words[0]}."
    (ours,) = run_probe(build, folder, [text]).encoded
    assert ours.plain_ids == Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text, None, False, False).ids
    assert (len(ours.plain_ids), ours.decoded.decode()) == (5, text)


@pytest.mark.parametrize("kind", ["normalizer", "bytes"])
def test_a_tuned_model_writes_the_rows_own_text(graft, base, tmp_path, kind):
    answer = "ask Quillon, then Bäckerei's cook"
    rows = 1500 if kind == "normalizer" else 257
    model = make_model(base(kind), "llama", vocab_size=rows, eos_token_id=2 if kind == "normalizer" else 256)
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": "Who?\n", "completion": answer}])
    run = tmp_path / "run"
    graft("train", model=model, data=data, output=run, add_tokens=WORDS[:2], method="full", max_steps=40, lr=0.01)
    reply = graft.json("generate", model=run, prompt="Who?\n")
    assert reply["text"] == answer
    assert {rows, rows + 1} <= set(reply["tokens"])
    assert AutoTokenizer.from_pretrained(run).decode(reply["tokens"], skip_special_tokens=True) == answer
    file, log = to_gguf(graft, run, "gguf", merge=True)
    assert ("a space after the added token 'Quillon'" in log) == (kind == "normalizer")
    with Model(file) as exported:
        assert b"".join(exported.piece(token, special=False) for token in reply["tokens"]).decode() == answer
