"""tokenizer.model against sentencepiece, tiktoken and transformers, on models that are trained here."""

import functools
import shutil
import subprocess

import pytest
import sentencepiece
import tiktoken
from sentencepiece import sentencepiece_model_pb2
from text_harness import (
    LLAMA3_WORDS,
    random_texts,
    read_corpus,
    run_probe,
    train_ranks,
    train_sentencepiece,
    write_config,
    write_ranks,
)
from tokenizers import Tokenizer
from transformers import AutoTokenizer

GEMMA = {"add_dummy_prefix": False, "pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3}
GEMMA |= {"bos_piece": "<bos>", "eos_piece": "<eos>"}
GEMMA |= {"user_defined_symbols": ["<mask>", "<a>", "<a>b", "\n", "\n\n", "▁▁", "▁▁▁", "▁▁▁▁▁▁▁▁"]}
MODELS = {
    "llama2": {},
    "mistral": {"control_symbols": ["[INST]", "<l>"], "user_defined_symbols": ["[REF]"]},
    "gemma": GEMMA,
    "no_fallback": {"byte_fallback": False},
    "across_words": {"split_by_whitespace": False, "split_by_unicode_script": False},
}


@pytest.fixture(scope="module")
def probe(build):
    return functools.partial(run_probe, build)


def merge_spaces_last(path):
    """Gives runs of spaces the lowest score, as in Llama 2, where they nevertheless have low ids."""
    model = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())
    runs = {"▁" * size for size in range(2, 17)}
    for text in sorted(runs - {piece.piece for piece in model.pieces}):
        model.pieces.add(piece=text)
    for piece in model.pieces:
        if piece.piece in runs:
            piece.score = -1e9
    path.write_bytes(model.SerializeToString())


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def get(name):
        folder = train_sentencepiece(tmp_path_factory.mktemp(name), **MODELS[name])
        if name == "llama2":
            merge_spaces_last(folder / "tokenizer.model")
        return folder

    return get


def assert_same_as_sentencepiece(probe, folder, texts, decode=True):
    reference = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"), add_bos=True)
    # Only sentencepiece reads the name of a control piece as plain text.
    names = [reference.id_to_piece(id) for id in range(len(reference)) if reference.is_control(id)] + ["<unk>"]
    texts = [text for text in texts if not any(name in text for name in names)]
    ours = probe(folder, texts)
    assert ours.size == len(reference)
    assert ours.named[:2] == reference.id_to_piece([reference.bos_id(), reference.eos_id()])
    for text, our, ids in zip(texts, ours.encoded, reference.encode(texts), strict=True):
        assert our.ids == ids, ascii(text)
        assert not decode or our.decoded.decode() == reference.decode(ids), ascii(text)


@pytest.mark.parametrize("name", MODELS)
def test_sentencepiece_on_random_unicode(probe, folder_of, name):
    assert_same_as_sentencepiece(probe, folder_of(name), random_texts(2000), decode=name != "no_fallback")


@pytest.mark.parametrize("name", ["llama2", "gemma"])
def test_sentencepiece_on_public_data(probe, folder_of, shared_data, name):
    assert_same_as_sentencepiece(probe, folder_of(name), read_corpus(shared_data), decode=False)


def assert_same_as_transformers(probe, folder, texts):
    reference = AutoTokenizer.from_pretrained(folder)
    ours = probe(folder, texts)
    assert ours.named == [reference.bos_token, reference.eos_token, reference.pad_token, reference.unk_token]
    assert ours.size == len(reference)
    for text, our, ids in zip(texts, ours.encoded, reference(texts).input_ids, strict=True):
        assert our.ids == ids, ascii(text)


PHI3 = {
    "1500": {"content": "<|im_end|>", "special": True, "rstrip": True},
    "1501": {"content": "<r>", "normalized": False},
}
CONFIGURATIONS = {
    "new": {"legacy": False, "add_bos_token": True},
    "legacy": {"legacy": True, "add_bos_token": True},
    "no_prefix": {"add_prefix_space": False, "add_bos_token": False, "add_eos_token": True},
    "phi3": {"added_tokens_decoder": PHI3, "eos_token": "<|im_end|>", "pad_token": "<unk>", "add_bos_token": False},
}


@pytest.mark.parametrize("case", CONFIGURATIONS)
def test_llama_configurations(probe, folder_of, tmp_path, case):
    shutil.copy(folder_of("mistral") / "tokenizer.model", tmp_path)
    write_config(tmp_path, tokenizer_class="LlamaTokenizer", **CONFIGURATIONS[case])
    assert_same_as_transformers(probe, tmp_path, ["<s>[INST]a[REF]b [REF] c", *random_texts(1000)])


