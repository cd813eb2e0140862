"""A GGUF's tokenizer, template and stop tokens in llama.cpp, against what Graft trains with."""

import json
import shutil
import unicodedata

import gguf
import pytest
import sentencepiece
from harness import edit_config, make_model, write_rows
from llama_cpp_harness import Model, refusal, serve, to_gguf
from text_harness import (
    LLAMA3_WORDS,
    WORDS,
    random_texts,
    run_probe,
    train_sentencepiece,
    training_lines,
    write_config,
)
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN35_WORDS

ROWS = 1600
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CHAT = [{"role": role, "content": text} for role, text in [("user", "Hi there"), ("assistant", "Yes?"), ("user", "Go")]]


def cased_words(ending, digits):
    words = [rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}{a}{LOWER}{b}{ending}" for a, b in ("*+", "+*")]
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"])


def split_by(pattern, behavior="isolated", invert=False):
    return pre.Sequence([pre.Split(Regex(pattern), behavior, invert), pre.ByteLevel(False, use_regex=False)])


def finish(folder, tokenizer, bos=True, added=(), **config):
    if bos:
        first = [("<s>", tokenizer.token_to_id("<s>"))]
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=first)
    tokenizer.add_tokens([AddedToken("<done>", normalized=False), *added])
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    write_config(folder, **{"bos_token": "<s>", "eos_token": "</s>"} | config)
    return make_model(folder, "llama", vocab_size=ROWS)


