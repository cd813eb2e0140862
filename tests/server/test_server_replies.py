"""Completions and chats: streams, stops, log-probabilities and sampling."""

import collections
import random

import openai
import pytest
import torch
import transformers
from export_harness import END_OF_TEXT, END_OF_TURN, TOKENS
from harness import logits_of
from server_harness import (
    CONTEXT,
    ENDLESS,
    HELLO,
    PROMPT,
    check_logprobs,
    generated,
    streamed,
    wait_for_load,
)


def test_models_are_listed_and_an_unknown_one_is_404(server, files):
    models = list(server.client.models.list())
    assert [(m.id, m.parent) for m in models[:4]] == [("base", None), ("a", "base"), ("b", "base"), ("own", "base")]
    assert (models[0].max_model_len, models[1].root) == (CONTEXT, str(files.inside / "a"))
    with pytest.raises(openai.NotFoundError) as refusal:
        server.complete(PROMPT, "A")
    assert refusal.value.code == "model_not_found"


def test_completions_of_several_prompts(server, base, tokenizer):
    prompts = ["One prompt", "and anöther"]
    ids = [tokenizer.encode(prompt) for prompt in prompts]
    expected = [generated(base, each, 16) for each in ids for _ in range(2)]
    for prompt in (prompts, ids):
        reply = server.client.completions.create(model="base", prompt=prompt, n=2, temperature=0)
        assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
        assert [choice.text for choice in reply.choices] == tokenizer.batch_decode(expected, skip_special_tokens=True)
        assert reply.usage.prompt_tokens == sum(map(len, ids))
        assert reply.usage.completion_tokens == sum(map(len, expected))


def test_completion_logprobs(server, base):
    choice = server.complete(PROMPT, max_tokens=8, logprobs=3, temperature=2, seed=1, repetition_penalty=1.5)
    table = check_logprobs(choice, base)
    for row, token, likeliest in zip(table, choice.token_ids, choice.logprobs.top_logprobs, strict=True):
        expected = {f"token_id:{id}": row[id].item() for id in [*row.topk(3).indices.tolist(), token]}
        assert likeliest == pytest.approx(expected, abs=1e-4)


def test_chat_whole_and_streamed(server, base, tokenizer):
    messages = [{"role": "system", "content": "Be brief"}, *HELLO]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    expected = generated(base, ids)
    table = logits_of(base, ids + expected)[len(ids) - 1 : -1].log_softmax(-1)
    in_parts = [{"role": m["role"], "content": [{"type": "text", "text": m["content"]}]} for m in messages]
    options = {"model": "base", "temperature": 0, "max_completion_tokens": 12, "logprobs": True, "top_logprobs": 2}
    whole = server.client.chat.completions.create(messages=messages, **options)
    with server.client.chat.completions.stream(
        messages=in_parts, stream_options={"include_usage": True}, **options
    ) as stream:
        joined = stream.until_done().current_completion_snapshot
    for reply in (whole, joined):
        (choice,) = reply.choices
        assert (choice.message.role, choice.message.content) == ("assistant", tokenizer.decode(expected))
        assert (choice.finish_reason, reply.usage.total_tokens) == ("length", len(ids) + 12)
        entries = choice.logprobs.content
        assert (
            bytes(byte for entry in entries for byte in entry.bytes).decode(errors="replace") == choice.message.content
        )
        likeliest = torch.tensor([[each.logprob for each in entry.top_logprobs] for entry in entries])
        assert torch.allclose(likeliest, table.topk(2).values, atol=1e-4)
    assert 0 < joined.usage.prompt_tokens_details.cached_tokens < len(ids)


def test_random_bytes_become_the_text_that_tokenizers_makes(server, tokenizer):
    options = {"temperature": 50, "seed": 0, "max_tokens": 600, "ignore_eos": True, "logprobs": 0}
    for skips in (True, False):
        options |= {"skip_special_tokens": skips, "logit_bias": {END_OF_TURN: 100}}
        choice = server.complete(PROMPT, **options)
        assert END_OF_TURN in choice.token_ids and any(0x7F < ord(letter) != 0xFFFD for letter in choice.text)
        assert choice.text == tokenizer.decode(choice.token_ids, skip_special_tokens=skips)
        assert "".join(chunk.text for chunk in streamed(server, PROMPT, **options)) == choice.text


