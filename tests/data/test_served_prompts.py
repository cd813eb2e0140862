"""Every answer is trained after the tokens that it is served after, and ends in a token that stops generation.

This is checked for each chat template that TRL ships, against transformers' apply_chat_template.
"""

import copy
import importlib.util
import itertools
import json
import random
import re
import subprocess
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"  # Importing it takes seconds.
SOURCES = {path.stem: path.read_text() for path in sorted(TEMPLATES.glob("*.jinja"))}
MARKER = re.compile(r"<\|[\w\"]+\|>|<｜[\w▁]+｜>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]|<\|\w+>|<\w+\|>")
WORD = re.compile(r"zq\d+qz")
REASONING_IS_OFF = re.compile(r"(</think>|<channel\|>)\s*$")
CHATS_FOR_EACH = 12


@pytest.fixture(scope="module")
def tokenizer():
    """It has every template's markers, and merges that reach across the start of an answer if they are let."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    lines = [*list(SOURCES.values())[::12], " zq1qz\n\n\n" * 500]
    core.train_from_iterator(lines, trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False))
    core.add_special_tokens(sorted({marker for source in SOURCES.values() for marker in MARKER.findall(source)}))
    core.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")


@pytest.fixture(scope="module")
def encode(build, tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer.save_pretrained(folder)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([build / "tests/bin/rows_probe", folder], **pipes) as probe:

        def ask(source, rows, **more):
            print(json.dumps({"template": source, "rows": rows, **more}), file=probe.stdin, flush=True)
            return json.loads(probe.stdout.readline())

        yield ask


def make_chat(rng, has_system, reasoning, has_tools):
    """One to four rounds, with a word of its own in every part."""
    numbers = itertools.count()

    def words():
        return f"zq{next(numbers)}qz" + rng.choice(["", ".", " and é 語", ":\n\nso", ' "it"'])

    def answer(**parts):
        message = {"role": "assistant", "content": "" if parts else words()} | parts
        if reasoning == "key":
            message["reasoning_content"] = words()
        elif reasoning == "inline" and not parts:
            message["content"] = f"<think>\n{words()}\n</think>\n\n{message['content']}"
        return message

    row = {"messages": [{"role": "system", "content": words()}] if has_system else []}
    if has_tools and rng.random() < 0.7:  # Logs of calls often lack the list.
        schema = {"type": "object", "properties": {"q": {"type": "string", "description": "What."}}, "required": ["q"]}
        row["tools"] = [
            {"type": "function", "function": {"name": "look", "description": words(), "parameters": schema}}
        ]
    for index in range(rng.randint(1, 4)):
        row["messages"].append({"role": "user", "content": words()})
        if has_tools and (index == 0 or rng.random() < 0.5):
            ids = [f"id{next(numbers):07}" for _ in range(rng.choice([1, 1, 1, 2]))]
            calls = [
                {"id": id, "type": "function", "function": {"name": "look", "arguments": {"q": words()}}} for id in ids
            ]
            row["messages"].append(answer(tool_calls=calls))
            row["messages"] += [{"role": "tool", "content": words(), "tool_call_id": id} for id in ids]
        row["messages"].append(answer())
    return row


def make_chats(seed):
    rng = random.Random(seed)
    kinds = list(itertools.product([False, True], [None, "key", "inline"], [False, True]))
    return [make_chat(rng, *kinds[index % len(kinds)]) for index in range(CHATS_FOR_EACH)]


def system_in_user_turn(messages):
    if messages[0]["role"] == "system":
        system = messages.pop(0)["content"]
        messages[0]["content"] = f"{system}\n\n{messages[0]['content']}"


def reasoning_as_thinking(messages):
    for message in messages:
        if "reasoning_content" in message:
            message["thinking"] = message.pop("reasoning_content")


def arguments_as_text(messages):
    for message in messages:
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)


def calls_without_content(messages):
    for message in messages:
        message["content"] = message["content"] or None


def content_as_parts(messages):
    for message in messages:
        message["content"] = [{"type": "text", "text": message["content"]}]


# The ways in which templates want a chat spelt, the standard one first.
SPELLINGS = [
    [],
    [system_in_user_turn],
    [reasoning_as_thinking],
    [arguments_as_text],
    [arguments_as_text, calls_without_content],
    [content_as_parts],
    [system_in_user_turn, content_as_parts],
]


class Oracle:
    def __init__(self, tokenizer, source, row):
        self.tokenizer, self.source, self.row = tokenizer, source, row
        self.answers = [index for index, message in enumerate(row["messages"]) if message["role"] == "assistant"]

    def render(self, spelling, count, is_prompt):
        """Empty where the template refuses the chat."""
        messages = copy.deepcopy(self.row["messages"][:count])
        for change in spelling:
            change(messages)
        options = {"chat_template": self.source, "add_generation_prompt": is_prompt, "tokenize": False}
        options |= self.row.get("chat_template_kwargs", {})
        try:
            return self.tokenizer.apply_chat_template(messages, self.row.get("tools"), **options)
        except Exception:
            return ""

    def prompts(self, spelling):
        texts = [self.render(spelling, index, True) for index in self.answers]
        return [self.tokenizer.encode(text, add_special_tokens=False) for text in texts]

    def can_express(self, spelling):
        """Whether each prompt or answer has every word, with no reasoning after a prompt that turns it off."""
        seen = ""
        for index in self.answers:
            prompt, whole = self.render(spelling, index, True), self.render(spelling, index + 1, False)
            message = self.row["messages"][index]
            reasons = "reasoning_content" in message or "<think>" in message["content"]
            if not prompt or not words_in(message) <= words_in(whole) or (reasons and REASONING_IS_OFF.search(prompt)):
                return False
            seen += prompt + whole
        return words_in(self.row) <= words_in(seen)


def words_in(value):
    return set(WORD.findall(json.dumps(value)))


def trained_answers(sequences):
    """The tokens before each run of trained tokens, and that run."""
    for sequence in sequences:
        ids, at = sequence["input_ids"], 0
        for trained, run in itertools.groupby(label != -100 for label in sequence["labels"]):
            length = len(list(run))
            if trained:
                yield ids[:at], ids[at : at + length]
            at += length


def check_row(tokenizer, source, row, result, stops):
    oracle = Oracle(tokenizer, source, row)
    if "error" in result:
        assert not any(map(oracle.can_express, SPELLINGS)), result["error"]
        return
    served = result["prompts"]
    assert any(oracle.prompts(spelling) == served for spelling in SPELLINGS)
    trained = list(trained_answers(result["sequences"]))
    assert sorted(prompt for prompt, _ in trained) == sorted(served)
    for index, prompt in zip(oracle.answers, served, strict=True):
        answer = next(answer for before, answer in trained if before == prompt)
        assert [at for at, id in enumerate(answer) if id in stops] == [len(answer) - 1]
        text = tokenizer.decode(answer)
        assert words_in(text) == words_in(row["messages"][index])
        # A block of reasoning is opened at most once, by the prompt or by the answer, and is closed.
        is_open = tokenizer.decode(prompt).rstrip().endswith("<think>")
        assert text.count("</think>") == text.count("<think>") + is_open <= 1
    assert words_in(row) == words_in([tokenizer.decode(sequence["input_ids"]) for sequence in result["sequences"]])


@pytest.mark.parametrize("name", SOURCES)
def test_each_answer_follows_its_served_prompt(tokenizer, encode, name):
    rows = make_chats(seed=name)
    reply = encode(SOURCES[name], rows)
    assert "error" not in reply["results"][0], "every template can express a plain chat"
    for row, result in zip(rows, reply["results"], strict=True):
        # Where a prompt turns reasoning off, the refusal names the argument that turns it on.
        if flag := re.search(r"--chat-template-kwargs '(.*?)'", result.get("error", "")):
            row["chat_template_kwargs"] = json.loads(flag[1])
            [result] = encode(SOURCES[name], [row])["results"]
            assert "--chat-template-kwargs" not in result.get("error", "")
        check_row(tokenizer, SOURCES[name], row, result, reply["stops"])


def answers_of(tokenizer, encode, name, messages, **more):
    [result] = encode(SOURCES[name], [{"messages": messages}], **more)["results"]
    return [tokenizer.decode(answer) for _, answer in trained_answers(result["sequences"])]


def one_round(content, **more):
    return [{"role": "user", "content": "Q"}, {"role": "assistant", "content": content, **more}]


@pytest.mark.parametrize(
    ("name", "turns", "expected"),
    [
        ("deepseek_r1_distill", one_round("<think>\nR\n</think>\n\nA"), "R\n</think>\n\nA<｜end▁of▁sentence｜>"),
        ("deepseek_r1_distill", one_round("A"), "\n</think>\n\nA<｜end▁of▁sentence｜>"),
        ("deepseek_r1_distill_v2", one_round("A", reasoning="R"), "<think>\nR\n</think>\n\nA<｜end▁of▁sentence｜>"),
        ("qwen3", one_round("A", thinking="R"), "<think>\nR\n</think>\n\nA<|im_end|>"),
        ("qwen3_5_nothink", one_round("A"), "A<|im_end|>"),
        ("olmo3_think", one_round("A", reasoning_content="R"), "\nR\n</think>\n\nA</s>"),
        ("nemotron_3_nano", one_round("A"), "</think>A<|im_end|>"),
        ("phi3", one_round("A"), "A<|end|>"),
        ("inkling", one_round("A"), "<|content_text|>A<|end_message|><|content_model_end_sampling|>"),
        (
            "gptoss",
            one_round("A", reasoning_content="R"),
            "<|channel|>analysis<|message|>R<|end|><|start|>assistant<|channel|>final<|message|>A<|return|>",
        ),
    ],
)
def test_an_answer_is_what_such_a_model_writes(tokenizer, encode, name, turns, expected):
    assert answers_of(tokenizer, encode, name, turns) == [expected]


def test_an_answer_ends_in_the_next_turns_opening_only_if_the_model_stops_there(tokenizer, encode):
    assert answers_of(tokenizer, encode, "glm4_7", one_round("A")) == ["</think>A</s>"]
    stops = tokenizer.convert_tokens_to_ids(["<|user|>", "<|observation|>"])
    assert answers_of(tokenizer, encode, "glm4_7", one_round("A"), model_stops=stops) == ["</think>A<|user|>"]
    call = one_round("", tool_calls=[{"name": "f"}])
    assert answers_of(tokenizer, encode, "glm4_7", call, model_stops=stops)[0].endswith("</tool_call><|observation|>")


def test_what_a_chats_sequences_share_is_stored_once(encode):
    row = {"messages": [turn for _ in range(4) for turn in one_round("A", reasoning_content="R")]}
    row["messages"][0]["content"] = "A long question. " * 200
    [result] = encode(SOURCES["qwen3"], [row])["results"]
    lengths = [len(sequence["input_ids"]) for sequence in result["sequences"]]
    assert len(lengths) == 4
    assert max(lengths) < result["stored_tokens"] < max(lengths) + 50
    assert len(encode(SOURCES["qwen3_training"], [row])["results"][0]["sequences"]) == 1
