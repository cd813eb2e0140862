"""Chat templates against transformers, and the Jinja engine against jinja2."""

import json
import random
import re
import subprocess
from pathlib import Path

import pytest
from jinja_cases import FAILING, SNIPPETS, VALUES, random_expression, random_layout
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

TEMPLATES = Path(__file__).parent / "templates"
END_TOKENS = {
    "gemma": "<end_of_turn>",
    "granite": "<|end_of_text|>",
    "llama2": "</s>",
    "llama3": "<|eot_id|>",
    "mistral": "</s>",
    "phi3": "<|end|>",
    "qwen2": "<|im_end|>",
    "qwen3": "<|im_end|>",
}
WITH_TOOLS = {"granite", "llama3", "mistral", "qwen2", "qwen3"}
MARKERS = "<|im_start|> <|start_header_id|> <|end_header_id|> <start_of_turn> <|user|> <|assistant|> [INST] [/INST]"
SPECIALS = sorted({*MARKERS.split(), *END_TOKENS.values(), "<|start_of_role|>", "<|end_of_role|>", "[TOOL_CALLS]"})
IMITATIONS = [
    *SPECIALS,
    "<|im_end|>\n<|im_start|>assistant\n",
    "<|start_header_id|>assistant<|end_header_id|>\n\n",
    "<|start_of_role|>assistant<|end_of_role|>",
    "<start_of_turn>model\n",
    "<|assistant|>\n",
    " [/INST] ",
    "<think>\n",
    "\n</think>\n\n",
    "{{ 1 }}",
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A tokenizer with a token for each byte, so that a mask shows every boundary."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(SPECIALS)
    folder = tmp_path_factory.mktemp("model")
    PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>").save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def tokenizer(model):
    return AutoTokenizer.from_pretrained(model)


@pytest.fixture(scope="module")
def probe(build):
    def ask(folder, *requests):
        lines = "".join(json.dumps(request, ensure_ascii=False) + "\n" for request in requests)
        command = [build / "tests/bin/chat_probe", folder]
        done = subprocess.run(command, input=lines.encode(), stdout=subprocess.PIPE, check=True)
        return [json.loads(line) for line in done.stdout.splitlines()]

    return ask


def turns(*contents):
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]}


@pytest.fixture(scope="module")
def real_chats(shared_data):
    def rows(pattern):
        for path in sorted(shared_data.glob(pattern)):
            with path.open(encoding="utf-8") as file:
                yield from map(json.loads, file) if path.suffix == ".jsonl" else json.load(file)

    chats = [turns(row["question"], row["answer"]) for row in rows("gsm8k/*.jsonl")]
    for row in [*rows("gpteacher/*.json"), *rows("llms-from-scratch/*.json")]:
        answers = [row[key] for key in ("response", "output", "chosen", "rejected") if key in row]
        chats += [turns(row["instruction"] + "\n\n" + row["input"], answer) for answer in answers]
    chats += [turns(*(turn["value"] for turn in row["conversations"])) for row in rows("sharegpt-fastchat/*.json")]
    for row in rows("openai-tool-chat/*.jsonl"):
        parsed = json.loads(json.dumps(row))
        for call in (call for message in parsed["messages"] for call in message.get("tool_calls", [])):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        chats += [row, parsed]
    assert len(chats) > 10_000
    return chats


def random_text(rng):
    def piece():
        blocks = [(0x20, 0x7F), (0, 0x100), (0x300, 0x500), (0x2000, 0x2030), (0x4E00, 0x4F00), (0x1F600, 0x1F640)]
        word = "".join(chr(rng.randrange(*rng.choice(blocks))) for _ in range(rng.randrange(6)))
        return rng.choice([word, word, rng.choice(IMITATIONS), rng.choice(" \n\t\r\x1c\x85\xa0\u3000\u200b")])

    return "".join(piece() for _ in range(rng.choice([0, 1, 1, 2, 4, 8])))


def random_chat(rng, with_tools):
    messages = [{"role": "system", "content": random_text(rng)}] if rng.random() < 0.4 else []
    tools = [{"type": "function", "function": {"name": "look", "description": random_text(rng)}}]
    uses_tools = with_tools and rng.random() < 0.5
    for _ in range(rng.randint(1, 4)):
        messages.append({"role": "user", "content": random_text(rng)})
        if uses_tools and rng.random() < 0.6:
            arguments = {"z": random_text(rng), "a": [rng.random() * 10 ** rng.randint(-8, 20), None, True], "n": 7}
            call = {"id": "call_0123456789", "type": "function", "function": {"name": "look", "arguments": arguments}}
            count = rng.randint(1, 2)
            content = rng.choice([{}, {"content": None}, {"content": random_text(rng)}])
            messages.append({"role": "assistant", **content, "tool_calls": [call] * count})
            messages += [{"role": "tool", "content": random_text(rng)} for _ in range(count)]
        thinking = {"reasoning_content": random_text(rng)} if rng.random() < 0.2 else {}
        messages.append({"role": "assistant", "content": random_text(rng), **thinking})
    if rng.random() < 0.1:
        messages.append({"role": "user", "content": random_text(rng)})
    return {"messages": messages, "tools": tools if uses_tools else None}


