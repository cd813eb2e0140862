"""Bad requests, and the limits on the body, the context and the queue."""

import contextlib
import json
import random
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from export_harness import TOKENS
from harness import load_model
from server_harness import (
    CONTEXT,
    ENDLESS,
    HELLO,
    PROMPT,
    error_of,
    generated,
    wait_for_load,
)

BAD_VALUES = {
    "temperature": [-1, "hot"],
    "top_p": [1.5],
    "top_k": [-2, 1.5],
    "n": [0, 129, True],
    "max_tokens": [0, 2**64 - 1, 1e300],
    "min_tokens": [5],
    "seed": ["7"],
    "presence_penalty": [3],
    "repetition_penalty": [0],
    "logit_bias": [{"x": 1}, {"": 1}, {str(TOKENS): 1}, {"1": 101}, [1]],
    "stop": [[1], {"a": "b"}, "x" * 257],
    "stop_token_ids": [[-1], 3],
    "stream": ["yes"],
    "stream_options": [True],
    "model": [3],
    "best_of": [2],
    "echo": ["yes"],
    "suffix": ["end"],
    "prompt_logprobs": [0],
    "response_format": [{"type": "xml"}, {"type": "json_schema"}],
    "guided_regex": ["a(", 3],
    "guided_choice": [[], [1]],
    "structured_outputs": [{"grammar": "a"}, {"regex": "a", "choice": ["a"]}],
    "reasoning_effort": ["much"],
    "chat_template": ["{{ 1 }}"],
    "use_beam_search": [True],
    "temprature": [0],
}
PICTURE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
TOOLS = [{"type": "function", "function": {"name": "wait"}}]


@pytest.mark.parametrize(
    "path, good, bad",
    [
        ("/v1/completions", {"prompt": "a"}, {"prompt": [None, "", [], [[]], [TOKENS], [1, "a"]], "logprobs": [21]}),
        (
            "/v1/chat/completions",
            {"messages": HELLO},
            {"messages": [[], "a", [{"role": "cat", "content": "a"}], PICTURE], "tool_choice": ["required"]},
        ),
    ],
)
def test_what_is_wrong_or_lacking_is_a_400_that_names_it(server, path, good, bad):
    good = good | {"max_tokens": 2.0}
    for key, values in (BAD_VALUES | bad).items():
        for value in values:
            assert error_of(server.request(path, good | {key: value}), 400)["param"] == key, value
    error_of(server.request(path, good | {"tools": TOOLS}), 400)
    harmless = {"user": "u", "echo": False, "best_of": 1, "tools": [], "stop": None, "logprobs": False, "top_k": -1}
    assert server.request(path, good | harmless | {"response_format": {"type": "text"}}).status == 200


def test_a_nul_does_not_cut_a_message_short(server):
    def message(key):
        return error_of(server.request("/v1/completions", {"prompt": "a", key: 1}), 400)["message"]

    assert message("\0key") == message("_key").replace("_key", "\\0key")


def test_mangled_bodies_are_refused_and_never_fail_the_server(server):
    many_keys = json.dumps({"prompt": "a", "metadata": dict.fromkeys(range(100_000))})
    for body in ["", "[]", '{"prompt": "\\ud800"}', b'{"prompt": "\xff"}', '{"user":' + "[" * 10**6, many_keys]:
        error_of(server.request("/v1/completions", body), 400)
    error_of(server.request("/v1/completions", "x", headers={"Content-Type": "multipart/form-data; boundary=x"}), 415)
    error_of(server.request("/v1/completions"), 405)
    error_of(server.request("/v1/%ff"), 404)

    rng = random.Random(0)
    atoms = [None, True, 0, 1, -1, 2.5, 2**63, "", "a", "user", "none", [], {}]
    keys = ["role", "content", "type", "text", "tool_calls", "function", "name", "arguments", "include_usage", "1"]

    def value(depth):
        if depth == 0 or rng.random() < 0.3:
            return rng.choice(atoms)
        items = [value(depth - 1) for _ in range(rng.randint(1, 3))]
        return items if rng.random() < 0.5 else {rng.choice(keys): item for item in items}

    for _ in range(300):
        key = rng.choice([*BAD_VALUES, "top_logprobs", *["prompt", "messages", "tools"] * 5])
        path, body = "/v1/chat/completions", {"messages": HELLO, "tool_choice": "none"}
        if key == "prompt":
            path, body = "/v1/completions", {}
        body |= {key: rng.choice([value(3), [HELLO[0] | {rng.choice(keys): value(3)}]]), "max_tokens": 1}
        assert server.request(path, body).status in (200, 400, 404), body


