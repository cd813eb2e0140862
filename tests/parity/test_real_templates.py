"""The chat templates of real models, as the installed trl ships them, against transformers."""

import importlib.util
import json
import random
import re
import subprocess
from pathlib import Path

import pytest
from text_harness import random_texts
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"  # Importing it takes seconds.
GEMMA4 = ["gemma4", *(f"gemma4_v{version}" for version in range(2, 11))]
END_TOKENS = {
    "<end_of_turn>": "gemma gemma3",
    "<|eot_id|>": "llama3 llama3_1 llama3_1_v2 llama3_2",
    "</s>": "mistral mistral_v3 mistral_medium_3_5",
    "<|end|>": "phi3 phi3_5 phi4_mini phi4_mini_reasoning",
    "<|im_end|>": "phi4 qwen2 qwen2_5 qwen2_5_v2 qwen3 qwen3_v2 qwen3_coder qwen3_instruct_2507 qwen3_thinking_2507"
    " qwen2_5_vl qwen3_vl qwen3_5_nothink qwen3_5_think qwen3_6 qwen3_8"
    " lfm2 lfm2_v2 lfm2_v3 lfm2_2_5 lfm2_2_5_v2 lfm2_2_5_v3 lfm2_2_5_v4 lfm2_2_5_vl"
    " nemotron_3_nano nemotron_3_super nemotron_3_ultra nemotron_3_5_lightning",
    "<turn|>": " ".join(GEMMA4),
    "<｜end▁of▁sentence｜>": "deepseek_r1_distill deepseek_r1_distill_v2 deepseekv3 deepseekv3_v2 deepseekv3_v3",
}
FAMILIES = {name: end for end, names in END_TOKENS.items() for name in names.split()}
MARKER = re.compile(r"<\|\w+\|?>|<\w+\|>|<｜[\w▁]+｜>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]")
QUERY = {"type": "object", "properties": {"q": {"type": "string", "description": "What <é>."}}, "required": ["q"]}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": QUERY}}]


def make_chats(count=40):
    """Returns chats that end with an answer, with and without a system prompt, reasoning and tools."""
    rng = random.Random(0)
    noise = [text for text in random_texts(200) if "<|" not in text and "</s>" not in text]

    def turn(role):
        return {"role": role, "content": f"{rng.choice(noise)}{role[0]}{rng.randrange(10**6)}{rng.choice(noise)}"}

    chats = []
    for index in range(count):
        messages = [turn("system")] * (index % 4 // 2)
        for _ in range(rng.randint(1, 3)):
            messages.append(turn("user"))
            if index % 2:
                function = {"name": "look", "arguments": {"q": rng.choice(noise), "n": [271.828, None, True]}}
                call = {"id": "call12345", "type": "function", "function": function}
                messages.append({"role": "assistant", "content": "", "tool_calls": [call] * rng.choice([1, 1, 1, 2])})
                messages.append(turn("tool") | {"tool_call_id": "call12345"})
            messages.append(turn("assistant") | ({"reasoning_content": "Hm."} if index % 5 == 0 else {}))
        chats.append({"messages": messages, "tools": TOOLS if index % 2 else None})
    return chats


CHATS = make_chats()


class Model:
    """A template with a tokenizer in which its markers are special tokens."""

    def __init__(self, build, folder, path):
        source = path.read_text()
        core = Tokenizer(models.BPE({char: id for id, char in enumerate(pre_tokenizers.ByteLevel.alphabet())}, []))
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        core.decoder = decoders.ByteLevel()
        core.add_special_tokens(MARKER.findall(source))
        self.tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=source
        )
        self.tokenizer.save_pretrained(folder)
        self.command = [build / "tests/bin/chat_probe", folder]

    def ours(self, chats, mode, stops=()):
        request = json.dumps({"chats": chats, "mode": mode, "stops": self.tokenizer.convert_tokens_to_ids(list(stops))})
        return json.loads(subprocess.run(self.command, input=request.encode(), capture_output=True, check=True).stdout)

    def theirs(self, chat, count=None, prompt=False):
        """Returns transformers' rendering, or None if the template rejects the chat."""
        try:
            return self.tokenizer.apply_chat_template(
                chat["messages"][:count], chat["tools"], add_generation_prompt=prompt, tokenize=False
            )
        except Exception:
            return None


def assert_renders(model):
    prompts = [chat | {"messages": chat["messages"][:-1]} for chat in CHATS]
    rendered = 0
    for chats, mode in ((CHATS, "plain"), (prompts, "prompt")):
        for chat, ours in zip(chats, model.ours(chats, mode)["results"], strict=True):
            text = model.theirs(chat, prompt=mode == "prompt")
            assert ours.get("text") == text, ours.get("error")
            rendered += text is not None
    return rendered


