"""Scoring a text through the API: `echo` and the tokenizer's routes."""

import json
import random

import pytest
import yaml
from harness import logits_of, write_rows
from packages import run_with
from server_harness import HELLO, PROMPT, adapted, error_of, streamed


def test_echo_scores_the_prompt_as_peft_does(start, files, tokenizer):
    """The prompts take several steps, share a step, and are in the cache the second time."""
    texts = [PROMPT * 3 + " é", PROMPT, "a"]
    model = adapted(files, files.inside / "a")
    options = {"model": "a", "prompt": texts, "echo": True, "logprobs": 2, "temperature": 0}
    with start(["a"], max_num_batched_tokens=100) as server:
        for max_tokens in (0, 2):
            reply = server.client.completions.create(
                max_tokens=max_tokens, extra_body={"return_token_ids": True, "ignore_eos": True}, **options
            )
            assert reply.usage.completion_tokens == 3 * max_tokens
            for text, choice in zip(texts, reply.choices, strict=True):
                ids = tokenizer.encode(text) + (choice.token_ids if max_tokens else [])
                table = logits_of(model, ids)[:-1].log_softmax(-1)
                scores = choice.logprobs
                assert choice.text.startswith(text) and (max_tokens or choice.text == text)
                assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
                assert scores.token_logprobs[1:] == pytest.approx(table[range(len(table)), ids[1:]].tolist(), abs=1e-4)
                assert [max(each.values()) for each in scores.top_logprobs[1:]] == pytest.approx(
                    table.amax(1).tolist(), abs=1e-4
                )
                assert scores.text_offset[: len(text)] == list(range(len(text))) and len(scores.tokens) == len(ids)


def test_echo_of_token_ids_and_in_a_stream(server, tokenizer):
    plain = server.complete("é!", max_tokens=4).text
    assert server.complete(tokenizer.encode("é!"), echo=True, max_tokens=4).text == "é!" + plain
    assert "".join(choice.text for choice in streamed(server, "é!", echo=True, max_tokens=4)) == "é!" + plain


def test_the_tokenizers_routes(server, tokenizer):
    text = "é 日本</s>"
    reply = server.request("/tokenize", {"prompt": text, "return_token_strs": True}).json()
    assert reply["tokens"] == tokenizer.encode(text) and reply["count"] == len(reply["token_strs"]) == len(
        reply["tokens"]
    )
    assert server.request("/detokenize", {"tokens": reply["tokens"]}).json() == {"prompt": text}
    expected = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert server.request("/tokenize", {"messages": HELLO}).json()["tokens"] == expected
    assert server.request("/tokenize", {"messages": HELLO, "model": "own"}).json()["tokens"] != expected
    info = server.request("/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"]) == (tokenizer.eos_token, tokenizer.chat_template)
    assert error_of(server.request("/detokenize", {"tokens": [10**6]}), 400)["param"] == "tokens"
    assert error_of(server.request("/tokenize", {"prompt": [1]}), 400)["param"] == "prompt"


@pytest.mark.slow
def test_lm_evaluation_harness_gives_the_scores_of_transformers_and_peft(server, files, tmp_path):
    rng = random.Random(0)
    words = ["one", "two", "six", "ten", "many"]
    rows = [
        {"q": f"{rng.randrange(99)} + {rng.randrange(99)} =", "options": rng.sample(words, 3), "gold": rng.randrange(3)}
        for _ in range(30)
    ]
    source = {
        "data_files": {"test": str(write_rows(tmp_path / "rows.jsonl", rows))},
        "cache_dir": str(tmp_path / "cache"),
    }
    data = {"dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
    tasks = {
        "pick": {
            "output_type": "multiple_choice",
            "doc_to_text": "q",
            "doc_to_choice": "options",
            "doc_to_target": "gold",
            "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
        },
        "read": {
            "output_type": "loglikelihood_rolling",
            "doc_to_text": "",
            "doc_to_target": "q",
            "metric_list": [{"metric": "bits_per_byte"}],
        },
    }
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | data | task))

    def evaluate(model, arguments):
        options = [
            "--tasks",
            "pick,read",
            "--include_path",
            tmp_path,
            "--output_path",
            tmp_path / model,
            "--log_samples",
        ]
        run_with(
            "lm-eval[api]==0.4.13",
            "-m",
            "lm_eval",
            "--model",
            model,
            "--model_args",
            arguments,
            "--device",
            "cpu",
            *options,
        )
        results = json.loads(next((tmp_path / model).rglob("results*.json")).read_text())["results"]
        samples = map(json.loads, next((tmp_path / model).rglob("samples_pick*")).read_text().splitlines())
        likelihoods = [float(each[0]) for sample in samples for each in sample["filtered_resps"]]
        return [
            results["pick"]["acc,none"],
            results["pick"]["acc_norm,none"],
            results["read"]["bits_per_byte,none"],
            *likelihoods,
        ]

    theirs = evaluate("hf", f"pretrained={files.model},peft={files.inside / 'a'},dtype=float32,max_length=512")
    ours = evaluate(
        "local-completions", f"model=a,base_url={server.url}/v1/completions,tokenizer_backend=remote,max_length=512"
    )
    assert ours == pytest.approx(theirs, abs=1e-4) and len(ours) == 93
