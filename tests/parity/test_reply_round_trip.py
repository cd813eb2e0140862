"""A turn that training renders with a real template is parsed back, however the stream is cut."""

import json
import random
import subprocess

import pytest
from test_real_templates import FAMILIES, OTHER_ENDINGS, TEMPLATES, Model

WORDS = ["the", "7", "true", "null", "None", "é", "日本", "🙂", "it's", "a,b", "a=b", "(x)", "[1]", "{y}", '"quoted"']
WORDS += [*"<>&\\-:.\n\t", "\\n", "\n\n"]
PROPERTIES = {
    "count": {"type": "integer"},
    "exact": {"type": "boolean"},
    "limit": {"type": ["number", "null"]},
    "place": {"type": "object", "properties": {"city": {"type": "string"}, "zip": {"type": "integer"}}},
    "query": {"type": "string"},
    "tags": {"type": "array", "items": {"type": "string"}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": parameters}}
    for name, parameters in {
        "look": {"type": "object", "properties": PROPERTIES},
        "look_up_time": {"type": "object", "properties": {}},
    }.items()
]
NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja") if "training" not in path.stem)
# These are of families that Graft loads, and must have calls that can be read.
WITH_CALLS = "qwen2_5 qwen3 qwen3_coder qwen3_5_think llama3_1 llama3_2 mistral_medium_3_5 gemma4 gptoss glm4moe glm4_7"
WITH_CALLS += " nemotron_3_nano lfm2_2_5 muse_glimmer chatml"


def make_chat(rng):
    def text():
        return " ".join(rng.choices(WORDS, k=rng.randint(1, 6))).strip() or "word"

    def call():
        values = {"count": rng.randint(-9, 999), "exact": rng.random() < 0.5, "limit": rng.choice([None, 2.5, -1])}
        values |= {
            "place": {"city": text(), "zip": 10115},
            "query": text(),
            "tags": [text() for _ in range(rng.randrange(3))],
        }
        arguments = {name: value for name, value in values.items() if rng.random() < 0.4}
        function = {"name": "look", "arguments": arguments} if arguments else {"name": "look_up_time", "arguments": {}}
        return {"id": "call12345", "type": "function", "function": function}

    has_tools, arguments = rng.random() < 0.75, None
    calls = [call() for _ in range(rng.choice([0, 1, 1, 2, 3]) if has_tools else 0)]
    turn = {"role": "assistant", "content": text() if not calls or rng.random() < 0.3 else ""}
    if rng.random() < 0.4:
        turn["reasoning_content"], arguments = text(), {"enable_thinking": True, "thinking": True}
    turn |= {"tool_calls": calls} if calls else {}
    return {
        "messages": [{"role": "user", "content": "Go."}, turn],
        "tools": TOOLS if has_tools else None,
        "arguments": arguments,
    }


def round_trips(build, folder, name):
    """Returns each turn that the template renders, and what the probe made of it."""
    path = TEMPLATES / f"{name}.jinja"
    if name == "chatml":
        path = folder / "chatml.jinja"
        path.write_text((build.parent / "src/text/chat/chatml.cpp").read_text().split("jinja(")[1].split(")jinja")[0])
    model = Model(build, folder, path)
    rng = random.Random(name)
    chats = [make_chat(rng) for _ in range(100)]
    request = {"chats": chats, "stops": model.tokenizer.convert_tokens_to_ids(OTHER_ENDINGS.get(name, [[]])[0])}
    command = [build / "tests/bin/reply_probe", folder]
    output = json.loads(
        subprocess.run(command, input=json.dumps(request).encode(), capture_output=True, check=True).stdout
    )
    return [
        (chat["messages"][-1], each)
        for chat, each in zip(chats, output.get("results", []), strict=False)
        if "answer" in each
    ]


@pytest.mark.parametrize("name", [*NAMES, "chatml"])
def test_a_rendered_turn_is_parsed_back(build, tmp_path, name):
    rendered = round_trips(build, tmp_path, name)
    assert rendered or name not in FAMILIES
    assert name not in WITH_CALLS.split() or any("tool_calls" in turn for turn, _ in rendered)
    for turn, result in rendered:
        parsed = result["turns"][0]
        assert result.get("again") == result["answer"], result
        assert result["turns"] == [parsed] * 3
        if name == "gptoss" and "tool_calls" in turn and turn["content"]:  # It writes such text as reasoning.
            turn |= {"content": "", "reasoning_content": turn["content"]}
        assert parsed == turn, result
        # A strict call has no text after it, and only one spelling of quotes and escapes.
        is_plain = "tool_calls" not in turn or not (turn["content"] or set("'\\") & set(json.dumps(turn)))
        if name in WITH_CALLS.split() and is_plain:
            assert result.get("fits_grammar", True), result