def test_gemma_configuration(probe, folder_of, tmp_path):
    shutil.copy(folder_of("gemma") / "tokenizer.model", tmp_path)
    write_config(tmp_path, tokenizer_class="GemmaTokenizer", add_bos_token=True)
    # transformers can't reach the run of eight spaces, which no merge builds.
    assert_same_as_transformers(
        probe, tmp_path, [text for text in random_texts(1000) if "▁▁" not in text.replace(" ", "▁")]
    )


def test_a_renamed_piece(probe, folder_of, tmp_path):
    shutil.copy(folder_of("gemma") / "tokenizer.model", tmp_path)
    renamed = {"4": {"content": "<r>", "special": True}}
    write_config(
        tmp_path,
        tokenizer_class="TokenizersBackend",
        add_bos_token=True,
        pad_token="<pad>",
        added_tokens_decoder=renamed,
    )
    assert (
        probe(tmp_path, ["<r>"]).encoded[0].plain_ids
        == AutoTokenizer.from_pretrained(tmp_path).encode("<r>")[1:]
        == [4]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_type": "unigram", "vocab_size": 700}, "the model type Unigram is not supported"),
        ({"normalization_rule_name": "nmt_nfkc"}, 'the normalisation rule "nmt_nfkc" is not supported'),
        ({"remove_extra_whitespaces": True}, "remove_extra_whitespaces is not supported"),
        ({"treat_whitespace_as_suffix": True}, "treat_whitespace_as_suffix is not supported"),
    ],
)
def test_other_sentencepiece_models_are_refused(probe, tmp_path, options, message):
    with pytest.raises(AssertionError, match="tokenizer.model: " + message):
        probe(train_sentencepiece(tmp_path, **options), [])


@pytest.fixture(scope="module")
def ranks():
    return train_ranks()


def assert_same_as_tiktoken(probe, folder, ranks, texts):
    places = {"begin_of_text": 0, "end_of_text": 1, "start_header_id": 6, "end_header_id": 7, "eot_id": 9}
    specials = {f"<|{name}|>": len(ranks) + place for name, place in places.items()}
    reference = tiktoken.Encoding("llama3", pat_str=LLAMA3_WORDS, mergeable_ranks=ranks, special_tokens=specials)
    texts = [" a".join(specials), *texts]
    ours = probe(folder, texts)
    assert (ours.size, ours.special_ids) == (len(ranks) + 256, list(range(len(ranks), len(ranks) + 256)))
    assert ours.named == ["<|begin_of_text|>", "<|end_of_text|>", None, None]
    for text, our in zip(texts, ours.encoded, strict=True):
        assert our.ids == [len(ranks), *reference.encode(text, allowed_special="all")], ascii(text)
        assert our.decoded.decode() == text


@pytest.mark.parametrize("name", ["tokenizer.model", "original/tokenizer.model"])
def test_ranks_on_random_unicode(probe, ranks, tmp_path, name):
    write_ranks(tmp_path / name, ranks)
    assert_same_as_tiktoken(probe, tmp_path, ranks, random_texts(2000))


def test_ranks_on_public_data(probe, ranks, tmp_path, shared_data):
    write_ranks(tmp_path / "tokenizer.model", ranks)
    assert_same_as_tiktoken(probe, tmp_path, ranks, read_corpus(shared_data))


def test_ranks_with_a_configuration(probe, ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")  # tiktoken would cache the file by its path.
    write_ranks(tmp_path / "tokenizer.model", ranks)
    names = ["<s>", "<|im_end|>", "<a>"]
    listed = {str(len(ranks) + place): {"content": name, "special": True} for place, name in enumerate(names)}
    named = {"bos_token": "<s>", "eos_token": "<|im_end|>", "add_bos_token": True}
    write_config(tmp_path, tokenizer_class="PreTrainedTokenizerFast", added_tokens_decoder=listed, **named)
    assert_same_as_transformers(probe, tmp_path, random_texts(1000))


@pytest.mark.parametrize("name", ["llama2", "gemma", "ranks"])
def test_tokenizers_reads_the_json_that_a_file_stands_for(build, probe, folder_of, ranks, tmp_path, name):
    write_ranks(tmp_path / "tokenizer.model", ranks)
    folder = tmp_path if name == "ranks" else folder_of(name)
    done = subprocess.run([build / "tests/bin/text_files_probe", folder], capture_output=True, check=True)
    texts = random_texts(500)
    theirs = Tokenizer.from_str(done.stdout.decode()).encode_batch_fast(texts)
    assert [our.ids for our in probe(folder, texts).encoded] == [their.ids for their in theirs]
