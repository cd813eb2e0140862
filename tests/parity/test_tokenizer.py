"""The tokenizer against Hugging Face's `tokenizers`, and its configuration against AutoTokenizer."""

import functools
import itertools
import json
import random
import shutil
import unicodedata

import numpy as np
import pytest
from text_harness import WORDS, random_texts, read_corpus, run_probe
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

HUB = {"smollm": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "openai-community/gpt2"}
HUB |= {"roberta": "FacebookAI/roberta-base"}
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+SUFFIX|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*SUFFIX|"
    r"DIGITS| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"


def every_character(form):
    """Each assigned plane's code points, written into `form`, a few hundred to a text."""
    codes = [*range(0xD800), *range(0xE000, 0x20000), *range(0x20000, 0x34000, 16), *range(0x2F800, 0x2FA20)]
    return ["".join(form.format(chr(code)) for code in batch) for batch in itertools.batched(codes, 256)]


@pytest.fixture(scope="module")
def probe(build):
    return functools.partial(run_probe, build)


def train(model, normalizer, pre_tokenizer, decoder, specials, alphabet=(), splitter=None):
    """Trains on this file's own texts. `splitter` stands in for the pre-tokenizer while training."""
    tokenizer = Tokenizer(model)
    tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.decoder = normalizer, splitter or pre_tokenizer, decoder
    trainer = trainers.BpeTrainer(
        vocab_size=3000,
        special_tokens=specials,
        initial_alphabet=list(alphabet),
        limit_alphabet=256,
        show_progress=False,
    )
    with open(__file__, encoding="utf-8") as prose:
        tokenizer.train_from_iterator([*prose] * 3 + random_texts(600, seed=1), trainer)
    tokenizer.pre_tokenizer = pre_tokenizer
    return tokenizer


def edited(tokenizer, edit):
    description = json.loads(tokenizer.to_str())
    edit(description)
    return Tokenizer.from_str(json.dumps(description))


def byte_level(digits, normalizer=None, words=WORDS, behavior="isolated", **options):
    split = pre.Split(Regex(words.replace("DIGITS", digits)), behavior, invert=behavior == "removed")
    steps = pre.Sequence([split, pre.ByteLevel(add_prefix_space=False, use_regex=False)])
    specials = ["<s>", "<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    return train(models.BPE(**options), normalizer, steps, decoders.ByteLevel(), specials, pre.ByteLevel.alphabet())


def sentencepiece(normalizer, pre_tokenizer, strip=True, byte_tokens=256, splitter=None):
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()] + [decoders.Strip(" ", 1)] * strip
    model = models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    specials = ["<unk>", "<s>", "</s>"] + [f"<0x{byte:02X}>" for byte in range(byte_tokens)]
    tokenizer = train(model, normalizer, pre_tokenizer, decoders.Sequence(steps), specials, splitter=splitter)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return edited(tokenizer, lambda description: description.update(added_tokens=description["added_tokens"][:3]))


def llama3():
    tokenizer = byte_level(r"\p{N}{1,3}", ignore_merges=True)
    template = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=False), template])
    return without_some_merges(tokenizer)


def without_some_merges(tokenizer):
    """Leaves tokens that only ignore_merges can reach."""
    return edited(tokenizer, lambda description: description["model"]["merges"].__delitem__(slice(5, None, 7)))


def llama2():
    spaces = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return sentencepiece(spaces, None, splitter=pre.Split(Regex("▁+[^▁]*"), "isolated"))


def starcoder():
    steps = pre.Sequence([pre.Digits(individual_digits=True), pre.ByteLevel(add_prefix_space=False)])
    return train(models.BPE(), None, steps, decoders.ByteLevel(), ["<|endoftext|>"], pre.ByteLevel.alphabet())


