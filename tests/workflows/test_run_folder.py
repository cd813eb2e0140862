"""A run loses no file of anyone else's, needs other folders only at its start, and can be handed over."""

import json
import os
import shutil
import signal
import subprocess
import time

import pytest
import yaml
from harness import make_model, result_of, write_rows
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TEMPLATE = "{% for message in messages %}{{ message.role }} {{ message.content }} </s> {% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant {% endif %}"
WORDS = ["<unk>", "<s>", "</s>", "user", "assistant", "red", "green", "blue"]


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    folder = make_model(tmp_path_factory.mktemp("chat"), "llama", vocab_size=260)
    vocabulary = {
        token: index for index, token in enumerate([*WORDS[:3], *sorted(pre_tokenizers.ByteLevel.alphabet())])
    }
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(WORDS[:3])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture
def options(tmp_path, chat_model):
    rows = [{"prompt": f"say {word}", "completion": word} for word in WORDS[5:]]
    files = {"model": chat_model, "data": write_rows(tmp_path / "chats.jsonl", rows), "output": tmp_path / "run"}
    return files | {"threads": 1, "max_steps": 2}


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return contents(folder)


@pytest.mark.parametrize(
    "name",
    ["chat_template.jinja", "tokenizer_config.json", "generation_config.json", "run.yaml", "special_tokens_map.json"],
)
def test_a_file_of_the_users_stops_the_run(graft, options, name):
    before = fill(options["output"], {name: "mine"})
    assert name in graft("train", 2, resume=name.endswith("yaml"), **options).stderr
    assert contents(options["output"]) == before


def test_other_files_and_the_runs_own_template_may_be_there(graft, options):
    run = options["output"]
    before = fill(run, {"notes.txt": "mine", "chat_template.jinja": TEMPLATE + " "})
    graft("train", chat_template=run / "chat_template.jinja", **options)
    assert before.items() <= contents(run).items()


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize(
    "files",
    [
        {"checkpoint-500/trainer_state.json": "{}", "checkpoint-500/optimizer.pt": "state"},
        {"metrics.jsonl": '{"step": 1, "loss": 2.5}\n'},
    ],
    ids=["checkpoints", "metrics"],
)
def test_another_trainers_folder_is_refused_and_not_offered_for_resuming(graft, options, files, resume):
    before = fill(options["output"], files)
    message = graft("train", 2, resume=resume, **options).stderr
    assert "not written by Graft" in message and "--resume" not in message
    assert contents(options["output"]) == before


def test_resuming_keeps_what_the_user_has_edited_or_added(graft, options):
    run = options["output"]
    options |= {"resume": True, "keep": 1}
    graft("train", **options)
    commented = "# my notes\n" + (run / "run.yaml").read_text()
    config = (run / "adapter_config.json").read_text() + "\n"
    kept = {"README.md": "My card", "generation_config.json": '{"temperature": 0.3}', "checkpoint-2/scores.txt": "0.9"}
    fill(run, kept | {"run.yaml": commented, "adapter_config.json": config})

    graft("train", **options | {"max_steps": 4})
    graft("train", **options | {"max_steps": 6})
    assert {name: (run / name).read_text() for name in kept} == kept
    edited = {path.name: path.read_text() for path in run.glob("*.edited*")}
    assert edited == {"run.yaml.edited": commented, "adapter_config.json.edited": config}
    assert yaml.safe_load((run / "run.yaml").read_text())["max_steps"] == 6
    assert sorted(path.name for path in run.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-6"]


def test_a_report_does_not_replace_another_page_unasked(graft, tmp_path, options):
    graft("train", **options)
    command = [graft.program, "report", options["output"]]
    assert [subprocess.run(command, cwd=tmp_path).returncode for _ in range(2)] == [0, 0]
    (tmp_path / "report.html").write_text("mine")
    assert subprocess.run(command, cwd=tmp_path).returncode == 2
    assert (tmp_path / "report.html").read_text() == "mine"


@pytest.mark.parametrize("extra", [{"method": "full"}, {"pad_token": "<pad>"}], ids=["full", "edited tokenizer"])
def test_the_models_folder_and_tmpdir_may_go_during_the_run(graft, tmp_path, options, extra):
    model, scratch, run = shutil.copytree(options["model"], tmp_path / "model"), tmp_path / "tmp", options["output"]
    options |= extra | {"model": model}
    graft("train", **options | {"output": tmp_path / "undisturbed"})
    expected = contents(tmp_path / "undisturbed" / "checkpoint-2")

    scratch.mkdir()
    command = graft.command("train", **options | {"max_steps": 1_000_000})
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(scratch)}) as process:
        try:
            while not ((run / "metrics.jsonl").exists() and (run / "metrics.jsonl").stat().st_size):
                assert process.poll() is None
                time.sleep(0.01)
            model.rename(tmp_path / "elsewhere")
            shutil.rmtree(scratch)
        finally:
            process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    (saved,) = map(contents, run.glob("checkpoint-*"))
    assert saved.keys() == expected.keys()
    for name in {"tokenizer.json", "chat_template.jinja", "generation_config.json", "config.json"} & expected.keys():
        assert saved[name] == expected[name]


