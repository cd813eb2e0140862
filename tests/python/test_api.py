"""graft.train, evaluate, generate and export, against the command line."""

import inspect
import json
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import datasets
import pandas
import psutil
import pyarrow
import pytest
from export_harness import make_chat_model
from harness import result_of, write_rows
from serving_harness import wait_for

import graft as api

ROOT = Path(__file__).resolve().parents[2]
ROWS = [{"prompt": f"{number} é?", "completion": str(number % 3), "system": None} for number in range(20)]
ROWS[3]["system"] = "Be brief."
OPTIONS = {"max_steps": 4, "lr": 1e-3, "eval_split": 0.2, "lora_targets": ["q_proj", "v_proj"], "rslora": True}


@pytest.fixture(autouse=True)
def program(build, monkeypatch):
    monkeypatch.setenv("GRAFT_PROGRAM", str(build / "bin" / "graft"))
    monkeypatch.setenv("PYTHONPATH", str(Path(api.__file__).parents[1]))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_chat_model(tmp_path_factory.mktemp("model"))


def shuffled_and_back(rows):
    return datasets.Dataset.from_list(rows[::-1]).select(range(len(rows) - 1, -1, -1))


@pytest.mark.parametrize("kind", [list, pandas.DataFrame, pyarrow.Table.from_pylist, shuffled_and_back])
def test_rows_in_memory_give_the_commands_bits(graft, tmp_path, model, kind):
    lines = []
    run = api.train(model=model, data=kind(ROWS), output=tmp_path / "python", on_step=lines.append, **OPTIONS)
    data = write_rows(tmp_path / "rows.jsonl", ROWS)
    graft("train", model=model, data=data, output=tmp_path / "command", **OPTIONS)
    assert result_of(run.path) == result_of(tmp_path / "command")
    assert lines == run.metrics and run.result["steps"] == 4
    ours, theirs = api.evaluate(adapter=run, worst=0), graft.json("eval", adapter=tmp_path / "command", worst=0)
    assert ours == theirs


def test_a_run_resumes_from_its_own_rows_and_exports_none_of_them(graft, tmp_path, model):
    run = api.train(model=model, data=ROWS, eval_data=ROWS[:2], output=tmp_path / "run", max_steps=2)
    assert api.train(config=run.path / "run.yaml", max_steps=3, resume=True).metrics[-1]["step"] == 3
    for target in ("vllm", "merged", "gguf"):
        assert api.export(run, to=target, output=tmp_path / target)["target"] == target
        assert not any(b"Be brief" in file.read_bytes() for file in (tmp_path / target).rglob("*") if file.is_file())
    prompts = ["1 é?", "--help"]
    expected = graft.json("generate", adapter=run, prompt=prompts[0], max_tokens=5)
    replies = api.generate(adapter=run, prompts=prompts, max_tokens=5, precision="fp32")
    assert len(replies) == 2 and replies[0] == expected["text"]
    assert api.generate(adapter=run, prompts="1 é?", max_tokens=5, precision="fp32") == replies[0]
    assert api.evaluate(adapter=run.path.rename(tmp_path / "moved"))["trained_tokens"] == 4


@pytest.mark.parametrize(
    "keywords", [{"learning_rate": 1e-3}, {"lora_r": None}, {"lr": "fast"}, {"method": "lorra"}, {"lr": True}]
)
def test_a_wrong_keyword_has_the_commands_message(graft, tmp_path, model, keywords):
    with pytest.raises(api.InputError) as raised:
        api.train(model=model, data=ROWS, output=tmp_path / "new" / "run", **keywords)
    words = {key: str(value).lower() for key, value in keywords.items()}
    assert f"error: {raised.value}\n" == graft("train", 2, model=model, data="x", output="y", **words).stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("data", "named"),
    [
        ([*ROWS[:2], {"prompt": "Why?"}], 'data:3: no known shape in a row with "prompt"'),
        (pandas.DataFrame([*ROWS[:2], {"prompt": "Why?"}]), 'data:3: "completion" is null'),
        ([ROWS[0], {"prompt": b"bytes"}], "data:2: Object of type bytes"),
        ([ROWS[0], ("a", "b")], "data:2: is a tuple"),
        (datasets.DatasetDict(), "choose one of its splits"),
    ],
)
def test_a_bad_row_is_named(tmp_path, model, data, named):
    with pytest.raises(api.InputError, match=named):
        api.train(model=model, data=data, output=tmp_path / "run")
    assert list(tmp_path.iterdir()) == []


def test_a_refused_start_leaves_an_earlier_runs_rows(tmp_path, model):
    run = api.train(model=model, data=ROWS, output=tmp_path / "run", max_steps=1)
    kept = list((run.path / "rows").iterdir())
    for rows in (ROWS, ROWS[:5]):
        with pytest.raises(api.InputError, match="already holds a run"):
            api.train(model=model, data=rows, output=run, resume=False)
        assert list((run.path / "rows").iterdir()) == kept
    with pytest.raises(api.InputError, match="takes one value"):
        api.train(model=model, data=ROWS, output=run, lr=[1e-3, 1e-4])


