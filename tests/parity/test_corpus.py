"""`graft corpus` and the order of samples, against megatron-core."""

import json
import random
import resource
import signal
import subprocess
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
import transformers
from megatron_harness import datasets, random_documents, read_sequences, write_corpus
from text_harness import LLAMA3_WORDS, random_texts

TEXTS = random_texts(400)  # A few are empty.


def make_tokenizer(folder, kind, size=None):
    """`kind` is "bytes", which splits words first, or "spaces", which merges across words and adds BOS and a space."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    split, alphabet = tokenizers.pre_tokenizers, []
    if kind == "bytes":
        words = split.Split(tokenizers.Regex(LLAMA3_WORDS), "isolated")
        tokenizer.pre_tokenizer = split.Sequence([words, split.ByteLevel(add_prefix_space=False, use_regex=False)])
        alphabet = split.ByteLevel.alphabet()
    else:
        tokenizer.pre_tokenizer = split.Metaspace(prepend_scheme="first", split=False)
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=900, special_tokens=["<unk>", "<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([*TEXTS, *["a a"] * 99, *["a a a"] * 99], trainer)
    if size:
        edited = json.loads(tokenizer.to_str())
        vocabulary = edited["model"]["vocab"]
        vocabulary |= {f"<unused {index}>": index for index in range(len(vocabulary), size)}
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(edited))
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    wrapped.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return make_tokenizer(tmp_path_factory.mktemp("tokenizer"), "bytes")


def write_texts(path, texts, key="text"):
    path.write_text("".join(json.dumps({"id": index, key: text}) + "\n" for index, text in enumerate(texts)))
    return path


def check_corpus(graft, tokenizer, data, texts, **options):
    ours = graft.scratch / "new" / "ours"
    report = graft.json("corpus", tokenizer=tokenizer, data=data, output=ours, **options)
    encoder = transformers.AutoTokenizer.from_pretrained(tokenizer)
    end = [encoder.eos_token_id] if options.get("append_eod") else []
    documents = [ids and ids + end for ids in encoder(texts).input_ids]
    theirs = write_corpus(graft.scratch / "theirs", documents, len(encoder))
    for kind in ("bin", "idx"):
        assert Path(report[kind]).read_bytes() == Path(f"{theirs}.{kind}").read_bytes()
    sequences = [ids for ids in documents if ids]
    assert read_sequences(ours) == sequences
    assert (report["documents"], report["tokens"]) == (len(sequences), sum(map(len, sequences)))


@pytest.mark.parametrize(
    ("kind", "size", "append_eod"),
    [("bytes", None, False), ("bytes", 65499, True), ("bytes", 65500, True), ("spaces", None, True)],
)
def test_files_are_megatrons(graft, tmp_path, kind, size, append_eod):
    tokenizer = make_tokenizer(tmp_path / "tokenizer", kind, size)
    check_corpus(graft, tokenizer, write_texts(tmp_path / "rows.jsonl", TEXTS), TEXTS, append_eod=append_eod)


def test_every_format_keeps_its_order(graft, tokenizer, tmp_path):
    many = TEXTS * 20  # Several batches for each thread.
    write_texts(tmp_path / "rows.jsonl", many, key="Body")
    (tmp_path / "list.json").write_text(json.dumps([{"body": text} for text in TEXTS[:50]], indent=2))
    pyarrow.parquet.write_table(pyarrow.table({"body": TEXTS[50:], "text": TEXTS[:-50]}), tmp_path / "rows.parquet")
    plain = ["{one}\r\nline é\n", "", "two 😀\n"]
    (tmp_path / "books" / ".cache").mkdir(parents=True)
    for name, text, encoding in zip("abc", plain, ["utf-8-sig", "utf-8", "utf-16"], strict=True):
        (tmp_path / "books" / f"train-{name}.TXT").write_bytes(text.encode(encoding))
    for name in ("test.txt", ".cache/train.txt", "train.md"):
        (tmp_path / "books" / name).write_text("left out")
    with_lf = [text.replace("\r\n", "\n") for text in plain]
    data = [tmp_path / name for name in ("rows.jsonl", "books", "list.json", "*.parquet")]
    check_corpus(graft, tokenizer, data, many + with_lf + TEXTS, json_keys="body", append_eod=True, threads=3)


@pytest.mark.parametrize("kind", ["bytes", "spaces"])
def test_a_long_text_gives_the_tokens_of_the_whole(graft, tmp_path, kind):
    text = "x" + " ".join(random.Random(0).choices(TEXTS, k=9000))
    assert len(text.encode()) > 2 * 2**18  # The text is tokenised in three pieces or more.
    (tmp_path / "long.txt").write_bytes(text.encode())
    text = (tmp_path / "long.txt").read_text()  # Reading it back turns every line end into LF.
    check_corpus(graft, make_tokenizer(tmp_path / "tokenizer", kind), tmp_path / "long.txt", [text], append_eod=True)


@pytest.mark.parametrize("encoding", ["cp1250", "gb18030", "utf-16le"])
def test_another_encoding_must_be_named(graft, tokenizer, tmp_path, encoding):
    text = "Žluťoučký kůň"
    files = {"a.txt": text, "b.csv": f"text\r\n{text}\r\n", "c.jsonl": json.dumps({"text": text}, ensure_ascii=False)}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content.encode(encoding))
        refused = graft("corpus", tokenizer=tokenizer, data=tmp_path / name, output=tmp_path / "no", status=2)
        assert "--encoding" in refused.stderr
    check_corpus(graft, tokenizer, [tmp_path / name for name in files], [text] * 3, encoding=encoding, append_eod=True)


def test_splitting_a_long_text_is_refused_if_it_would_change_tokens(graft, tmp_path):
    """With this tokenizer, which neighbours merge depends on where the run of letters began."""
    vocabulary = {"a": 0, "b": 1, " ": 2, "a ": 3, "a a ": 4}
    model = tokenizers.models.BPE(vocabulary, [("a", " "), ("a ", "a ")])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(model)).save_pretrained(tmp_path)
    (tmp_path / "run.txt").write_text("a " * 200_000)
    options = {"tokenizer": tmp_path, "data": tmp_path / "run.txt", "output": tmp_path / "ours", "status": 2}
    assert "run.txt: this tokenizer can't encode so long a text" in graft("corpus", **options).stderr
    assert "has no end token" in graft("corpus", append_eod=True, **options).stderr


def test_shakespeare_with_gpt2(graft, download, shared_data):
    file = shared_data / "tinyshakespeare" / "input.txt"
    check_corpus(graft, download("openai-community/gpt2", weights=False), file, [file.read_text()], append_eod=True)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}\n', 'a.jsonl:2: no column "text"; the row has "body"'),
        ("a.jsonl", b'{"text": "a"}\n{"text": null}\n', 'a.jsonl:2: "text" is null'),
        ("a.jsonl", b'{"text": ""}\n', "a.jsonl: holds no text"),
        ("a.txt", "one\ncafé\n".encode("cp1252"), "a.txt:2: the text is not UTF-8"),
    ],
)
def test_bad_data_leaves_the_old_corpus(graft, tokenizer, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    (folder := tmp_path / "out").mkdir()
    old = write_corpus(folder / "old", [[1, 2, 3]])
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert message in graft("corpus", tokenizer=tokenizer, data=tmp_path / name, output=old, status=2).stderr
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_full_disk_or_a_signal_leaves_nothing(graft, tokenizer, tmp_path):
    data = write_texts(tmp_path / "rows.jsonl", TEXTS * 20)
    (folder := tmp_path / "out").mkdir()
    assert "is a folder" in graft("corpus", tokenizer=tokenizer, data=data, output=f"{folder}/", status=2).stderr
    command = graft.command("corpus", tokenizer=tokenizer, output=folder / "ours", data=data)
    limited = subprocess.run(
        command, capture_output=True, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    )
    assert limited.returncode == 1 and b"can't be written" in limited.stderr
    with subprocess.Popen([*command, "/dev/stdin"], stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stderr.readline().startswith(b"corpus ")
        process.send_signal(signal.SIGTERM)
        process.communicate(data.read_bytes())
    assert process.returncode == 128 + signal.SIGTERM
    assert not list(folder.iterdir())


def check_samples(build, requests):
    requests = [{"split": "1", "seq_length": 7, "vocabulary": 2**31 - 1, "seed": 1234} | each for each in requests]
    probe = [build / "tests" / "bin" / "corpus_probe"]
    lines = subprocess.run(probe, input=json.dumps(requests), stdout=subprocess.PIPE, text=True, check=True).stdout
    for request, line in zip(requests, lines.splitlines(), strict=True):
        for ours, theirs in zip(json.loads(line), datasets(**request), strict=True):
            samples = [theirs[index] for index in range(len(theirs or []))]
            assert ours == [[*each["tokens"].tolist(), each["labels"][-1].item()] for each in samples], request


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint16, np.int32, np.int64])
def test_every_integer_type_is_read(build, tmp_path, dtype):
    documents = random_documents(20, 30, vocabulary=min(np.iinfo(dtype).max, 2**31 - 2))
    check_samples(build, [{"data_path": [write_corpus(tmp_path / "a", documents, dtype=dtype)], "samples": [9, 0, 0]}])


def test_epochs_with_and_without_a_separate_last_one(build, tmp_path):
    documents = random_documents(12, 20)
    prefix = write_corpus(tmp_path / "a", documents)
    epoch = sum(map(len, documents)) // 7
    # Every count up to three epochs is tried, which covers both sides of each threshold.
    check_samples(build, [{"data_path": [prefix], "samples": [count, 0, 0]} for count in range(1, 3 * epoch + 2)])


def test_splits(build, tmp_path):
    prefix = write_corpus(tmp_path / "a", random_documents(50, 40))
    request = {"data_path": [prefix], "samples": [200, 30, 10]}
    # The first three splits have a boundary halfway between two documents, which tests the rounding.
    splits = ["80,15,5", "1,1,2", "0.75,0.1,0.15", "9/1", "7, 0, 3"]
    others = [{"seed": 0}, {"seed": 2**32 - 1}, {"seq_length": 2}, {"seq_length": 200}]
    check_samples(build, [request | {"split": split} for split in splits])
    check_samples(build, [request | {"split": "8,1,1"} | other for other in others])


def test_blends(build, tmp_path):
    a, b, c = (write_corpus(tmp_path / f"c{seed}", random_documents(30 + 25 * seed, 30, seed)) for seed in range(3))
    request = {"split": "8,1,1", "samples": [250, 31, 10]}
    blends = [["0.7", a, "0.3", b], ["1", a, "1", b, "1", c], ["5", c, "2", a, "1e1", b], ["3", a], [a, b, c], [c, c]]
    # With eight sources or more, NumPy sums the weights in another order, and rounding decides ties.
    rng = random.Random(0)
    for count in (8, 11, 19):
        blends.append([word for _ in range(count) for word in (str(rng.randrange(1, 6) / 10), rng.choice([a, b, c]))])
    check_samples(build, [request | {"data_path": blend} for blend in blends])