def test_a_run_that_was_handed_over_repeats_with_its_own_template(graft, tmp_path, options):
    template = tmp_path / "mine.jinja"
    template.write_text("Colours. " + TEMPLATE)
    graft("train", chat_template=template, **options)
    received = options["output"].rename(tmp_path / "received")
    template.write_text("Changed since. " + TEMPLATE)
    graft("train", **options)  # Another run takes the old place, with another template.

    graft("train", config=received / "run.yaml", output=tmp_path / "again")
    assert result_of(tmp_path / "again") == result_of(received) != result_of(options["output"])
    graft("train", config=received / "checkpoint-2" / "run.yaml", output=received, resume=True, max_steps=3)

    # As release 0.1 recorded it.
    settings = yaml.safe_load((received / "run.yaml").read_text()) | {"chat_template": str(tmp_path / "gone.jinja")}
    (received / "run.yaml").write_text(json.dumps(settings))
    graft("train", config=received / "run.yaml", output=tmp_path / "once more", max_steps=2)
    assert result_of(tmp_path / "once more") == result_of(tmp_path / "again")


def test_a_base_that_has_moved_is_asked_for(graft, tmp_path, options):
    model, run = shutil.copytree(options["model"], tmp_path / "model"), options["output"]
    graft("train", **options | {"model": model})
    moved = model.rename(tmp_path / "moved")
    assert "--model" in graft("train", 2, config=run / "run.yaml", output=tmp_path / "again").stderr
    assert "--model" in graft("eval", 2, adapter=run, data=options["data"]).stderr
    graft("train", config=run / "run.yaml", model=moved, output=tmp_path / "again")


def test_home_folders_stay_out_of_the_card_and_the_report(graft, tmp_path, options, monkeypatch):
    home = tmp_path / "ada"
    monkeypatch.setenv("HOME", str(home))
    run = home / "runs" / "first"
    model = shutil.copytree(options["model"], home / "hub" / "models--owner--small" / "snapshots" / "abc")
    graft("train", **options | {"model": model, "data": shutil.copy(options["data"], home), "output": run})
    card = (run / "README.md").read_text()
    assert "owner/small" in card and str(tmp_path) not in card

    with (run / "run.yaml").open("a") as settings:
        settings.write('others: ["/home/grace/a.jsonl", "/Users/grace/b.jsonl", "/data/home/shared"]\n')
    graft("report", runs=run, output=tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert str(home) not in page and "grace" not in page
    assert all(text in page for text in ["~/runs/first", "~/chats.jsonl", "~/a.jsonl", "/data/home/shared"])