def test_dicts_and_a_home_folder(tmp_path, model, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    rows = [{"q": "Why?", "a": "So."}]
    keywords = {"columns": {"prompt": "q", "completion": "a"}, "rank_pattern": {"q_proj": 3, "v_proj": 5}}
    run = api.train(model=model, data=rows, output="~/run", max_steps=1, layers_to_transform=range(1), **keywords)
    assert run.path == tmp_path / "run" and (run.path / "rows").is_dir()
    assert json.loads((run.path / "adapter_config.json").read_text())["rank_pattern"] == keywords["rank_pattern"]


def training_script(model, output, **options):
    keywords = {"model": str(model), "data": ROWS, "output": str(output), "max_steps": 10**6} | options
    return [sys.executable, "-c", f"import graft; graft.train(**{keywords!r})"]


@pytest.mark.sampled
@pytest.mark.parametrize("nproc", [None, 2])
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupt_saves_a_checkpoint_and_leaves_no_process(tmp_path, model, stop, nproc):
    run, command = tmp_path / "run", training_script(model, tmp_path / "run", nproc=nproc)
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL)
    ) as python:
        wait_for(lambda: (run / "metrics.jsonl").exists() and (run / "metrics.jsonl").stat().st_size, "a step")
        workers = psutil.Process(python.pid).children(recursive=True)
        python.send_signal(stop)
        errors = python.communicate()[1]
    if stop == signal.SIGINT:
        assert b"KeyboardInterrupt" in errors and not any(worker.is_running() for worker in workers)
    wait_for(lambda: not any(each.is_running() and each.status() != "zombie" for each in workers), "the workers' end")
    last = api.Run(run).metrics[-1]["step"]
    assert (run / f"checkpoint-{last}").is_dir() and list((run / "rows").iterdir())


def test_a_crash_and_an_exception_in_on_step_reach_the_caller(tmp_path, model):
    def crash(_):
        for child in psutil.Process().children():
            if child.name() == "graft":
                child.kill()
        time.sleep(0.05)

    options = {"model": model, "data": ROWS, "max_steps": 10**6}
    with pytest.raises(api.Error, match="out of memory"):
        api.train(output=tmp_path / "killed", on_step=crash, **options)
    with pytest.raises(ZeroDivisionError):
        api.train(output=tmp_path / "stopped", on_step=lambda _: 1 / 0, **options)
    assert list((tmp_path / "stopped").glob("checkpoint-*"))


def test_a_terminal_gets_a_bar(tmp_path, model):
    screen, terminal = pty.openpty()
    subprocess.run(training_script(model, tmp_path / "run", max_steps=3), stderr=terminal, check=True)
    assert b"[====================] 3/3" in os.read(screen, 1 << 16)


def test_a_missing_or_mismatched_engine_is_one_clear_error(tmp_path, monkeypatch):
    (tmp_path / "graft").write_text("#!/bin/sh\necho graft 0.0.1\n")
    (tmp_path / "graft").chmod(0o755)
    monkeypatch.delenv("GRAFT_PROGRAM")
    for folder, named in [(tmp_path / "empty", r"pip install 'graft-llm\[train\]'"), (tmp_path, "says 'graft 0.0.1'")]:
        monkeypatch.setenv("PATH", str(folder))
        with pytest.raises(api.Error, match=named):
            api.evaluate(model="any")


def test_the_keywords_are_those_of_the_program(build):
    generated = subprocess.check_output([sys.executable, ROOT / "scripts/python_keywords.py", build / "bin/graft"])
    assert generated == (ROOT / "python/graft/_keywords.py").read_bytes(), "run `make docs`"
    assert "lora_rank" in inspect.signature(api.train).parameters and "lr: AdamW's peak" in api.train.__doc__


@pytest.mark.slow
@pytest.mark.unsanitized
def test_the_example_notebook(tmp_path, smollm):
    """Its last cell checks that transformers and PEFT, in the same process, give Graft's replies."""
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "examples/notebook.ipynb", as_version=4)
    (tmp_path / "tickets").symlink_to(ROOT / "examples/tickets")
    nbclient.NotebookClient(notebook, timeout=1200, resources={"metadata": {"path": tmp_path}}).execute()
    nbformat.write(notebook, tmp_path / "executed.ipynb")
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    pages = [output["data"].get("text/html", "") for output in outputs if "data" in output]
    assert any("<progress" in page for page in pages) and any('class="run0 validation"' in page for page in pages)
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores["exact_match"] >= 0.9 and scores["base"]["exact_match"] == 0
    assert (tmp_path / "tickets-gguf" / "Modelfile").exists()


def test_a_reward_may_be_a_function_of_the_caller(tmp_path, model):
    steps = []

    def length(completions, trainer_state, **_):
        steps.append(trainer_state.global_step)
        return [len(text) / (2 - len(steps) % 3) for text in completions]

    options = {
        "model": model,
        "data": ROWS,
        "output": tmp_path / "run",
        "objective": "grpo",
        "max_completion_length": 4,
    }
    options |= {"max_steps": 2, "batch_size": 2, "reward": [length, "exact"]}
    with pytest.raises(
        api.Error, match=r"(?s)the reward length failed on data.*ZeroDivisionError.*checkpoint of step 1"
    ):
        api.train(**options)
    steps[:] = [0, 0]
    run = api.train(resume=True, **options)
    assert steps[2:] == [1] and {"rewards/length/mean", "rewards/exact/mean"} <= run.metrics[-1].keys()