@pytest.mark.sampled
@pytest.mark.parametrize("name", sorted(path.stem for path in TEMPLATES.glob("*.jinja") if "training" not in path.stem))
def test_every_template_renders_as_in_transformers(build, tmp_path, name):
    rendered = assert_renders(Model(build, tmp_path, TEMPLATES / f"{name}.jinja"))
    assert rendered > 0 or name not in FAMILIES


@pytest.mark.parametrize("name", FAMILIES)
def test_the_end_token_is_found(build, tmp_path, name):
    model = Model(build, tmp_path, TEMPLATES / f"{name}.jinja")
    assert model.ours([], "plain")["end_of_turn"] == model.tokenizer.convert_tokens_to_ids(FAMILIES[name])


@pytest.mark.parametrize("name", GEMMA4)
def test_tool_results_inside_the_models_turn_are_not_trained(build, tmp_path, name):
    model = Model(build, tmp_path, TEMPLATES / f"{name}.jinja")
    chats = [chat for chat in CHATS if not any("reasoning_content" in each for each in chat["messages"])]
    for chat, result in zip(chats, model.ours(chats, "training")["results"], strict=True):
        answers = [index for index, each in enumerate(chat["messages"]) if each["role"] == "assistant"]
        assert "error" not in result
        for index, (prompt, answer) in zip(answers, result["exchanges"], strict=True):
            assert prompt == model.theirs(chat, index, prompt=True)
            assert "response:" not in answer
            assert answer.endswith(("<tool_call|><|tool_response>", "<turn|>"))


# Each has the stop tokens that the model's files name, what an answer and a call end in, and a token inside answers.
OTHER_ENDINGS = {
    "gptoss": (["<|return|>", "<|call|>"], "<|return|>", "<|call|>", "<|end|>"),
    "muse_glimmer": (["<|eot|>"], "<|eot|>", "<|eot|>", "<|eom|>"),
    "glm4moe": (["<|user|>", "<|observation|>"], "<|user|>", "<|observation|>", "<|assistant|>"),
    "glm4_7": (["<|user|>", "<|observation|>"], "<|user|>", "<|observation|>", "<|assistant|>"),
}


@pytest.mark.parametrize("name", OTHER_ENDINGS)
def test_answers_that_have_channels_or_no_end_token(build, tmp_path, name):
    stops, after_answer, after_call, inside = OTHER_ENDINGS[name]
    model = Model(build, tmp_path, TEMPLATES / f"{name}.jinja")
    # Harmony has one call in a turn.
    chats = [chat for chat in CHATS if all(len(each.get("tool_calls", [])) < 2 for each in chat["messages"])]
    reply = model.ours(chats, "training", stops)
    assert model.tokenizer.convert_tokens_to_ids(inside) not in reply["stops"]
    for chat, result in zip(chats, reply["results"], strict=True):
        answers = [index for index, each in enumerate(chat["messages"]) if each["role"] == "assistant"]
        assert "error" not in result
        for index, (prompt, answer) in zip(answers, result["exchanges"], strict=True):
            message = chat["messages"][index]
            assert answer.endswith(after_call if "tool_calls" in message else after_answer)
            assert message.get("reasoning_content", "") in answer
            if not any("reasoning_content" in each for each in chat["messages"][:index]):
                assert prompt == model.theirs(chat, index, prompt=True)


def test_tool_results_inside_an_assistants_message_are_refused(build, tmp_path):
    question, calls = CHATS[1]["messages"][:2]
    answered = calls | {"tool_responses": [{"name": "look", "response": "Found."}]}
    chat = CHATS[1] | {"messages": [question, answered]}
    [result] = Model(build, tmp_path, TEMPLATES / "gemma4.jinja").ours([chat], "training")["results"]
    assert "message 2 has tool_responses" in result["error"]


def test_a_template_that_needs_tools_may_be_the_only_one(build, tmp_path):
    """Hermes ships such a template."""
    path = tmp_path / "tool_use.jinja"
    path.write_text("{% for tool in tools %}{% endfor %}" + (TEMPLATES / "qwen2_5.jinja").read_text())
    model = Model(build, tmp_path, path)
    [result] = model.ours([CHATS[1]], "training")["results"]
    assert result["exchanges"][0][0] == model.theirs(CHATS[1], 1, prompt=True)
    assert all(answer.endswith("<|im_end|>") for _, answer in result["exchanges"])
