"""The promises of docs/compatibility.md: what each release offered is still there, and what it stored still opens."""

import json
import shutil
import subprocess

import peft
import pytest
import torch
from harness import load_model, mean_loss, read_metrics
from releases import (
    KEPT_STEP,
    LAST_STEP,
    RELEASED,
    RUNS,
    command_surface,
    python_surface,
    read_surface,
    run_on,
    tune_command,
)
from safetensors.torch import load_file
from serving_harness import serve
from torchtune_harness import Tune, read_log

ROUTES = ["GET /", "GET /health", "GET /metrics", "GET /v1/models", "POST /v1/completions"]
ROUTES += ["POST /v1/chat/completions", "POST /v1/load_lora_adapter", "POST /v1/unload_lora_adapter"]


@pytest.fixture(params=sorted(RELEASED.glob("*/")), ids=lambda folder: folder.name)
def kept(request):
    return request.param


@pytest.fixture
def copy(kept, tmp_path):
    return shutil.copytree(kept, tmp_path / "copy")


def check_same_end(ours, theirs, tolerance):
    """Up to the rounding of another processor. Release 0.1 didn't validate before step 1."""
    lines, expected_lines = ([line for line in read_metrics(run, "step") if line["step"] > 0] for run in (ours, theirs))
    for line, expected in zip(lines, expected_lines, strict=True):
        expected.pop("seconds", None)
        assert {key: line[key] for key in expected} == pytest.approx(expected, rel=tolerance)
    (weights,) = theirs.glob("*model.safetensors")
    torch.testing.assert_close(load_file(ours / weights.name), load_file(weights), rtol=0, atol=tolerance)


def tolerance_of(name):
    return 2e-3 if RUNS[name].get("fp16") else 1e-4


def test_every_command_flag_and_python_name_is_still_there(build, kept):
    present = command_surface(build) | python_surface()
    released = read_surface(kept / "surface.txt")
    assert "--method=qlora" in released["graft train"]
    assert "1:runtime" in released["graft.trainer.TrainerClient.train"]
    assert released.keys() <= present.keys()
    assert {name: words - present[name] for name, words in released.items() if words - present[name]} == {}


def test_the_manual_names_every_command_and_route(build):
    page = (RELEASED.parents[1] / "docs/compatibility.md").read_text()
    for name in [*(command.split()[-1] for command in command_surface(build)), *ROUTES]:
        assert f"`{name}`" in page


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_resumes_to_the_end_that_its_release_reached(graft, kept, copy, name):
    run = copy / name
    next(run.glob("*model.safetensors")).unlink()
    result = run_on(graft, copy, name, config=run / "run.yaml", output=run, resume=True)
    assert f"resuming from {run}/checkpoint-{KEPT_STEP}" in result.stderr
    assert read_metrics(run)[-1]["step"] == LAST_STEP
    check_same_end(run, kept / name, tolerance_of(name))


@pytest.mark.parametrize("name", RUNS)
def test_run_yaml_repeats_the_run(graft, kept, tmp_path, name):
    run_on(graft, kept, name, config=kept / name / "run.yaml", output=tmp_path / "again")
    check_same_end(tmp_path / "again", kept / name, tolerance_of(name))


def test_tunes_state_resumes(build, kept, copy):
    for name in ["epoch_1", "logs"]:
        shutil.rmtree(copy / "tune" / name)
    Tune(build)(*tune_command(copy), "resume_from_checkpoint=True")
    expected = [line["loss"] for line in read_log(kept / "tune")[KEPT_STEP:]]
    assert [line["loss"] for line in read_log(copy / "tune")] == pytest.approx(expected, rel=1e-4)
    ours, theirs = (load_file(folder / "tune/epoch_1/adapter_model.safetensors") for folder in [copy, kept])
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


def test_a_run_is_evaluated_exported_reported_and_served(build, graft, kept, tmp_path):
    model, run = kept / "model", kept / "lora"
    rows = [json.loads(line) for line in (kept / "rows.jsonl").read_text().splitlines()]
    rows = [row | {"labels": row["input_ids"]} for row in rows]
    expected = pytest.approx(mean_loss(peft.PeftModel.from_pretrained(load_model(model), run), rows).item(), rel=1e-5)
    assert graft.json("eval", model=model, adapter=run, data=kept / "rows.jsonl", precision="fp32")["loss"] == expected
    graft("export", model=model, adapter=run, to="merged", dtype="fp32", output=tmp_path / "merged")
    assert mean_loss(load_model(tmp_path / "merged"), rows).item() == expected

    graft("report", runs=[kept / name for name in RUNS], output=tmp_path / "page.html")
    assert all(f"{name}<" in (tmp_path / "page.html").read_text() for name in RUNS)

    with serve(build, model, {"kept": run}, adapter_dir=kept) as server:
        assert server.complete([1, 5, 9], "kept", max_tokens=1).token_ids
        for method, path in map(str.split, ROUTES):
            status = server.request(path, {} if method == "POST" else None).status
            assert status == (400 if method == "POST" else 200), path


def test_jobs_are_read(build, copy, monkeypatch):
    def job(action, *arguments):
        command = [build / "bin/graft", "job", action, "--backend", "local", *arguments]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

    monkeypatch.setenv("GRAFT_JOBS", str(copy / "jobs"))
    assert {each["name"]: each["status"] for each in json.loads(job("list", "--json"))} == {
        "good": "Complete",
        "bad": "Failed",
    }
    assert job("logs", "bad") == "bad job\n"
    assert json.loads(job("events", "good", "--json"))
    job("delete", "good")
    assert not (copy / "jobs/good").exists()


def test_a_run_yaml_of_a_newer_format_is_refused(graft, tmp_path):
    (tmp_path / "run.yaml").write_text("format_version: 2\nsome_new_option: 1\n")
    assert "newer Graft" in graft("train", status=2, config=tmp_path / "run.yaml").stderr