TRAINED = {
    "starcoder": starcoder,  # Also Granite 3.
    "granite4": lambda: byte_level(r"\p{N}{1,3}", behavior="removed"),  # Also Phi-4.
    "phi4_mini": lambda: byte_level(r"\p{N}{1,3}", words=TEKKEN.replace("SUFFIX", CONTRACTIONS), behavior="removed"),
    "tekken": lambda: byte_level(r"\p{N}", words=TEKKEN.replace("SUFFIX", ""), ignore_merges=True),
    "llama3": llama3,
    "qwen": lambda: without_some_merges(byte_level(r"\p{N}", normalizers.NFC())),
    "llama2": llama2,
    "mistral": lambda: sentencepiece(None, pre.Metaspace(prepend_scheme="first", split=False)),
    "gemma": lambda: sentencepiece(normalizers.Replace(" ", "▁"), pre.Split(" ", "merged_with_previous"), strip=False),
}


@pytest.fixture(scope="module")
def folder_of(download, tmp_path_factory):
    folders = {}

    def get(name):
        if name in HUB:
            return download(HUB[name], weights=False)
        if name not in folders:
            folders[name] = save(TRAINED[name](), tmp_path_factory.mktemp(name))
        return folders[name]

    return get


def save(tokenizer, folder):
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def load(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def untrimmed(folder):
    description = (folder / "tokenizer.json").read_text()
    return Tokenizer.from_str(description.replace('"trim_offsets":true', '"trim_offsets":false'))


def in_characters(text, spans):
    """Widens byte ranges to the characters that they touch."""
    starts = np.flatnonzero(np.frombuffer(text.encode() + b" ", np.uint8) & 0xC0 != 0x80)
    begins, ends = np.searchsorted(starts, spans[:, 0], "right") - 1, np.searchsorted(starts, spans[:, 1])
    return list(zip(begins.tolist(), ends.tolist(), strict=True))


def assert_same_ids(probe, folder, texts):
    ours = probe(folder, texts).encoded
    for text, our, their in zip(texts, ours, load(folder).encode_batch_fast(texts), strict=True):
        assert our.ids == their.ids, ascii(text)
    return ours


def assert_same(probe, folder, texts, same_spans=lambda text: True, decode=True):
    reference = untrimmed(folder)
    for text, our in zip(texts, probe(folder, texts).encoded, strict=True):
        their = reference.encode(text, add_special_tokens=False)
        assert our.ids == reference.encode(text).ids, ascii(text)
        assert our.plain_ids == their.ids, ascii(text)
        from_text = our.spans[our.spans[:, 0] < our.spans[:, 1]]
        assert len(from_text) == len(their.ids), ascii(text)
        if same_spans(text):
            assert in_characters(text, from_text) == their.offsets, ascii(text)
        if decode:
            assert our.decoded.decode(errors="replace") == reference.decode(their.ids, False), ascii(text)


@pytest.mark.parametrize("name", ["smollm", "gpt2", "llama3", "qwen", "llama2"])
def test_public_data(probe, folder_of, shared_data, name):
    corpus = read_corpus(shared_data)
    assert sum(map(len, corpus)) > 5_000_000
    assert_same_ids(probe, folder_of(name), corpus)


@pytest.mark.parametrize("name", [*HUB, *TRAINED])
def test_random_unicode(probe, folder_of, name):
    reference = load(folder_of(name))

    def same_spans(text):
        # `tokenizers` loses its place after a byte that SmolLM2 lacks, and leaves out the marks that NFC composes.
        return name not in ("smollm", "qwen") or reference.decode(reference.encode(text).ids, False) == text

    assert_same(probe, folder_of(name), random_texts(1500), same_spans)


@pytest.mark.parametrize("name", ["gpt2", "qwen", "llama2"])
def test_spans_cover_the_text_in_order(probe, folder_of, name):
    texts = [text for text in random_texts(1000) if text]
    for text, our in zip(texts, probe(folder_of(name), texts).encoded, strict=True):
        begins, ends = our.spans.T
        assert (begins[0], ends[-1]) == (0, len(text.encode())), ascii(text)
        assert (begins[1:] <= ends[:-1]).all() and (np.diff(our.spans, axis=0) >= 0).all(), ascii(text)


@pytest.mark.parametrize("name", ["smollm", "llama3", "llama2"])
def test_long_words(probe, folder_of, name):
    letters = "".join(random.Random(0).choices("etaoin", k=100_000))
    assert_same_ids(probe, folder_of(name), [letters, "a" * 50_001, " " * 50_000 + "x", " \n" * 20_000])


@pytest.mark.parametrize("form", ["NFC", "NFKD", "Lowercase"])
def test_normalizers_on_every_character(probe, tmp_path, form):
    tokenizer = Tokenizer(models.BPE({char: index for index, char in enumerate(pre.ByteLevel.alphabet())}, []))
    tokenizer.normalizer = getattr(normalizers, form)()
    tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    texts = every_character("\u0345{}\u0334")
    # Pairs that compose, in any Unicode version that Python knows.
    texts += [unicodedata.normalize("NFD", text) for text in every_character("{}")]
    for text, our in zip(texts, probe(save(tokenizer, tmp_path), texts).encoded, strict=True):
        assert our.decoded.decode() == tokenizer.normalizer.normalize_str(text)


CLASSES = [r"\s", r"[^\S]", r"\w", r"[\w]", r"\d", r"\p{L}", r"\p{N}", r"[\p{P}\p{S}]", r"\p{Lu}|\p{M}", r"\p{Han}"]


@pytest.mark.parametrize("pattern", [*CLASSES, "digits"])
def test_classes_on_every_character(probe, tmp_path, pattern):
    tokenizer = Tokenizer(models.BPE({"<unk>": 0}, [], unk_token="<unk>", fuse_unk=True))  # One token a word.
    tokenizer.pre_tokenizer = pre.Digits() if pattern == "digits" else pre.Split(Regex(pattern), "contiguous")
    assert_same(probe, save(tokenizer, tmp_path), every_character("{}"))


def variant(folder_of, name, folder, **components):
    tokenizer = load(folder_of(name))
    for key, component in components.items():
        setattr(tokenizer, key, component)
    return save(tokenizer, folder)


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("behavior", ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"])
def test_split(probe, folder_of, tmp_path, behavior, invert):
    for pattern in [" ", Regex(r"[\s'e]"), Regex(r"^.|t*|.$"), Regex(r" ?[^(\s|[.,\u3001])]+")]:
        steps = pre.Sequence([pre.Split(pattern, behavior, invert), pre.ByteLevel(False, use_regex=False)])
        assert_same(probe, variant(folder_of, "llama3", tmp_path, pre_tokenizer=steps), random_texts(150))


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("scheme", ["always", "first", "never"])
def test_metaspace(probe, folder_of, tmp_path, scheme, split):
    options = {"prepend_scheme": scheme, "split": split}
    components = {"pre_tokenizer": pre.Metaspace(**options), "decoder": decoders.Metaspace(**options)}
    assert_same(probe, variant(folder_of, "mistral", tmp_path, **components), random_texts(300))


def test_prefix_space_and_a_chain_of_normalizers(probe, folder_of, tmp_path):
    chain = [normalizers.NFKC(), normalizers.Replace(Regex(r"\s+"), " "), normalizers.Replace("'", "")]
    steps = pre.Sequence([pre.Digits(individual_digits=False), pre.ByteLevel(add_prefix_space=True)])
    folder = variant(folder_of, "llama3", tmp_path, normalizer=normalizers.Sequence(chain), pre_tokenizer=steps)
    assert_same(probe, folder, random_texts(500), same_spans=lambda text: False)


@pytest.mark.parametrize("fuse_unk", [False, True])
@pytest.mark.parametrize("byte_fallback", [False, True])
def test_unknown_characters(probe, tmp_path, fuse_unk, byte_fallback):
    tokenizer = sentencepiece(None, pre.Metaspace(split=False), byte_tokens=0xE0)
    tokenizer.model.fuse_unk, tokenizer.model.byte_fallback = fuse_unk, byte_fallback
    assert_same(probe, save(tokenizer, tmp_path), random_texts(400), same_spans=lambda text: not byte_fallback)


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("name", ["llama3", "llama2", "mistral"])
def test_added_tokens(probe, folder_of, tmp_path, name, normalized):
    tokenizer = load(folder_of(name))
    options = {"<a>": {}, "<a>b": {}, "<l>": {"lstrip": True}, "<r>": {"rstrip": True}, "word": {"single_word": True}}
    options |= {"中": {"lstrip": True, "rstrip": True, "single_word": True}, "ing": {}}
    tokenizer.add_tokens([AddedToken(content, normalized=normalized, **flags) for content, flags in options.items()])
    assert_same(probe, save(tokenizer, tmp_path), random_texts(1500))


def assert_same_as_transformers(probe, folder):
    from transformers import AutoTokenizer

    reference = AutoTokenizer.from_pretrained(folder)
    texts = ["", "Hello <mask> world<|endoftext|>", "a <new>  b <eos> c<pad><extra>", "e\u0301 1234 isn'T\n\n <s>"]
    ours = probe(folder, texts)
    assert ours.named == [reference.bos_token, reference.eos_token, reference.pad_token, reference.unk_token]
    assert ours.size == len(reference)
    assert ours.special_ids == sorted(id for id, token in reference.added_tokens_decoder.items() if token.special)
    assert [our.ids for our in ours.encoded] == reference(texts).input_ids


@pytest.mark.parametrize("has_tokenizer_json", [True, False])
@pytest.mark.parametrize("name", HUB)
def test_hub_configurations(probe, folder_of, tmp_path, name, has_tokenizer_json):
    for path in folder_of(name).iterdir():
        if path.suffix in (".json", ".txt") and (has_tokenizer_json or path.name != "tokenizer.json"):
            shutil.copyfile(path, tmp_path / path.name)
    assert_same_as_transformers(probe, tmp_path)


def test_a_file_that_already_has_mistrals_pattern_may_ask_for_it(probe, folder_of, tmp_path):
    (variant(folder_of, "tekken", tmp_path) / "tokenizer_config.json").write_text('{"fix_mistral_regex": true}')
    assert_same_ids(probe, tmp_path, random_texts(10))


NEW_TOKENS = {
    "3000": {"content": "<new>", "lstrip": True, "rstrip": True},
    "3001": {"content": "<eos>", "special": True},
}
OLD_FILES = {
    "special_tokens_map.json": {"eos_token": {"content": "<eos>", "rstrip": True}, "pad_token": "<pad>"},
    "added_tokens.json": {"<new>": 3000},
}
CONFIGURATIONS = {
    "defaults": ({}, {}),
    "add_bos_and_eos": ({"bos_token": "<|im_start|>", "add_bos_token": True, "add_eos_token": True}, {}),
    "no_bos": ({"bos_token": None, "add_bos_token": False}, {}),
    "only_in_config": ({"added_tokens_decoder": NEW_TOKENS, "eos_token": "<eos>"}, OLD_FILES),
    "new_named": ({"pad_token": "<pad>", "eos_token": "<eos>", "additional_special_tokens": ["<extra>"]}, {}),
    "object_form": ({"eos_token": {"__type": "AddedToken", "content": "<eos>", "lstrip": True, "special": True}}, {}),
    "old_files": ({"eos_token": "<|im_end|>"}, OLD_FILES),
}


@pytest.mark.parametrize("tokenizer_class", ["PreTrainedTokenizerFast", "GPT2Tokenizer", "Qwen2Tokenizer"])
@pytest.mark.parametrize("case", CONFIGURATIONS)
def test_configurations(probe, folder_of, tmp_path, case, tokenizer_class):
    """The generic class gets a tokenizer.json, and the others vocab.json and merges.txt."""
    tokenizer = load(folder_of("llama3"))
    assert tokenizer.get_vocab_size() == 3000
    if tokenizer_class == "PreTrainedTokenizerFast":
        save(tokenizer, tmp_path)
    else:
        tokenizer.model.save(str(tmp_path))
    config, files = CONFIGURATIONS[case]
    for name, content in {"tokenizer_config.json": config | {"tokenizer_class": tokenizer_class}, **files}.items():
        (tmp_path / name).write_text(json.dumps(content))
    assert_same_as_transformers(probe, tmp_path)
