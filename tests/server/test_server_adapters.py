"""An adapter's own text files, and adapters that change while the server runs."""

import contextlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import transformers
from export_harness import END_OF_TEXT, END_OF_TURN, TOKENS
from harness import edit_config, make_adapter
from safetensors.torch import load_file, save_file
from server_harness import (
    ENDLESS,
    MARKUP,
    PROMPT,
    adapted,
    check_logprobs,
    error_of,
    wait_for_load,
)


def test_an_adapters_tokens_template_and_stops_are_its_alone(server, files):
    messages = [{"role": "user", "content": MARKUP}]
    for name, folder in {"own": files.inside / "own", "a": files.model, "base": files.model}.items():
        extras = {"return_token_ids": True, "logit_bias": {END_OF_TURN: 100}}
        reply = server.client.chat.completions.create(model=name, messages=messages, max_tokens=2, extra_body=extras)
        expected = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
            messages, add_generation_prompt=True
        )
        assert reply.prompt_token_ids == expected["input_ids"]
        assert reply.choices[0].finish_reason == ("stop" if name == "own" else "length")
    assert server.complete([TOKENS], "own", max_tokens=2, logit_bias={TOKENS: 100}).text == MARKUP * 2
    with pytest.raises(openai.BadRequestError):
        server.complete([TOKENS], "a")


@pytest.mark.unsanitized
def test_adapters_with_equal_text_files_share_one_tokenizer(server, files):
    folder = shutil.copytree(files.inside / "own", files.inside / "wordy")
    words = {f"word{id:030}": id for id in range(TOKENS + 1, 100_000)}
    words |= {"</s>": END_OF_TEXT, "<end>": END_OF_TURN, MARKUP: TOKENS}
    edit_config(folder, lambda file: file["model"]["vocab"].update(words), "tokenizer.json")
    resident = []
    for copy in range(24):
        path = shutil.copytree(folder, files.inside / f"wordy{copy}", copy_function=os.link)
        assert server.load(path.name, path).status == 200
        resident.append(psutil.Process(server.process.pid).memory_info().rss)
    assert resident[-1] - resident[3] < 20 * sum(map(len, words)) / 2
    for copy in range(24):
        assert server.unload(f"wordy{copy}").status == 200


def test_every_tensor_of_an_adapter_is_applied_or_it_is_refused(server, files):
    check_logprobs(server.complete(PROMPT, "b", logprobs=0), adapted(files, files.inside / "b"))  # rsLoRA scales by 4.
    weights = shutil.copytree(files.inside / "a", files.inside / "misnamed") / "adapter_model.safetensors"
    tensors = {name.replace("layers.1.mlp", "blocks.1.mlp"): t.clone() for name, t in load_file(weights).items()}
    save_file(tensors, weights)
    assert "blocks.1.mlp" in error_of(server.load("misnamed", "misnamed"), 400)["message"]
    error_of(server.request("/v1/completions", {"model": "misnamed", "prompt": PROMPT}), 404)

    before = server.complete(PROMPT, "a").token_ids
    error_of(server.load("a", "misnamed", load_inplace=True), 400)
    assert server.complete(PROMPT, "a").token_ids == before


def test_a_cached_prompt_is_never_reused_under_other_weights(server, files):
    folder = files.inside / "changing"

    def check(name, weights):
        check_logprobs(server.complete(PROMPT * 2, name, logprobs=0), adapted(files, weights))

    shutil.copytree(files.inside / "a", folder)
    assert server.load("changing", "changing").text == "Success: LoRA adapter 'changing' added successfully."
    check("changing", folder)
    hits = server.metric("vllm:prefix_cache_hits_total")
    check("changing", folder)
    assert server.metric("vllm:prefix_cache_hits_total") > hits
    check("b", files.inside / "b")

    make_adapter(folder, files.model, deviation=0.1)
    assert "load_inplace" in error_of(server.load("changing", "changing"), 400)["message"]
    assert server.load("changing", "changing", load_inplace=True).status == 200
    check("changing", folder)

    edit_config(folder, lambda config: config.update(lora_alpha=3), "adapter_config.json")
    assert server.unload("changing").text == "Success: LoRA adapter 'changing' removed successfully."
    error_of(server.unload("changing"), 404)
    assert server.load("changing", folder).status == 200
    check("changing", folder)


def test_open_requests_keep_their_version_of_an_adapter(start, files):
    with start(["a"], adapter_dir=files.inside, max_num_seqs=1) as server, ThreadPoolExecutor() as pool:
        with contextlib.closing(server.send("/v1/completions", ENDLESS)):
            wait_for_load(server, 1)
            old = pool.submit(server.complete, PROMPT, "a", logprobs=0)
            wait_for_load(server, 1, 1)
            assert server.load("a", "b", load_inplace=True).status == 200
            new = pool.submit(server.complete, PROMPT, "a", logprobs=0)
            wait_for_load(server, 1, 2)
            assert server.unload("a").status == 200
        check_logprobs(old.result(), adapted(files, files.inside / "a"))
        check_logprobs(new.result(), adapted(files, files.inside / "b"))


def test_paths_stay_inside_the_adapter_folder(server, files):
    outside = shutil.copytree(files.inside / "a", files.root / "adapters-outside")
    (files.inside / "link").symlink_to(outside)
    linked = shutil.copytree(outside, files.inside / "linked", copy_function=os.symlink)
    nested = shutil.copytree(outside, files.inside / "nested")
    (nested / "additional_chat_templates").mkdir()
    (nested / "additional_chat_templates" / "tool_use.jinja").symlink_to(outside / "README.md")
    for path in [outside, "../adapters-outside", "a/../../adapters-outside", "link", linked, nested, "../missing"]:
        error_of(server.load("escaped", path), 403)
    for path in ["missing", "missing/../link", "a/adapter_config.json"]:
        error_of(server.load("escaped", path), 404)
    os.mkfifo(shutil.copytree(outside, files.inside / "piped") / "tokenizer.json")
    for name, path in [
        ("escaped", "piped"),
        ("escaped", "a\0"),
        ("escaped", ""),
        ("", "a"),
        ("base", "a"),
        ("\n", "a"),
    ]:
        error_of(server.load(name, path), 400)
    (files.inside / "latest").symlink_to("a")
    assert server.load("latest", "latest/").status == server.unload("latest").status == 200


def test_adapters_change_only_when_that_is_turned_on(small, start, files):
    assert "--adapter-dir" in error_of(small.load("b", files.inside / "b"), 403)["message"]
    error_of(small.unload("a"), 403)
    with start(env={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}, cwd=files.inside) as server:
        assert server.load("b", "b").status == 200
        error_of(server.load("model", files.model), 403)


def test_an_adapter_trained_on_nf4_says_so(start, files, graft, rows_file):
    graft("train", model=files.model, data=rows_file, output=files.inside / "nf4", method="qlora", max_steps=1)
    with start(adapter_dir=files.inside, quantization="none") as server:
        success, warning = server.load("nf4", "nf4").text.split("\nWarning: ")
        assert success.startswith("Success") and "nf4" in warning.lower() and warning in server.log
