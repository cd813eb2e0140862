"""Requests that the server's tests share, and checks of the replies."""

import peft
import pytest
import torch
from harness import load_model, logits_of
from serving_harness import wait_for

CONTEXT = 200_000  # So that a reply can outlast any test.
ENDLESS = {"prompt": "on and on", "max_tokens": CONTEXT - 100, "ignore_eos": True}
PROMPT = "Forty-odd bytes, which fill a page of the cache or two."
HELLO = [{"role": "user", "content": "Hello"}]
MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"
KEY = "a secret"


def generated(model, ids, length=12, **settings):
    settings = {"max_new_tokens": length, "do_sample": False, "pad_token_id": 0} | settings
    ids = torch.tensor([ids])
    return model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **settings)[0, ids.shape[1] :].tolist()


def adapted(files, folder):
    return peft.PeftModel.from_pretrained(load_model(files.model), folder).eval()


def check_logprobs(choice, model):
    ids = choice.prompt_token_ids
    table = logits_of(model, ids + choice.token_ids)[len(ids) - 1 : -1].log_softmax(-1)
    expected = table[range(len(table)), choice.token_ids]
    assert choice.logprobs.token_logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    return table


def streamed(server, prompt, **options):
    extras = {"temperature": 0, "return_token_ids": True} | options
    stream = server.client.completions.create(model="base", prompt=prompt, stream=True, extra_body=extras)
    return [choice for chunk in stream for choice in chunk.choices]


def error_of(response, status):
    assert response.status == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"} and error["message"]
    return error


def wait_for_load(server, running, waiting=0):
    def load():
        return server.metric("vllm:num_requests_running"), server.metric("vllm:num_requests_waiting")

    wait_for(lambda: load() == (running, waiting), f"{running} running and {waiting} waiting")
