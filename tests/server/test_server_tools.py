"""Tool calls and reasoning of tuned models, through the official client and an agent framework."""

import json
import random

import pydantic
import pytest
from export_harness import make_chat_model
from harness import Graft, write_rows
from openai.lib.streaming.chat import ChatCompletionStreamState
from packages import run_with
from playwright.sync_api import expect
from serving_harness import PATIENCE, serve
from test_real_templates import TEMPLATES

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]


def user(text):
    return {"role": "user", "content": text}


def calls_for(*cities):
    return [
        {"id": f"call{i}", "type": "function", "function": {"name": "weather", "arguments": {"city": city}}}
        for i, city in enumerate(cities)
    ]


def read_calls(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]


@pytest.fixture(scope="module")
def taught(build, tmp_path_factory):
    """A tiny model that has learned two chats by heart."""
    root = tmp_path_factory.mktemp("taught")
    calling = {
        "role": "assistant",
        "reasoning_content": "Ask.",
        "content": "Wait.",
        "tool_calls": calls_for("Köln", "Rio"),
    }
    results = [{"role": "tool", "content": "9", "tool_call_id": f"call{i}"} for i in range(2)]
    rows = [
        {"messages": [user("Two?"), calling, *results, {"role": "assistant", "content": "Both 9."}], "tools": TOOLS},
        {"messages": [user("Sum?"), {"role": "assistant", "reasoning_content": "2 < 3.", "content": "5"}]},
    ]
    model = make_chat_model(root / "model", max_position_embeddings=2048, deviation=0.03)
    options = {"method": "full", "chat_template": "chatml", "max_steps": 300, "lr": 0.005}
    Graft(build, root)("train", model=model, data=write_rows(root / "rows.jsonl", rows), output=root / "run", **options)
    with serve(build, root / "run", threads=1, kv_cache_memory_bytes="64MiB", served_model_name="tuned") as server:
        yield server


@pytest.mark.parametrize("streams", [False, True])
def test_a_loop_of_parallel_calls_with_reasoning(taught, streams):
    def ask(messages, **options):
        options |= {"model": "tuned", "messages": messages, "temperature": 0, "max_tokens": 300}
        if not streams:
            return taught.client.chat.completions.create(**options).choices[0]
        state = ChatCompletionStreamState()
        for chunk in taught.client.chat.completions.create(stream=True, **options):
            state.handle_chunk(chunk)
        return state.get_final_completion().choices[0]

    first = ask([user("Two?")], tools=TOOLS)
    assert (first.finish_reason, first.message.content) == ("tool_calls", "Wait.")
    assert first.message.reasoning == first.message.reasoning_content == "Ask."
    assert read_calls(first.message) == [("weather", {"city": "Köln"}), ("weather", {"city": "Rio"})]
    results = [{"role": "tool", "content": "9", "tool_call_id": call.id} for call in first.message.tool_calls]
    last = ask([user("Two?"), first.message, *results], tools=TOOLS)
    assert (last.finish_reason, last.message.content, last.message.tool_calls) == ("stop", "Both 9.", None)

    assert len(ask([user("Two?")], tools=TOOLS, parallel_tool_calls=False).message.tool_calls) == 1
    assert not ask([user("Two?")], tools=TOOLS, tool_choice="none").message.tool_calls
    quiet = ask([user("Sum?")], extra_body={"include_reasoning": False}).message
    assert (quiet.content, getattr(quiet, "reasoning", None)) == ("5", None)
    constrained = ask([user("Sum?")], extra_body={"guided_regex": "[6-9]"}).message
    assert constrained.reasoning == "2 < 3." and constrained.content in list("6789")


def test_a_call_that_is_cut_short_stays_in_the_content(taught):
    [choice] = taught.client.chat.completions.create(
        model="tuned", messages=[user("Two?")], tools=TOOLS, temperature=0, max_tokens=55
    ).choices
    assert choice.finish_reason == "length" and not choice.message.tool_calls
    assert choice.message.content.startswith('Wait.\n<tool_call>\n{"name"')


@pytest.mark.parametrize(
    ("name", "effort", "arguments"),
    [
        ("qwen3", "none", {"enable_thinking": False}),
        ("qwen3", "high", {}),
        ("gptoss", "low", {"reasoning_effort": "low"}),
    ],
)
def test_reasoning_effort_reaches_the_template(start, tokenizer, name, effort, arguments):
    path = TEMPLATES / f"{name}.jinja"
    expected = tokenizer.apply_chat_template(
        [user("Hi")], chat_template=path.read_text(), add_generation_prompt=True, **arguments
    )
    with start(chat_template=path) as server:
        assert (
            server.request("/tokenize", {"messages": [user("Hi")], "reasoning_effort": effort}).json()["tokens"]
            == expected["input_ids"]
        )


