"""The Modelfile of a GGUF export, in the real Ollama."""

import json
import shutil
import subprocess

import pytest
import transformers
from export_harness import BASE_TEMPLATE, export, make_chat_model
from harness import make_model, write_rows
from integrations import free_port, programs, request, running, variables_for
from test_gguf_text import BYTE_LEVEL, byte_level, finish
from test_real_templates import TEMPLATES, Model

STANDARD = "gemma gemma3 gemma4 llama3 llama3_2 mistral mistral_v3 phi3 phi3_5 phi4 qwen2_5 qwen3 qwen3_5_think"
STANDARD += " qwen3_5_nothink qwen3_vl lfm2 gptoss glm4moe glm4_7 deepseekv3 nemotron_3_nano olmo3_instruct smollm2"
TURNS = [
    {"role": role, "content": f'{role} "{number}"\n{{{{ é }}}}.'}
    for number, role in enumerate(["user", "assistant"] * 4)
]
CHATS = [system + TURNS[:count] for system in ([], [{"role": "system", "content": "Be brief."}]) for count in (1, 3, 7)]


def model_with(build, folder, name):
    tokenizer = Model(build, folder, TEMPLATES / f"{name}.jinja").tokenizer
    make_model(
        folder, "llama", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, max_position_embeddings=2048
    )
    # llama.cpp has no pre-tokenizer that leaves text whole.
    file = folder / "tokenizer.json"
    file.write_text(file.read_text().replace('"use_regex": false', '"use_regex": true'))
    return folder


@pytest.mark.sampled
@pytest.mark.parametrize("name", STANDARD.split())
def test_each_familys_template_gets_a_modelfile(graft, build, tmp_path, name):
    folder, report = export(graft, model_with(build, tmp_path / "model", name), "gguf")
    assert report["modelfile"] == str(folder / "Modelfile")
    assert (folder / "Modelfile").read_text().endswith("PARAMETER repeat_penalty 1\n")


@pytest.mark.parametrize("turn", ["{{ loop.index }}: {{ m.content }}", "{{ m.content | tojson }}"])
def test_any_other_template_gets_none(graft, tmp_path, turn):
    model = make_chat_model(tmp_path / "model")
    (model / "chat_template.jinja").write_text(f"{{% for m in messages %}}{turn}</s>{{% endfor %}}")
    assert "No Modelfile was written" in graft("export", model=model, to="gguf", output=tmp_path / "out").stdout
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["model.gguf"]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """ollama(folder) imports an export, and gives a function that sends it a chat."""
    home, port = tmp_path_factory.mktemp("ollama"), free_port()
    host = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_KEEP_ALIVE": "0"}

    def create(folder):
        command = [programs() / "ollama", "create", "tuned", "-f", folder / "Modelfile"]
        result = subprocess.run(command, env=variables_for(home) | host, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        options = {"model": "tuned", "stream": False, "options": {"temperature": 0, "num_predict": 16, "num_thread": 2}}
        return lambda chat, **more: request(f"{url}/api/chat", options | {"messages": chat} | more)

    with running(["ollama", "serve"], port, home, **host) as url:
        yield create
    shutil.rmtree(home)


@pytest.mark.slow
@pytest.mark.parametrize("name", STANDARD.split())
def test_ollama_renders_the_prompts_that_graft_does(graft, build, tmp_path, ollama, name):
    model = model_with(build, tmp_path / "model", name)
    ask = ollama(export(graft, model, "gguf")[0])
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    for chat in CHATS:
        rows = write_rows(tmp_path / "row.jsonl", [{"messages": [*chat, {"role": "assistant", "content": "Yes"}]}])
        last = graft("data", model=model, data=rows, json=True).stdout.splitlines()[-1]
        trained = tokenizer.decode(json.loads(last)["input_ids"])
        rendered = ask(chat, _debug_render_only=True, keep_alive="20s")["_debug_info"]["rendered_template"]
        assert trained.startswith(rendered) and chat[-1]["content"] in rendered
        if chat[0]["role"] != "system" or name not in ("gemma", "mistral_v3"):  # Graft puts theirs in the question.
            assert rendered == tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)


@pytest.mark.slow
@pytest.mark.unsanitized
@pytest.mark.parametrize("options", [{}, {"chat_template": "chatml", "system": 'Say """arr""" {{ now }}.'}])
def test_ollama_gives_grafts_reply_from_the_same_prompt(graft, tmp_path, smollm, ollama, options):
    rows = [
        {"prompt": f"Capital of {a}?", "completion": f"Arr, {b} it be!"}
        for a, b in [("Peru", "Lima"), ("Cuba", "Havana")]
    ]
    run, data = tmp_path / "run", write_rows(tmp_path / "rows.jsonl", rows)
    graft("train", model=smollm, data=data, output=run, max_steps=16, lr=1e-3, **options)
    merged, adapter = export(graft, run, "gguf", "merged", merge=True)[0], export(graft, run, "gguf", "adapter")[0]
    (export(graft, smollm, "gguf", "base")[0] / "model.gguf").rename(adapter / "base.gguf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(run)
    for folder in (merged, adapter):
        ask = ollama(folder)
        for prompt in ("Capital of Peru?", "Capital of Italy?"):
            chat = [{"role": "user", "content": prompt}]
            theirs = ask(chat)
            assert (
                theirs["message"]["content"]
                == graft.json("generate", adapter=run, prompt=prompt, max_tokens=16)["text"]
            )
            assert theirs["prompt_eval_count"] == len(
                tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            )
        rendered = ask(chat, _debug_render_only=True)["_debug_info"]["rendered_template"]
        assert rendered == tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)


@pytest.mark.slow
def test_a_prompt_has_one_bos(graft, tmp_path, ollama):
    model = finish(tmp_path / "model", byte_level(*BYTE_LEVEL["llama-bpe"]))
    (model / "chat_template.jinja").write_text("{{ bos_token }}" + BASE_TEMPLATE)
    ids = transformers.AutoTokenizer.from_pretrained(model).apply_chat_template(CHATS[0], add_generation_prompt=True)
    assert ollama(export(graft, model, "gguf")[0])(CHATS[0])["prompt_eval_count"] == len(ids["input_ids"])