def byte_level(steps, normalizer=None, ignore_merges=False):
    """Trains a BPE across words and drops some merges, so that a wrong pre-tokenizer or ignore_merges changes the
    ids."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    options = {"special_tokens": ["<s>", "</s>"], "initial_alphabet": pre.ByteLevel.alphabet(), "max_token_length": 5}
    tokenizer.train_from_iterator(
        training_lines(), trainers.BpeTrainer(vocab_size=1500, show_progress=False, **options)
    )
    description = json.loads(tokenizer.to_str())
    del description["model"]["merges"][5::7]
    tokenizer = Tokenizer.from_str(json.dumps(description))
    tokenizer.pre_tokenizer, tokenizer.normalizer = steps, normalizer
    return tokenizer


@pytest.fixture(scope="module")
def spm(tmp_path_factory):
    return train_sentencepiece(tmp_path_factory.mktemp("spm")) / "tokenizer.model"


def pieces(spm, style, byte_fallback=True):
    """Returns a SentencePiece model in one of the forms that such models have in a tokenizer.json."""
    processor = sentencepiece.SentencePieceProcessor(str(spm))
    vocab = {processor.id_to_piece(i): i for i in range(len(processor))}
    halves = [(token[:cut], token[cut:]) for token in vocab for cut in range(1, len(token))]
    merges = [(left, right) for left, right in halves if left in vocab and right in vocab]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=byte_fallback))
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    spaces = normalizers.Replace(" ", "▁")
    if style == "legacy":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), spaces])
    elif style == "gemma":
        tokenizer.normalizer, tokenizer.pre_tokenizer = spaces, pre.Split(" ", "merged_with_previous")
    else:
        tokenizer.pre_tokenizer = pre.Metaspace(
            prepend_scheme="always" if style == "always" else "first", split=style == "split"
        )
    return tokenizer


def texts():
    return training_lines()[:150] + random_texts(300) + ["<s>a</s> b<done>c <done> d"]


def assert_same_ids(build, folder, file, texts):
    assert len(texts) > 100
    with Model(file) as model:
        for text, ours in zip(texts, run_probe(build, folder, texts).encoded, strict=True):
            assert model.encode(text) == ours.ids, ascii(text)
            assert b"".join(map(model.piece, ours.plain_ids)).lstrip() == ours.decoded.lstrip(), ascii(text)


BYTE_LEVEL = {
    "gpt-2": (pre.ByteLevel(False),),
    "smollm": (pre.Sequence([pre.Digits(True), pre.ByteLevel(False)]),),
    "qwen35": (split_by(QWEN35_WORDS), normalizers.NFC()),
    "qwen2": (split_by(WORDS.replace("DIGITS", r"\p{N}")), normalizers.NFC()),
    "llama-bpe": (split_by(LLAMA3_WORDS), None, True),
    "dbrx": (split_by(LLAMA3_WORDS, "removed", True),),
    "tekken": (split_by(cased_words("", r"\p{N}")), None, True),
    "gpt-4o": (split_by(cased_words("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}"), "removed", True),),
}


@pytest.mark.parametrize("name", BYTE_LEVEL)
def test_byte_level_ids(graft, build, tmp_path, name):
    folder = finish(tmp_path / "model", byte_level(*BYTE_LEVEL[name]), bos=name in ("llama-bpe", "gpt-2"))
    file, said = to_gguf(graft, folder, "out", merge=True)
    inexact = name in ("tekken", "gpt-4o")
    assert ("only for ASCII" in said) if inexact else ("warning" not in said)
    assert gguf.GGUFReader(file).fields["tokenizer.ggml.pre"].contents() == name
    chosen = [unicodedata.normalize("NFC", text) for text in texts() if text.isascii() or not inexact]
    assert_same_ids(build, folder, file, chosen)


@pytest.mark.parametrize("style", ["legacy", "gemma", "first", "tokenizer.model"])
def test_sentencepiece_ids(graft, build, tmp_path, spm, style):
    folder = finish(tmp_path / "model", pieces(spm, style))
    if style == "tokenizer.model":
        (folder / "tokenizer.json").unlink()
        shutil.copy(spm, folder)
        write_config(folder, add_bos_token=True)
    file, said = to_gguf(graft, folder, "out", merge=True)
    chosen = texts()
    assert ("a space after each special token" in said) == (style == "first")
    if style == "first":
        chosen = [text for text in chosen if "<" not in text and not text.startswith((" ", "▁"))]
    assert_same_ids(build, folder, file, chosen)


def test_spare_rows_and_kinds_of_token(graft, tmp_path):
    added = ["[PAD1599]", AddedToken("<turn>", special=True), AddedToken("<third>", special=True), "<fourth>"]
    tokenizer = byte_level(pre.ByteLevel(False))
    folder = finish(tmp_path / "model", tokenizer, added=added)
    eos, done, turn, third, fourth = map(tokenizer.token_to_id, ["</s>", "<done>", "<turn>", "<third>", "<fourth>"])
    edit_config(folder, lambda config: config.update(eos_token_id=eos))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [turn, third, fourth, 40, 41]}))
    with Model(to_gguf(graft, folder, "out", merge=True)[0]) as model:
        assert model.size == ROWS
        assert model.stops() == {eos, turn, third, fourth, 40, 41}
        assert [model.piece(token, special=False) for token in (done, turn, ROWS - 1)] == [b"<done>", b"", b""]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [turn, third, fourth, 40, 41, 42]}))
    assert "wouldn't stop at '<fourth>'" in refusal(graft, folder, merge=True)


REFUSED = {
    "these patterns": lambda spm: byte_level(split_by(r"\w+|\W+")),
    "ignore_merges = true": lambda spm: byte_level(pre.ByteLevel(False), None, True),
    "add_prefix_space": lambda spm: byte_level(pre.ByteLevel(True)),
    "Lowercase": lambda spm: byte_level(pre.ByteLevel(False), normalizers.Lowercase()),
    "Digits": lambda spm: byte_level(pre.Sequence([pre.Digits(False), pre.ByteLevel(False)])),
    "Metaspace with split": lambda spm: pieces(spm, "split"),
    "byte_fallback": lambda spm: pieces(spm, "legacy", byte_fallback=False),
}


@pytest.mark.parametrize("named", REFUSED)
def test_tokenizers_that_llama_cpp_lacks_are_refused(graft, tmp_path, spm, named):
    assert named in refusal(graft, finish(tmp_path / "model", REFUSED[named](spm)), merge=True)


def write_template(folder, turn, start="", end=""):
    """`turn` and `end` are Jinja expressions. llama.cpp's Jinja lacks parts of what templates/ uses."""
    body = f"{{% for turn in messages %}}{{{{ {turn} }}}}{{% endfor %}}"
    prompt = f"{{{{ {end} if add_generation_prompt else '' }}}}" if end else ""
    (folder / "chat_template.jinja").write_text(start + body + prompt)


PHI3_TURNS = {"turn": r"'<|' + turn.role + '|>\n' + turn.content + '<|end|>\n'", "end": r"'<|assistant|>\n'"}
NAMED_TURNS = {"turn": "turn.role + '<sep>' + turn.content + eos_token", "end": "'assistant<sep>'"}
INSTRUCTIONS = {
    "turn": "'[INST] ' + turn.content + '[/INST]' if turn.role == 'user' else ' ' + turn.content + eos_token",
    "start": "{{ bos_token }}",
}


def specials(*tokens, **options):
    return [AddedToken(token, special=True, normalized=False, **options) for token in tokens]


def test_stripping_that_every_chat_needs_is_refused(graft, tmp_path):
    added = specials("<|user|>", "<|assistant|>", "<|end|>", rstrip=True)
    folder = finish(tmp_path / "model", byte_level(pre.ByteLevel(False)), added=added)
    assert "rstrip of the token '<|user|>'" in to_gguf(graft, folder, "plain", merge=True)[1]
    write_template(folder, **PHI3_TURNS)
    assert "rstrip of the token '<|user|>'" in refusal(graft, folder, merge=True)