def test_a_body_is_json_whatever_its_type_says(server):
    body = "\ufeff" + json.dumps({"prompt": "[{:" * 40, "max_tokens": 1, "user": "u" * 20_000})
    headers = {"Content-Type": "application/x-www-form-urlencoded"}  # What `curl -d` sends.
    assert server.request("/v1/completions", body.encode(), headers=headers).status == 200


def test_limits_on_the_body_and_the_context(small):
    body = json.dumps({"prompt": "a", "max_tokens": 1}).encode().ljust(64 << 10)
    for sent in (lambda data: data, lambda data: iter([data[:100], data[100:]])):  # With a length, and in chunks.
        assert small.request("/v1/completions", sent(body)).status == 200
        assert "--max-body-size" in error_of(small.request("/v1/completions", sent(body + b" ")), 413)["message"]
    with pytest.raises(openai.APIStatusError, match="413"):
        small.complete("a" * (8 << 20))
    with pytest.raises(openai.BadRequestError) as refusal:
        small.complete("abc", max_tokens=CONTEXT - 2)
    assert refusal.value.code == "context_length_exceeded"
    error_of(small.request("/v1/completions", {"prompt": "a", "n": 4}), 400)  # More choices than the queue holds.


def test_a_model_without_a_tokenizer_speaks_ids_up_to_its_context(start, tiny):
    with start(model=tiny("llama"), max_model_len=32) as server:
        choice = server.client.completions.create(model="base", prompt=[5] * 30, temperature=0).choices[0]
        assert choice.token_ids == generated(load_model(tiny("llama")), [5] * 30, 2)
        assert error_of(server.request("/v1/completions", {"prompt": [5] * 32}), 400)["code"]
        assert "tokenizer" in error_of(server.request("/v1/chat/completions", {"messages": HELLO}), 400)["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_429_and_clients_that_leave_free_it(small, stream):
    aborted = small.metric("vllm:request_success_total", finished_reason="abort")
    body = ENDLESS | {"model": "a", "stream": stream}
    with contextlib.ExitStack() as clients:
        for _ in range(3):
            clients.callback(small.send("/v1/completions", body).close)
        wait_for_load(small, 1, 2)
        assert small.metric("vllm:lora_requests_info", running_lora_adapters="a", waiting_lora_adapters="a") > 1e9
        with pytest.raises(openai.RateLimitError):
            small.complete(PROMPT)
        with ThreadPoolExecutor(32) as pool:
            crowd = list(pool.map(lambda _: small.request("/v1/completions", body), range(300)))
        assert {(each.status, each.headers["Retry-After"]) for each in crowd} == {(429, "1")}
        assert small.request("/health").status == 200
    wait_for_load(small, 0)
    assert small.metric("vllm:request_success_total", finished_reason="abort") == aborted + 3
    assert small.complete(PROMPT).token_ids


def test_every_place_in_the_queue_can_be_taken_at_once(start):
    with start(max_num_seqs=1, max_queue=300) as server, contextlib.ExitStack() as clients:
        for _ in range(301):
            clients.callback(server.send("/v1/completions", ENDLESS).close)
        wait_for_load(server, 1, 300)
        error_of(server.request("/v1/completions", ENDLESS), 429)
