"""The defaults of a request (its model, sampling and context length), and special tokens in stop strings."""

import json
import random
import shutil

import pytest
import transformers
from export_harness import make_chat_model
from harness import load_model
from server_harness import HELLO, PROMPT, adapted, error_of, generated, streamed

IDS = [5, 9, 70, 71]


def update_json(path, **values):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))


def reply(server, **body):
    body = {"prompt": IDS, "max_tokens": 12, "ignore_eos": True, "return_token_ids": True} | body
    return server.request("/v1/completions", body).json()["choices"][0]["token_ids"]


def test_sampling_defaults_come_from_generation_config(start, files, server, tmp_path):
    model, inside = shutil.copytree(files.model, tmp_path / "model"), tmp_path / "adapters"
    of_base = {"temperature": 0.5, "top_k": 40, "top_p": 0.8, "repetition_penalty": 1.5}
    of_adapter = {"temperature": 2.0, "min_p": 0.4}
    update_json(model / "generation_config.json", max_new_tokens=5, **of_base)
    update_json(shutil.copytree(files.inside / "a", inside / "a") / "generation_config.json", **of_adapter)
    neutral = {"temperature": 1, "top_k": -1, "top_p": 1, "repetition_penalty": 1, "min_p": 0}
    with start(model=model, adapter_dir=inside) as own:
        assert own.load("a", "a").status == 200
        for seed in range(4):
            assert reply(own, seed=seed) == reply(server, seed=seed, **of_base) != reply(server, seed=seed)
            assert reply(own, seed=seed, model="a") == reply(server, seed=seed, model="a", **of_base | of_adapter)
            assert reply(own, seed=seed, **neutral) == reply(server, seed=seed)
        chat = own.request("/v1/chat/completions", {"messages": HELLO, "ignore_eos": True}).json()
        assert chat["usage"]["completion_tokens"] == 5

        update_json(inside / "a/generation_config.json", top_p=7)
        assert "generation_config.json: top_p is 7" in error_of(own.load("b", "a"), 400)["message"]
    with start(model=model, generation_config="vllm") as own:
        assert reply(own, seed=0) == reply(server, seed=0)


@pytest.mark.parametrize("name, name_of_base", [("first", "base"), ("base", "untuned")])
def test_a_served_run_is_the_default_model_and_has_its_folders_name(start, files, base, tmp_path, name, name_of_base):
    run = shutil.copytree(files.inside / "a", tmp_path / name)
    update_json(run / "adapter_config.json", base_model_name_or_path=str(files.model))
    tuned, untuned = (generated(model, IDS, eos_token_id=None) for model in (adapted(files, run), base))
    assert tuned != untuned
    with start(model=f"{run}/", served_model_name=None, adapter_dir=tmp_path) as server:
        assert [model.id for model in server.client.models.list()] == [f"{run}/", name_of_base]
        for model in (None, name, f"{run}/"):
            assert reply(server, model=model, temperature=0) == tuned
        assert reply(server, model=name_of_base, temperature=0) == untuned
        assert server.unload(f"{run}/").status == 200
        error_of(server.request("/v1/completions", {"prompt": IDS}), 404)


@pytest.mark.parametrize(
    "rope, context",
    [
        ({"rope_type": "yarn", "factor": 4.0}, 256),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}, 128),
        ({"rope_type": "linear", "factor": 2.5}, 160),
    ],
)
def test_a_ropes_factor_lengthens_the_context(start, graft, tmp_path, rope, context):
    folder = make_chat_model(tmp_path, max_position_embeddings=64, rope_parameters=rope | {"rope_theta": 1e4})
    ids = transformers.AutoTokenizer.from_pretrained(folder).encode(PROMPT * 2)
    expected = generated(load_model(folder), ids, 4)
    assert len(ids) > 64 and len(expected) == 4
    with start(model=folder) as server:
        assert server.client.models.list().data[0].max_model_len == context
        assert server.complete(ids, max_tokens=4).token_ids == expected
        error_of(server.request("/v1/completions", {"prompt": [5] * context}), 400)
    result = graft("generate", model=folder, prompt=PROMPT * 2, raw=True, max_tokens=4, json=True)
    assert json.loads(result.stdout)["tokens"] == expected


def test_special_tokens_match_stop_strings_and_are_otherwise_hidden(server, tokenizer):
    rng = random.Random(0)
    pieces = ["a", "b", "<end>", "</s>"]
    ids = {tokenizer.convert_tokens_to_ids(piece): piece for piece in pieces}
    assert tokenizer.decode(list(ids), skip_special_tokens=True) == "ab"
    stopped = 0
    for seed in range(30):
        options = {"temperature": 5, "seed": seed, "max_tokens": 16, "logit_bias": dict.fromkeys(ids, 100)}
        options["ignore_eos"] = True
        made = [ids[id] for id in server.complete(PROMPT, **options).token_ids]
        stop = rng.sample(pieces[2:], 2) if seed % 3 == 0 else [rng.choice(pieces[:2]), "<end>"][seed % 2 :]
        # A special token that is in no stop string is ignored, and the stop string "s" isn't found inside one.
        seen = [(at, piece) for at, piece in enumerate(made) if len(piece) == 1 or piece in stop]
        windows = (seen[at : at + len(stop)] for at in range(len(seen)))
        match = next((window for window in windows if [piece for _, piece in window] == stop), None)
        text = "".join(piece for piece in made[: match and match[0][0]] if len(piece) == 1)
        keeps = seed % 5 == 0
        options |= {"stop": ["".join(stop), "s"], "include_stop_str_in_output": keeps}
        choice, chunks = server.complete(PROMPT, **options), streamed(server, PROMPT, **options)
        assert choice.text == "".join(chunk.text for chunk in chunks) == text + "".join(stop if match and keeps else [])
        assert choice.stop_reason == ("".join(stop) if match else None)
        assert len(choice.token_ids) == (match[-1][0] + 1 if match else 16)
        stopped += match is not None
    assert 10 < stopped < 30

    choice = server.complete(PROMPT, logit_bias={tokenizer.eos_token_id: 100}, stop=tokenizer.eos_token)
    assert (choice.text, choice.stop_reason) == ("", tokenizer.eos_token)
