"""Kills, full disks, damaged checkpoints and tight memory. GRAFT_KILLS sets the number of kills."""

import itertools
import os
import random
import re
import resource
import shutil
import signal
import subprocess
import time

import peft
import pytest
from harness import load_model, make_model, read_metrics, result_of, write_rows

KILLS = int(os.environ.get("GRAFT_KILLS", "8"))
UNFINISHED = ".unfinished-checkpoint"


@pytest.fixture
def options(tmp_path, tiny, rows_file):
    """Seven rows make an epoch of four steps, and every source of randomness is on."""
    files = {"model": tiny("llama"), "data": rows_file, "output": tmp_path / "run", "resume": True, "threads": 1}
    return files | {"hidden_dropout": 0.1, "attention_dropout": 0.1, "batch_size": 2, "lr": 0.003}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def checkpoints(run):
    return sorted(path.name for path in run.glob("*checkpoint*"))


def steps_logged(run):
    metrics = run / "metrics.jsonl"
    return metrics.read_text().count('"loss"') if metrics.exists() else 0


def kill_when(command, is_time, delay):
    """Returns False if the run ended first."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not is_time():
            time.sleep(0.0002)
        time.sleep(delay)
        process.kill()
        log = process.stderr.read()
    assert process.returncode in (0, -signal.SIGKILL) and "warning" not in log, log
    return process.returncode != 0


def kill_four_times(command, run, steps, duration, rng):
    """Yields after each kill that lands: in a save, in a step, at any time from the start, and in the last writes."""
    first, second = sorted(rng.sample(range(1, steps), 2))
    for is_time, longest_delay in [
        (lambda: steps_logged(run) >= first and (run / UNFINISHED).exists(), 0.004),
        (lambda: steps_logged(run) >= second, 0.01),
        (lambda: True, duration),
        (lambda: (run / "generation_config.json").exists(), 0.002),
    ]:
        if kill_when(command, is_time, rng.uniform(0, longest_delay)):
            yield


@pytest.mark.parametrize(
    "method",
    [{"method": "qdora", "lora_dropout": 0.1, "patience": 9, "keep": 1}, {"method": "full"}],
    ids=["qdora", "full"],
)
def test_kills_at_random_moments_change_nothing(graft, tmp_path, options, method):
    steps = 18
    options |= method | {"max_steps": steps, "save_every": 2, "eval_split": 0.2, "eval_every": 3}
    started = time.monotonic()
    graft("train", **options)
    duration = time.monotonic() - started
    expected = result_of(options["output"])
    assert [line["step"] for line in expected[1] if "loss" in line] == list(range(1, steps + 1))

    rng = random.Random(method["method"])
    kills = in_saves = 0
    for attempt in itertools.count():
        run = options["output"] = tmp_path / f"broken{attempt}"
        for _ in kill_four_times(graft.command("train", **options), run, steps, duration, rng):
            kills += 1
            in_saves += (run / UNFINISHED).exists()
        assert "warning" not in graft("train", **options).stderr
        assert result_of(run) == expected
        assert not list(run.glob(".*"))
        if kills >= KILLS / 2 and in_saves > 0:
            break
        assert attempt < 10 * KILLS, "the kills keep missing"
    print(f"{kills} kills, {in_saves} of which left an unfinished checkpoint, in {attempt + 1} runs")


def test_what_a_kill_left_half_written_is_removed_and_nothing_else(graft, options):
    run = options["output"]
    with subprocess.Popen(["true"]) as gone:
        (run / UNFINISHED).mkdir(parents=True)
    others = {f".corpus.bin.{os.getpid()}.partial", f"notes.{gone.pid}.partial", ".notes.partial"}
    for name in [*others, f".adapter_model.safetensors.{gone.pid}.partial", f"{UNFINISHED}/stale"]:
        (run / name).write_text("half")
    graft("train", **options)
    assert {path.name for path in run.glob("*.partial")} == others
    assert not list(run.rglob("stale"))


def test_a_write_that_fails_loses_nothing_and_says_so(graft, tmp_path, options):
    options |= {"schedule": "constant", "warmup_steps": 0, "keep": 1}
    graft("train", max_steps=12, **options | {"output": tmp_path / "whole"})
    graft("train", max_steps=9, **options)
    run = options["output"]

    def fails(steps, most_bytes, named):
        (checkpoint,) = checkpoints(run)
        before = contents(run / checkpoint), (run / "adapter_model.safetensors").read_bytes()
        result = subprocess.run(
            graft.command("train", max_steps=steps, **options),
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes)),
            capture_output=True,
            text=True,
        )
        assert result.returncode == 1
        assert re.search(f"({named}).*File too large.*checkpoints are intact, and --resume", result.stderr)
        assert checkpoints(run) == [checkpoint] and not list(run.glob(".*"))
        assert (contents(run / checkpoint), (run / "adapter_model.safetensors").read_bytes()) == before

    weights = (run / "adapter_model.safetensors").stat().st_size
    fails(12, 1100, "metrics.jsonl")  # At the start,
    fails(100, 4000, "metrics.jsonl|events")  # in the middle of a line,
    fails(12, weights, "step 12 wasn't saved.*optimizer.safetensors")  # in a checkpoint,
    fails(9, weights - 1, "adapter_model.safetensors")  # and in the result.
    assert "checkpoint-9" in graft("train", max_steps=12, **options).stderr
    assert result_of(run) == result_of(tmp_path / "whole")


def test_a_disk_that_is_too_small_is_foreseen_and_resumed_from(graft, tmp_path, options):
    if (
        not shutil.which("unshare")
        or subprocess.run(["unshare", "-rm", "mount", "-t", "tmpfs", "x", tmp_path]).returncode
    ):
        pytest.skip("a private tmpfs can't be mounted here")
    options |= {"method": "full", "max_steps": 6, "save_every": 2, "keep": 1}
    graft("train", **options | {"output": tmp_path / "whole"})
    size = sum(map(len, contents(tmp_path / "whole" / "checkpoint-6").values())) * 3 // 2
    run, copy = options["output"], tmp_path / "copy"
    run.mkdir()
    # The second start finds the disk full to the last byte, as a kill in that save would have left it.
    script = f"""mount -t tmpfs -o size={size} small run || exit
                 "$@"; mkdir run/{UNFINISHED}; cat /dev/zero >run/{UNFINISHED}/filler
                 "$@"; cp -r run copy"""
    command = ["unshare", "-rm", "sh", "-c", script, "sh", *graft.command("train", **options)]
    log = subprocess.run(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, check=True).stderr
    assert log.index("the checkpoints may need") < log.index("wasn't saved")
    assert len(re.findall("step 4 wasn't saved.*No space left.*Earlier checkpoints are intact", log)) == 2
    assert checkpoints(copy) == ["checkpoint-2"]
    graft("train", **options | {"output": copy})
    assert result_of(copy) == result_of(tmp_path / "whole")


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


def test_damaged_checkpoints_are_named_kept_and_passed_over(graft, options):
    options |= {"max_steps": 12, "save_every": 1, "keep": 7}
    graft("train", **options)
    run = options["output"]
    expected, older = result_of(run), contents(run / "checkpoint-6")
    damages = {
        "checkpoint-12/adapter_model.safetensors": halve,
        "checkpoint-11/optimizer.safetensors": flip_a_bit,
        "checkpoint-10/optimizer.safetensors": os.remove,
        "checkpoint-9/checkpoint.json": halve,
        "checkpoint-8/checkpoint.json": lambda path: path.write_text(path.read_text().replace('s": 8', 's": 9')),
        "checkpoint-7/checkpoint.json": os.remove,
    }
    for name, damage in damages.items():
        damage(run / name)
    log = graft("train", **options).stderr
    for name in damages:
        assert f"passing over a damaged checkpoint: {run / name}" in log
        assert (run / f"damaged-{name}").parent.is_dir()
    assert f"resuming from {run}/checkpoint-6" in log
    assert result_of(run) == expected and contents(run / "checkpoint-6") == older


def test_keeping_one_keeps_the_newest_by_number_and_losing_it_is_said(graft, tmp_path, options):
    options |= {"max_steps": 10, "save_every": 1, "keep": 1}
    graft("train", **options)
    run, cut_off = options["output"], tmp_path / "cut-off"
    assert checkpoints(run) == ["checkpoint-10"]
    adapted = peft.PeftModel.from_pretrained(load_model(options["model"]), run / "checkpoint-10")
    assert all(weight.any() for name, weight in adapted.named_parameters() if "lora_B" in name)

    halve(shutil.copytree(run / "checkpoint-10", cut_off / "checkpoint-10") / "optimizer.safetensors")
    assert "starts again from step 1" in graft("train", **options | {"output": cut_off}).stderr
    assert result_of(cut_off) == result_of(run)


def test_of_runs_started_together_one_gets_the_folder(graft, options):
    command = graft.command("train", max_steps=100_000, **options)
    processes = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(3)]
    run = options["output"]
    try:
        while (going := sum(process.poll() is None for process in processes)) > 1 or not steps_logged(run):
            assert going > 0 and steps_logged(run) < 50_000
            time.sleep(0.01)
    finally:
        for process in processes:
            process.terminate()
    logs = [process.communicate()[1] for process in processes]
    assert sorted(process.returncode for process in processes) == [2, 2, 128 + signal.SIGTERM]
    assert sum("another run is using it" in log for log in logs) == 2
    assert [line["step"] for line in read_metrics(run)] == list(range(1, steps_logged(run) + 1))


@pytest.mark.unsanitized
def test_the_least_memory_that_is_accepted_lasts_through_a_long_last_row(graft, tmp_path):
    shape = {"intermediate_size": 2048, "num_hidden_layers": 8, "vocab_size": 8192, "max_position_embeddings": 2048}
    shape |= {"hidden_size": 16, "num_attention_heads": 2}  # Large activations for little arithmetic.
    long_row = {"input_ids": list(range(2048))}
    options = {
        "model": make_model(tmp_path / "model", "llama", **shape),
        "data": write_rows(tmp_path / "rows.jsonl", [{"input_ids": [5, 6, 7]}] * 99 + [long_row]),
        "eval_data": write_rows(tmp_path / "validation.jsonl", [long_row]),
        "no_shuffle": True,
        "batch_size": 33,
        "threads": 1,
    }
    refusal = graft("train", 2, output=tmp_path / "run", max_memory="64MiB", **options).stderr
    assert not (tmp_path / "run").exists()
    mebibytes = int(re.search(r"--max-memory (\d+)MiB", refusal)[1])
    tight = graft.json("train", output=tmp_path / "run", max_memory=f"{mebibytes}MiB", **options)
    roomy = graft.json("train", output=tmp_path / "roomy", max_memory="8GiB", **options)
    assert read_metrics(tmp_path / "run")[-1]["tokens"] == 2048
    assert tight["peak_memory_bytes"] <= mebibytes << 20 < roomy["peak_memory_bytes"]
    assert tight["eval_loss"] == pytest.approx(roomy["eval_loss"], rel=1e-4)