def test_stop_strings_end_the_text_and_never_leak_into_a_stream(server, tokenizer):
    rng = random.Random(0)
    letters = dict.fromkeys(tokenizer.encode("abc"), 100)
    for seed in range(25):
        options = {"temperature": 5, "seed": seed, "max_tokens": 24, "logit_bias": letters, "logprobs": 0}
        text = server.complete(PROMPT, **options).text
        stops = ["".join(rng.choices("abc", k=rng.randint(3, 5))) for _ in range(2)]
        options |= {"stop": stops, "include_stop_str_in_output": seed % 2 == 0}
        end, begin = min([(text.find(s) + len(s), text.find(s)) for s in stops if s in text], default=(None, None))
        choice, chunks = server.complete(PROMPT, **options), streamed(server, PROMPT, **options)
        assert choice.text == "".join(chunk.text for chunk in chunks) == text[: begin if seed % 2 else end]
        assert choice.logprobs.text_offset == list(range(end or 24))
        for last in (choice, chunks[-1]):
            assert (last.finish_reason, last.stop_reason) == (("stop", text[begin:end]) if end else ("length", None))
    choice = server.complete(**ENDLESS, logit_bias=dict.fromkeys(tokenizer.encode("a"), 100), stop="aaa")
    assert choice.text == ""
    wait_for_load(server, 0)


def test_stop_tokens(server):
    def reply(token, **options):
        choice = server.complete(PROMPT, max_tokens=5, logit_bias={token: 100}, skip_special_tokens=False, **options)
        return choice.text, len(choice.token_ids), choice.finish_reason, choice.stop_reason

    assert reply(END_OF_TEXT) == ("", 1, "stop", None)
    assert reply(END_OF_TEXT, ignore_eos=True) == ("</s>" * 5, 5, "length", None)
    assert reply(END_OF_TEXT, min_tokens=3)[1:] == (4, "stop", None)
    assert reply(END_OF_TURN, stop_token_ids=[END_OF_TURN], ignore_eos=True) == ("", 1, "stop", END_OF_TURN)


@pytest.mark.parametrize(
    "options, warpers",
    [
        ({}, []),
        ({"temperature": 0.5}, [transformers.TemperatureLogitsWarper(0.5)]),
        ({"top_k": 5}, [transformers.TopKLogitsWarper(5)]),
        ({"top_p": 0.3}, [transformers.TopPLogitsWarper(0.3)]),
        ({"min_p": 0.3}, [transformers.MinPLogitsWarper(0.3)]),
        (
            {"temperature": 2, "top_k": 20, "top_p": 0.5},
            [
                transformers.TemperatureLogitsWarper(2.0),
                transformers.TopKLogitsWarper(20),
                transformers.TopPLogitsWarper(0.5),
            ],
        ),
    ],
    ids=["default", "temperature", "top_k", "top_p", "min_p", "together"],
)
def test_samples_follow_the_distribution_of_transformers(server, base, options, warpers):
    ids, counts = [5, 9], collections.Counter()
    for seed in range(16):
        body = {"prompt": ids, "n": 128, "max_tokens": 1, "seed": seed, "return_token_ids": True} | options
        counts.update(choice["token_ids"][0] for choice in server.request("/v1/completions", body).json()["choices"])
    scores = transformers.LogitsProcessorList(warpers)(torch.tensor([ids]), logits_of(base, ids)[-1:])
    expected = scores[0].softmax(0) * counts.total()
    seen = torch.tensor([counts[id] for id in range(TOKENS)])
    assert seen[expected == 0].sum() == 0 and seen[expected > 20].all()
    common = expected >= 5
    freedom = common.sum()  # Pearson's chi-squared has about this mean, and twice this variance.
    assert ((seen - expected) ** 2 / expected)[common].sum() < freedom + 5 * (2 * freedom) ** 0.5


def test_penalties_and_bias(server, base, tokenizer):
    ids = tokenizer.encode(PROMPT)

    def by_openais_formula(presence, frequency):
        def process(tokens, scores):
            counts = torch.bincount(tokens[0, len(ids) :], minlength=TOKENS)
            return scores - counts * frequency - (counts > 0) * presence

        return {"logits_processor": [process]}

    replies = []
    for ours, theirs in [
        ({}, {}),
        ({"repetition_penalty": 1.7}, {"repetition_penalty": 1.7}),
        ({"presence_penalty": -0.7}, by_openais_formula(-0.7, 0)),
        ({"frequency_penalty": -0.7}, by_openais_formula(0, -0.7)),
        ({"logit_bias": {7: 3.5}}, {"sequence_bias": [[[7], 3.5]]}),
    ]:
        tokens = server.complete(ids, max_tokens=40, **ours).token_ids
        assert tokens == generated(base, ids, 40, **theirs) and tokens not in replies
        replies.append(tokens)


def test_a_seed_repeats_a_reply_and_choices_differ(server):
    def texts(**options):
        whole = {"ignore_eos": True}  # Replies that end at once would be alike.
        reply = server.client.completions.create(model="base", extra_body=whole, **{"prompt": PROMPT, "n": 3} | options)
        return [choice.text for choice in reply.choices]

    assert texts(seed=7) == texts(seed=7) == texts(seed=7, prompt=["Another", PROMPT])[3:]
    assert len({*texts(seed=7), *texts(seed=-8), *texts(), *texts()}) == 12