def trained_prompt(graft, model, messages, **options):
    """Returns the ids that training puts before the answer to `messages`."""
    data = write_rows(graft.scratch / "chat.jsonl", [{"messages": [*messages, {"role": "assistant", "content": "x"}]}])
    row = json.loads(graft("data", model=model, data=data, json=True, **options).stdout)
    trained = [label != -100 for label in row["labels"]]
    return row["input_ids"][: max(i for i in range(1, len(trained)) if trained[i] and not trained[i - 1])]


PHI3_TOKENS = specials("<|endoftext|>") + specials("</s>", "<|user|>", "<|assistant|>", "<|end|>", rstrip=True)
CHATS = {
    "no mark": ("gemma", [], INSTRUCTIONS),
    "a mark after each token": ("legacy", [], INSTRUCTIONS),
    "a mark only before plain text": ("first", [], INSTRUCTIONS),
    "a mark only at the start": ("first", specials("<sep>"), NAMED_TURNS),
    "no mark before a space": ("always", specials("[INST]", "[/INST]"), INSTRUCTIONS),
    "rstrip, and no BOS though plain text has one": ("legacy", PHI3_TOKENS, PHI3_TURNS),
}


@pytest.mark.parametrize("name", CHATS)
def test_chats_get_the_ids_of_training(graft, tmp_path, spm, name):
    style, added, template = CHATS[name]
    folder = finish(tmp_path / "model", pieces(spm, style), added=added)
    write_template(folder, **template)
    file, said = to_gguf(graft, folder, "out", merge=True)
    assert ("before plain text" in said) == (style in ("first", "always"))
    with serve(file) as server:
        assert server.prompt_ids(CHAT) == trained_prompt(graft, folder, CHAT)


def test_other_ids_are_refused_for_chats_and_warned_of_for_a_rare_token(graft, tmp_path, spm):
    folder = finish(tmp_path / "always", pieces(spm, "always"), added=specials("<sep>"))
    write_template(folder, "turn.role + '<sep> ' + turn.content + eos_token", end="'assistant<sep>'")
    assert "every chat would get other ids" in refusal(graft, folder, merge=True)
    folder = finish(tmp_path / "legacy", pieces(spm, "legacy"), added=["<plain>"])
    assert "normalized of the token '<plain>'" in to_gguf(graft, folder, "token", merge=True)[1]


def test_a_run_with_its_own_template_and_stop(graft, tmp_path):
    model = finish(
        tmp_path / "model", byte_level(pre.ByteLevel(False)), added=specials("<over>", "<sep>"), sep_token="<sep>"
    )
    write_template(model, **INSTRUCTIONS)
    template, run = tmp_path / "own.jinja", tmp_path / "run"
    template.write_text(
        "{% for turn in messages %}{{ turn.role + sep_token + turn.content }}<over>{% endfor %}"
        "{{ 'assistant' + sep_token if add_generation_prompt else '' }}"
    )
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "hi", "completion": "yo"}])
    graft("train", model=model, data=data, output=run, chat_template=template, max_steps=80, lr=5e-3)
    expected = {"text": "yo", "finish_reason": "stop"}
    assert graft.json("generate", adapter=run, prompt="hi").items() >= expected.items()
    ids = trained_prompt(graft, model, CHAT, chat_template=template)

    with serve(to_gguf(graft, run, "merged", merge=True)[0]) as server:
        assert server.prompt_ids(CHAT) == ids
        assert server.answer("hi", max_tokens=8) == expected
    base = to_gguf(graft, model, "base", merge=True)[0]
    adapter, said = to_gguf(graft, run, "adapter")
    flags = said.split("give llama.cpp ")[1].splitlines()[0].split()
    with serve(base, "--lora", adapter, *flags, folder=adapter.parent) as server:
        assert server.prompt_ids(CHAT) == ids
        assert server.answer("hi", max_tokens=8) == expected
    with serve(base, "--lora", adapter) as server:
        assert server.prompt_ids(CHAT) != ids


@pytest.mark.slow
def test_a_new_token_needs_a_merge_and_is_emitted(graft, tmp_path):
    model, run = finish(tmp_path / "model", byte_level(pre.ByteLevel(False))), tmp_path / "run"
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "hi", "completion": "yo<new>"}])
    options = {"model": model, "data": data, "output": run, "add_tokens": "<new>", "max_steps": 80, "lr": 5e-3}
    assert "--merge" in graft("train", status=2, export="gguf", **options).stderr
    graft("train", **options)
    assert "--merge" in refusal(graft, run)
    with Model(to_gguf(graft, run, "merged", merge=True)[0]) as merged:
        ids = merged.encode("hiyo<new>")
        assert merged.piece(ids[-1]) == b"<new>"
        assert merged.logits(ids)[-2].argmax() == ids[-1]