def test_the_page_folds_reasoning_and_answers_calls(browser, taught, tmp_path):
    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE * 1000)
        page = context.new_page()
        page.goto(taught.url)
        page.get_by_label("tuned").wait_for()
        page.get_by_text("System prompt and tools").click()
        page.get_by_label("Tools", exact=True).fill(json.dumps(TOOLS))
        page.get_by_label("Prompt", exact=True).fill("Two?")
        page.get_by_role("button", name="Send", exact=True).click()
        expect(page.locator(".call code")).to_have_text(['weather({"city": "Köln"})', 'weather({"city": "Rio"})'])
        expect(page.get_by_text("Ask.")).to_be_hidden()
        page.get_by_text("Reasoning", exact=True).click()
        expect(page.get_by_text("Ask.")).to_be_visible()
        for result in page.get_by_label("Result").all():
            result.fill("9")
        page.get_by_role("button", name="Send results").click()
        expect(page.locator(".reply")).to_have_text(["Wait.", "Both 9."])
        page.screenshot(path=tmp_path / "page.png", full_page=True)


AGENT = """
import sys
from agents import Agent, OpenAIChatCompletionsModel, ModelSettings, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

@function_tool
def weather(city: str) -> str:
    "Gives the temperature in a city."
    print(city)
    return "17"

set_tracing_disabled(True)
model = OpenAIChatCompletionsModel("tuned", AsyncOpenAI(base_url=sys.argv[1], api_key="none"))
agent = Agent("forecaster", model=model, tools=[weather], model_settings=ModelSettings(temperature=0))
print(Runner.run_sync(agent, "How warm is it in Lisbon?").final_output)
"""


@pytest.mark.slow
def test_smollm_tuned_on_generated_calls(graft, build, smollm, tmp_path):
    rng = random.Random(0)
    cities = [
        "Paris",
        "Tokyo",
        "Lima",
        "Cairo",
        "Delhi",
        "Quito",
        "Rome",
        "Seoul",
        "Dublin",
        "Accra",
        "Perth",
        "Denver",
        "Warsaw",
        "Hanoi",
        "Madrid",
        "Boston",
    ]

    def row():
        city, degrees = rng.choice(cities), rng.randrange(40)
        question = rng.choice(["How warm is it in {}?", "What is the weather in {}?", "Is it cold in {} today?"])
        function = {
            "name": "weather",
            "description": rng.choice(["Gives the temperature in a city.", "The weather now."]),
            "parameters": CITY,
        }
        turns = [user(question.format(city)), {"role": "assistant", "content": "", "tool_calls": calls_for(city)}]
        turns += [
            {"role": "tool", "content": str(degrees)},
            {"role": "assistant", "content": f"It is {degrees} degrees in {city}."},
        ]
        return {"messages": turns, "tools": [{"type": "function", "function": function}]}

    data = write_rows(tmp_path / "rows.jsonl", [row() for _ in range(300)])
    graft("train", model=smollm, data=data, chat_template="chatml", output=tmp_path / "run", lr=1e-3)
    with serve(build, tmp_path / "run", served_model_name="tuned") as server:
        options = {"model": "tuned", "temperature": 0, "max_tokens": 100}
        messages = [user("What is the weather in Oslo?")]
        [choice] = server.client.chat.completions.create(messages=messages, tools=TOOLS, **options).choices
        assert choice.finish_reason == "tool_calls" and read_calls(choice.message) == [("weather", {"city": "Oslo"})]
        messages += [choice.message, {"role": "tool", "content": "4", "tool_call_id": choice.message.tool_calls[0].id}]
        [choice] = server.client.chat.completions.create(messages=messages, tools=TOOLS, **options).choices
        assert choice.message.content == "It is 4 degrees in Oslo."

        class Report(pydantic.BaseModel):
            city: str = pydantic.Field(max_length=20)
            degrees: int = pydantic.Field(ge=-50, le=50)

        [choice] = server.client.chat.completions.parse(messages=messages, response_format=Report, **options).choices
        assert choice.message.parsed == Report(city="Oslo", degrees=4)
        assert (
            run_with("openai-agents==0.30.0", "-c", AGENT, server.url + "/v1")
            == "Lisbon\nIt is 17 degrees in Lisbon.\n"
        )
