"""Texts for tokenizers, and what Graft makes of them."""

import base64
import functools
import itertools
import json
import random
import struct
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np

WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_WORDS = WORDS.replace("DIGITS", r"\p{N}{1,3}")
FRAGMENTS = [
    *" \t\n\r\x0b\x0c\x00\x1c\x7f\x85\xa0\xad\u180e\u2003\u2028\u200b\u200d\u3000\ufeff▁Ġ_-.,!?'<>|",
    *"abestABİıſKßéñΣς09²½٣Ⅷ中文、한각ｱﬁ①😀\u0301\u0323\u0308\u0345\u1100\u1161\u11a8\u11a7\u212b\u0958",
    *["  ", "\r\n", " the", "The", "ing", "'s", "'LL", "'re", "12345", " 7", "e\u0301", "<0x41>", "<s>", "</s>"],
    *["<unk>", "<mask>", "<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|im_", "<a>", "<a>b", "<l>", "<r>", "word"],
]


def random_texts(count, seed=0):
    rng = random.Random(seed)

    def fragment():
        if rng.random() < 0.9:
            return rng.choice(FRAGMENTS) * rng.choice([1] * 30 + [2, 3, 70])
        code = rng.randrange(rng.choice([0x800, 0xD800, 0x20000, 0x110000]))
        return " " if 0xD800 <= code < 0xE000 else chr(code)

    return [""] + ["".join(fragment() for _ in range(rng.randrange(24))) for _ in range(count)]


def strings_in(value):
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)
    elif isinstance(value, str):
        yield value


@functools.cache
def read_corpus(shared_data):
    """Every string of the JSON files and every line of the other text files, once, joined into texts."""
    strings = []
    for path in sorted(shared_data.rglob("*")):
        if path.suffix == ".json":
            strings += strings_in(json.loads(path.read_text()))
        elif path.suffix == ".jsonl":
            strings += strings_in([json.loads(line) for line in path.read_bytes().splitlines()])
        elif path.is_file() and path.suffix != ".parquet":
            strings += path.read_text().split("\n")
    return ["\n".join(batch) for batch in itertools.batched(dict.fromkeys(strings), 16)]


@dataclass
class Encoded:
    ids: list
    spans: np.ndarray
    plain_ids: list
    decoded: bytes


@dataclass
class Probed:
    size: int
    special_ids: list
    named: list  # bos, eos, pad, unk
    encoded: list


def run_probe(build, folder, texts):
    request = b"".join(struct.pack("Q", len(data)) + data for data in map(str.encode, texts))
    done = subprocess.run([build / "tests/bin/tokenizer_probe", folder], input=request, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    fields, at = [], 0
    while at < len(done.stdout):
        (size,) = struct.unpack_from("Q", done.stdout, at)
        fields.append(done.stdout[at + 8 : at + 8 + size])
        at += 8 + size

    def ints(field):
        return np.frombuffer(field, np.int32).tolist()

    encoded = [
        Encoded(ints(ids), np.frombuffer(spans, np.int64).reshape(-1, 2), ints(plain), decoded)
        for ids, spans, plain, decoded in itertools.batched(fields[6:], 4)
    ]
    return Probed(ints(fields[0])[0], ints(fields[1]), [name.decode() or None for name in fields[2:6]], encoded)


def train_sentencepiece(folder, **options):
    """Writes a tokenizer.model, with Llama 2's settings unless `options` differ."""
    import sentencepiece

    settings = {"model_type": "bpe", "vocab_size": 1500, "byte_fallback": True, "split_digits": True}
    settings |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    settings |= {"allow_whitespace_only_pieces": True, "character_coverage": 0.99, "minloglevel": 2, "num_threads": 1}
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(training_lines()), model_writer=file, **settings | options
        )
    return folder


def train_ranks(size=1500):
    """tiktoken's ranks: each token's bytes, in the order of their merges."""
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    tokenizer = Tokenizer(models.BPE())
    steps = [pre_tokenizers.Split(Regex(LLAMA3_WORDS), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(training_lines(), trainer)
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    return {bytes(map(byte_of.get, token)): rank for token, rank in tokenizer.get_vocab().items()}


def write_ranks(path, ranks):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(
        b"".join(b"%s %d\n" % (base64.b64encode(token), ranks[token]) for token in sorted(ranks, key=ranks.get))
    )


def training_lines():
    return Path(__file__).read_text().splitlines() * 3 + random_texts(600, seed=1)


def write_config(folder, **entries):
    (folder / "tokenizer_config.json").write_text(json.dumps(entries))
    return folder