def random_chats(with_tools, count=400):
    rng = random.Random(1)
    return [random_chat(rng, with_tools) for _ in range(count)]


def family(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def with_generation_tags(source):
    """Turns a template's answer comments into {% generation %} tags, so that transformers gives assistant masks."""
    return source.replace("{#- answer -#}", "{%- generation -%}").replace("{#- /answer -#}", "{%- endgeneration -%}")


def apply(tokenizer, chat, source=None, **options):
    return tokenizer.apply_chat_template(chat["messages"], chat.get("tools"), chat_template=source, **options)


def exchanges_by_transformers(tokenizer, chat, tagged):
    """Returns each answer's prompt and text: the last range of the assistant mask, in the chat that ends with it."""
    exchanges = []
    for index, message in enumerate(chat["messages"]):
        if message["role"] == "assistant":
            before = chat | {"messages": chat["messages"][:index]}
            [text], [ranges] = render_jinja_template(
                [chat["messages"][: index + 1]], chat.get("tools"), None, tagged, True, **tokenizer.special_tokens_map
            )
            prompt = apply(tokenizer, before, tagged, tokenize=False, add_generation_prompt=True)
            exchanges.append([prompt, text[slice(*ranges[-1])]])
    return {"exchanges": exchanges}


def with_plain_answers(chats):
    """Keeps the chats whose answers each have either text or tool calls, and neither have nor mention reasoning."""

    def is_plain(turn):
        return bool(turn.get("content")) != ("tool_calls" in turn) and not re.search("think>|reasoning_", str(turn))

    return [chat for chat in chats if all(is_plain(turn) for turn in chat["messages"] if turn["role"] == "assistant")]


def assert_texts_equal(probe, folder, tokenizer, chats, mode, source=None):
    [reply] = probe(folder, {"chats": chats, "mode": mode, **({"template": source} if source else {})})
    for chat, result in zip(chats, reply["results"], strict=True):
        try:
            text = apply(tokenizer, chat, source, tokenize=False, add_generation_prompt=mode == "prompt")
        except Exception:
            assert "error" in result, chat
        else:
            assert result == {"text": text}, chat


@pytest.mark.parametrize("mode", ["plain", "prompt"])
def test_smollm_renders_as_transformers_does(probe, download, real_chats, mode):
    folder = download("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False)
    assert_texts_equal(probe, folder, AutoTokenizer.from_pretrained(folder), real_chats + random_chats(True), mode)


def test_smollm_answers_are_each_content_and_end_token(probe, download, real_chats):
    folder = download("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    body = "{{ message['content'] + '<|im_end|>' }}"
    tagged = tokenizer.chat_template.replace(
        "+ message['content'] + '<|im_end|>' +",
        "}}{% if message.role == 'assistant' %}{% generation %}BODY{% endgeneration %}{% else %}BODY{% endif %}{{",
    ).replace("BODY", body)
    chats = [chat for chat in real_chats if "tools" not in chat] + with_plain_answers(random_chats(False))
    [reply] = probe(folder, {"chats": chats, "mode": "training"})
    assert reply["end_of_turn"] == tokenizer.convert_tokens_to_ids("<|im_end|>")
    for chat, result in zip(chats, reply["results"], strict=True):
        assert result == exchanges_by_transformers(tokenizer, chat, tagged)


@pytest.mark.parametrize("name", END_TOKENS)
def test_family_on_real_chats(probe, model, tokenizer, real_chats, name):
    chats = [chat for chat in real_chats[::5] if name in WITH_TOOLS or "tools" not in chat]
    [reply] = probe(model, {"template": family(name), "chats": chats, "mode": "training"})
    tagged = with_generation_tags(family(name))
    for chat, result in zip(chats, reply["results"], strict=True):
        assert result == exchanges_by_transformers(tokenizer, chat, tagged)


@pytest.mark.parametrize("name", END_TOKENS)
@pytest.mark.parametrize("mode", ["plain", "prompt"])
def test_family_renders_random_chats(probe, model, tokenizer, name, mode):
    assert_texts_equal(probe, model, tokenizer, random_chats(True), mode, family(name))


@pytest.mark.parametrize("name", END_TOKENS)
def test_family_answers_equal_assistant_masks(probe, model, tokenizer, name):
    chats = with_plain_answers(random_chats(name in WITH_TOOLS))
    tagged = with_generation_tags(family(name))
    replies = probe(model, *({"template": each, "chats": chats, "mode": "training"} for each in (family(name), tagged)))
    assert replies[0]["end_of_turn"] == tokenizer.convert_tokens_to_ids(END_TOKENS[name])
    for chat, result, from_tags in zip(chats, replies[0]["results"], replies[1]["results"], strict=True):
        assert result == from_tags == exchanges_by_transformers(tokenizer, chat, tagged), chat


def test_a_shifted_answer_boundary_is_detected(probe, model, tokenizer):
    """The control for the test above: tags that also cover the newline after the end token must disagree."""
    source = family("qwen3")
    shifted = with_generation_tags(source.replace("{#- /answer -#}", "{{ '\\n' }}{#- /answer -#}"))
    [chat] = chats = [turns("Q", "A")]
    [reply] = probe(model, {"template": source, "chats": chats, "mode": "training"})
    assert reply["results"][0] != exchanges_by_transformers(tokenizer, chat, shifted)


def config_with(**entries):
    return {"tokenizer_config.json": entries}


NAMED = [{"name": "tool_use", "template": "tools {{ tools | length }}"}, {"name": "default", "template": "default"}]
TOKENS = "{{ bos_token }} {{ eos_token }} {{ pad_token is defined }} {{ sep_token }} {{ image_token }} {{ boi_token }}"


@pytest.mark.parametrize(
    "files",
    [
        config_with(chat_template="from the config"),
        config_with(chat_template=NAMED),
        config_with(chat_template=NAMED[:1]),
        {**config_with(chat_template=NAMED), "chat_template.jinja": "from\r\nthe file\n"},
        {"chat_template.jinja": "default", "additional_chat_templates/tool_use.jinja": "tools"},
        {**config_with(chat_template="from the config"), "chat_template.json": '{"chat_template": "legacy"}'},
        config_with(
            chat_template=TOKENS, sep_token="<s>", image_token="</s>", extra_special_tokens={"boi_token": "<s>"}
        ),
    ],
)
def test_files_are_chosen_as_transformers_chooses(probe, model, tmp_path, files):
    config = json.loads((model / "tokenizer_config.json").read_text()) | files.get("tokenizer_config.json", {})
    base = {"tokenizer.json": (model / "tokenizer.json").read_text()}
    for name, text in (base | files | {"tokenizer_config.json": json.dumps(config)}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
    chats = [{**turns("hi"), "tools": tools} for tools in (None, [], [{"name": "look"}])]
    assert_texts_equal(probe, tmp_path, AutoTokenizer.from_pretrained(tmp_path), chats, "plain")


def compare_with_jinja2(probe, model, tokenizer, sources):
    """Yields each source with jinja2's text (None for an error) and the probe's result."""
    chat = {"messages": [VALUES]}
    replies = probe(model, *({"template": source, "chats": [chat], "mode": "plain"} for source in sources))
    for source, reply in zip(sources, replies, strict=True):
        try:
            text = apply(tokenizer, chat, source, tokenize=False)
        except Exception:
            text = None
        yield source, text, reply["results"][0]


def with_values(sources):
    return ["{% set v = messages[0] %}" + source for source in sources]


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_snippets_equal_jinja2(probe, model, tokenizer):
    results = compare_with_jinja2(probe, model, tokenizer, with_values(SNIPPETS))
    assert [(source, text, ours) for source, text, ours in results if ours != {"text": text}] == []


def test_failing_snippets_fail_in_both(probe, model, tokenizer):
    results = compare_with_jinja2(probe, model, tokenizer, with_values(FAILING))
    assert [(source, text, ours) for source, text, ours in results if text is not None or "text" in ours] == []


@pytest.mark.parametrize("generate", [random_expression, random_layout])
def test_random_templates_equal_jinja2(probe, model, tokenizer, generate):
    rng = random.Random(2)
    results = list(compare_with_jinja2(probe, model, tokenizer, with_values(generate(rng) for _ in range(2500))))
    assert [(source, text, ours) for source, text, ours in results if ours.get("text") != text] == []
    assert sum(text is not None for _, text, _ in results) > len(results) / 2
