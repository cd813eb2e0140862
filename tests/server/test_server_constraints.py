"""Constrained replies of a random model, against `jsonschema` and `re`."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
import tokenizers
import torch
import transformers
from harness import logits_of, make_model, write_rows
from server_harness import HELLO, error_of

SAMPLE_TEXT = '{"naïve": [1, 2.5, -30], "日本語": "é🙂ü", "b": {"a": true, "c": null}, "d": ["x\\n", false]}'
SCALARS = [
    {"type": "boolean"},
    {"type": ["integer", "null"], "minimum": -5, "maximum": 1200},
    {"type": "integer", "multipleOf": 7, "exclusiveMinimum": 0, "maximum": 500},
    {"type": "number", "exclusiveMinimum": 0.25, "maximum": 3},
    {"type": "string", "title": "T", "description": "D", "default": "x", "minLength": 2, "maxLength": 6},
    {"type": "string", "pattern": "^[à-ü日本]{1,3}-[0-9]{2}$"},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "ipv4"},
    {"enum": ["é🙂", "éa", 'say "hi"\n', 12, 1, None, [1, {"a": 2}]]},
    {"const": "日本語"},
]


def object_of(properties, required):
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def random_schema(rng, depth=2):
    kind = rng.choice(["scalar", "object", "object", "array", "either"]) if depth else "scalar"
    if kind == "scalar":
        return rng.choice(SCALARS)
    if kind == "either":
        return {"anyOf": [random_schema(rng, depth - 1), {"$ref": "#/$defs/leaf"}]}
    if kind == "array":
        return {"type": "array", "items": random_schema(rng, depth - 1), "minItems": rng.randrange(2), "maxItems": 3}
    names = rng.sample(["a", "ab", "naïve", "日本", 'q"', "z"], rng.randint(1, 3))
    return object_of(
        {name: random_schema(rng, depth - 1) for name in names}, rng.sample(names, rng.randint(0, len(names)))
    )


@pytest.fixture(scope="module")
def merged(tmp_path_factory):
    """A model whose tokens span JSON's punctuation, and begin and end inside characters."""
    folder = tmp_path_factory.mktemp("merged")
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400,
        initial_alphabet=alphabet,
        special_tokens=["</s>", "<|im_start|>", "<|im_end|>"],
        max_token_length=4,
        show_progress=False,
    )
    core.train_from_iterator([SAMPLE_TEXT[start:] for start in range(len(SAMPLE_TEXT))], trainer)
    assert any("\ufffd" in core.decode([token]) for token in range(259, core.get_vocab_size()))
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(folder)
    return make_model(folder, "llama", vocab_size=448, eos_token_id=0, max_position_embeddings=8192, deviation=0.1)


@pytest.fixture(scope="module")
def loose(start, merged):
    with start(model=merged, chat_template="chatml") as server:
        yield server


def chat(server, **body):
    response = server.request("/v1/chat/completions", {"messages": HELLO, "seed": 0} | body)
    assert response.status == 200, response.text
    return response.json()["choices"]


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}}


def test_a_thousand_random_replies_are_valid(loose):
    def replies(seed):
        rng = random.Random(seed)
        schema = random_schema(rng) | {"$defs": {"leaf": rng.choice(SCALARS)}}
        choices = chat(
            loose, n=10, seed=seed, **with_schema(schema), **rng.choice([{}, {}, {"top_k": 9}, {"top_p": 0.8}])
        )
        for choice in choices:
            assert choice["finish_reason"] == "stop", (schema, choice)
            value = json.loads(choice["message"]["content"])
            jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())
            assert "properties" not in schema or list(value) == [name for name in schema["properties"] if name in value]
        return [choice["message"]["content"] for choice in choices]

    with ThreadPoolExecutor(4) as pool:
        texts = [text for group in pool.map(replies, range(100)) for text in group]
    assert len(texts) == 1000 and len(set(texts)) > 600 and sum(not text.isascii() for text in texts) > 200


def test_patterns_choices_and_json_objects(loose):
    for body in ({"guided_regex": "[é日]{2}-[0-9]{1,3}"}, {"structured_outputs": {"regex": "[é日]{2}-[0-9]{1,3}"}}):
        assert all(re.fullmatch("[é日]{2}-[0-9]{1,3}", each["message"]["content"]) for each in chat(loose, n=8, **body))
    options = ["é", "éa", "no"]
    assert {each["message"]["content"] for each in chat(loose, n=128, temperature=9, guided_choice=options)} == set(
        options
    )
    assert loose.complete("a", guided_choice=options).text in options
    closing = {
        str(token): 5 for each in '"}]' for token in loose.request("/tokenize", {"prompt": each}).json()["tokens"]
    }
    for each in chat(loose, n=8, response_format={"type": "json_object"}, logit_bias=closing):
        assert isinstance(json.loads(each["message"]["content"]), dict)


