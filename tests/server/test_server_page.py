"""The page at /, in Chromium."""

import contextlib
import shutil

import pytest
from export_harness import TOKENS
from playwright.sync_api import expect
from safetensors.torch import load_file, save_file
from server_harness import CONTEXT, ENDLESS, HELLO, KEY, MARKUP, wait_for_load
from serving_harness import PATIENCE


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE * 1000)
        yield context.new_page()


def send(page, prompt, max_tokens):
    page.get_by_label("Prompt", exact=True).fill(prompt)
    page.get_by_label("Max tokens").fill(str(max_tokens))
    page.get_by_role("button", name="Send", exact=True).click()


def test_the_page_shows_replies_side_by_side_as_text(page, server, files):
    weights = shutil.copytree(files.inside / "own", files.inside / "markup") / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    head = tensors["base_model.model.lm_head.weight"]
    head[TOKENS] = 3 * head[server.complete("[u]Hello<end>[a]", "own", max_tokens=1).token_ids[0]]
    save_file(tensors, weights)
    assert server.load("<i>markup</i>", "markup").status == 200
    names, fetched = ["base", "a", "<i>markup</i>"], []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(server.url)
    page.get_by_label("<i>markup</i>").wait_for()
    for box in page.get_by_role("group", name="Models").get_by_role("checkbox").all():
        box.set_checked(box.get_attribute("value") in names)
    send(page, "Hello", 6)
    expect(page.locator("article[aria-busy=false]")).to_have_count(3)

    def answer(name):
        reply = server.client.chat.completions.create(model=name, messages=HELLO, temperature=0, max_tokens=6)
        return reply.choices[0].message.content

    assert page.get_by_role("heading", level=2).all_text_contents() == names
    assert page.locator(".reply").all_text_contents() == [answer(name) for name in names]
    assert MARKUP in answer(names[2]) and page.locator("img, b, i").count() == 0 and page.title() == "Graft"
    boxes = [card.bounding_box() for card in page.get_by_role("article").all()]
    assert len({box["y"] for box in boxes}) == 1 and len({box["x"] for box in boxes}) == 3

    with page.expect_request(
        lambda request: request.method == "POST" and request.post_data_json["model"] == "a"
    ) as asked:
        send(page, "More", 6)
    assert asked.value.post_data_json["messages"] == [
        *HELLO,
        {"role": "assistant", "content": answer("a")},
        {"role": "user", "content": "More"},
    ]
    expect(page.locator("article[aria-busy=false] .reply")).to_have_count(6)
    page.get_by_role("button", name="New chat").click()
    expect(page.get_by_role("article")).to_have_count(0)
    assert all(url.startswith(server.url + "/") for url in fetched)


def test_the_page_asks_for_the_key_shows_errors_and_stops(page, small):
    page.goto(small.url)
    expect(page.get_by_role("alert")).to_contain_text("needs an API key")
    page.get_by_label("API key").fill(KEY)
    send(page, "Hello", CONTEXT)
    expect(page.locator("article .error")).to_contain_text(["maximum context length"] * 2)
    page.get_by_role("button", name="New chat").click()
    with contextlib.closing(small.send("/v1/completions", ENDLESS)):
        wait_for_load(small, 1)
        send(page, "Hello", 5)
        wait_for_load(small, 1, 2)
        page.get_by_role("button", name="Stop").click()
        expect(page.locator("article .note")).to_have_text(["Stopped"] * 2)
        wait_for_load(small, 1)


def test_a_page_of_another_origin_cannot_drive_the_server(page, server, small):
    page.goto(small.url + "/metrics")  # Another port is another origin, and this text has no content policy.
    refused = sum(s.value for s in server.metrics() if s.labels.get("status") == "403")
    script = "url => fetch(url, {method: 'POST', mode: 'no-cors', body: '{\"lora_name\": \"a\"}'}).catch(() => {})"
    page.evaluate(script, server.url + "/v1/unload_lora_adapter")
    assert server.metric("graft:request_errors_total", status="403") == refused + 1
    assert "a" in [model.id for model in server.client.models.list()]