def test_a_constrained_draw_follows_the_models_probabilities(server, base, tokenizer):
    """Drawing first without the mask must not favour any token."""
    letters = [chr(code) for code in range(33, 127)]
    expected = logits_of(base, tokenizer.encode("Hi"))[-1][[tokenizer.encode(each)[0] for each in letters]].softmax(0)
    body = {"prompt": "Hi", "n": 128, "max_tokens": 1, "guided_choice": letters}
    drawn = [
        each["text"]
        for seed in range(24)
        for each in server.request("/v1/completions", body | {"seed": seed}).json()["choices"]
    ]
    counts = torch.tensor([drawn.count(each) for each in letters])
    assert counts.sum() == len(drawn) and ((counts - len(drawn) * expected) ** 2 / (len(drawn) * expected)).sum() < 160
    assert server.complete("Hi", guided_choice=letters).text == letters[expected.argmax()]


def tool(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def test_a_random_model_makes_the_calls_that_it_must(loose):
    schemas = {"one": object_of({"v": SCALARS[1]}, ["v"]), "other": object_of({"v": SCALARS[5]}, ["v"])}
    tools = [tool(name, schema, strict=True) for name, schema in schemas.items()]
    named = {"type": "function", "function": {"name": "other"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    for choice, several in (("required", True), ("required", False), (named, True), (allowed, False)):
        choices = chat(loose, n=32, temperature=9, tools=tools, tool_choice=choice, parallel_tool_calls=several)
        assert {(each["finish_reason"], each["message"]["content"]) for each in choices} == {("tool_calls", None)}
        calls = [call for each in choices for call in each["message"]["tool_calls"]]
        assert (len(calls) > len(choices)) == (several and choice == "required")
        assert {call["function"]["name"] for call in calls} == (set(schemas) if choice == "required" else {"other"})
        assert len({call["id"] for call in calls}) == len(calls)
        for call in calls:
            jsonschema.validate(json.loads(call["function"]["arguments"]), schemas[call["function"]["name"]])


def test_what_cannot_be_enforced_is_named_unless_the_tool_is_not_strict(loose):
    schema = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}

    def request(**body):
        return loose.request("/v1/chat/completions", {"messages": HELLO, "max_tokens": 2} | body)

    for param, body in (
        ("response_format", with_schema(schema)),
        ("tools", {"tools": [tool("f", schema, strict=True)]}),
    ):
        error = error_of(request(**body), 400)
        assert error["param"] == param and "uniqueItems" in error["message"]
    for parameters in (schema, {"type": "dict"}, {"$ref": "elsewhere"}, None):
        assert request(tools=[tool("f", parameters)], tool_choice="required").status == 200
    assert error_of(request(guided_regex="a", ignore_eos=True), 400)["param"] == "ignore_eos"
    assert error_of(request(guided_regex="a", min_tokens=2), 400)["param"] == "min_tokens"
    absent = {"type": "function", "function": {"name": "g"}}
    assert error_of(request(tools=[tool("f", None)], tool_choice=absent), 400)["param"] == "tool_choice"


def test_the_commands_take_the_same_constraints(graft, loose, merged, tmp_path):
    schema = {"type": "array", "items": SCALARS[1], "minItems": 2, "maxItems": 2}
    (tmp_path / "schema.json").write_text(json.dumps(schema))
    options = {"model": merged, "chat_template": "chatml"}
    text = graft.json("generate", prompt="Hello", json_schema=tmp_path / "schema.json", **options)["text"]
    assert text == chat(loose, temperature=0, **with_schema(schema))[0]["message"]["content"]
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"Is {n} odd?", "completion": "yes"} for n in range(6)])
    for pattern in ("[0-9]{3}", "[a-c]{2}"):
        predictions = graft.json("generate", data=data, regex=pattern, output=tmp_path / "out.jsonl", **options)[
            "predictions"
        ]
        assert len(predictions) == 6 and all(re.fullmatch(pattern, each) for each in predictions)
    assert graft.json("eval", data=data, generate=True, choice=["yes"], **options)["exact_match"] == 1
    assert "needs --generate" in graft("eval", status=2, data=data, regex="a", **options).stderr
    assert "alternatives" in graft("generate", status=2, prompt="a", regex="a", choice=["a"], **options).stderr
