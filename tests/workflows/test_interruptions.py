"""Every way of stopping a run. GRAFT_INTERRUPTIONS sets the number of random interruptions of a two-rank run."""

import collections
import contextlib
import itertools
import json
import os
import random
import signal
import subprocess
import time

import psutil
import pytest
from harness import make_rows, read_metrics, result_of, write_rows
from megatron_harness import random_documents, write_corpus
from ranks import LIMIT, free_port, until

INTERRUPTIONS = int(os.environ.get("GRAFT_INTERRUPTIONS", "6")) // 2  # For each rank.
ENDLESS = 1_000_000


@pytest.fixture
def options(tmp_path, tiny, rows_file):
    files = {"model": tiny("llama"), "data": rows_file, "output": tmp_path / "run", "resume": True, "threads": 1}
    return files | {"hidden_dropout": 0.1, "batch_size": 2, "lr": 0.003}


@contextlib.contextmanager
def started(command, **settings):
    process = psutil.Popen(command, **{"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL} | settings)
    try:
        yield process
    finally:
        if process.poll() is None:
            process.kill()
            process.wait()


def logged(run, key="loss"):
    metrics = run / "metrics.jsonl"
    return metrics.read_text().count(f'"{key}"') if metrics.exists() else 0


def wait_for(process, condition):
    until(lambda: condition() or process.poll() is not None)
    assert process.poll() is None


def assert_last_step_is_saved(run):
    assert (run / f"checkpoint-{read_metrics(run)[-1]['step']}" / "checkpoint.json").exists()


@pytest.mark.parametrize(("stop", "nproc"), [(signal.SIGHUP, None), (signal.SIGHUP, 2), (signal.SIGUSR1, None)])
def test_a_hangup_or_a_schedulers_warning_saves_a_checkpoint(graft, options, stop, nproc):
    with started(graft.command("train", max_steps=ENDLESS, nproc=nproc, **options)) as process:
        wait_for(process, lambda: logged(options["output"]))
        process.send_signal(stop)
        assert process.wait(LIMIT) == 128 + stop
    assert_last_step_is_saved(options["output"])


def test_under_nohup_a_hangup_is_ignored(graft, options):
    run = options["output"]
    with started(["nohup", *graft.command("train", max_steps=ENDLESS, **options)]) as process:
        wait_for(process, lambda: logged(run))
        process.send_signal(signal.SIGHUP)
        steps = logged(run)
        wait_for(process, lambda: logged(run) > steps + 3)
        process.terminate()
        assert process.wait(LIMIT) == 128 + signal.SIGTERM


@pytest.mark.parametrize("ctrl_c", [True, False])
def test_a_pipe_that_closes_saves_a_checkpoint(graft, options, rows_file, ctrl_c):
    """Ctrl-C on `graft train 2>&1 | tee log` ends tee too, so the run's next message meets a closed pipe."""
    command = graft.command("train", max_steps=ENDLESS, eval_data=rows_file, eval_every=1, **options)
    with started(command, stderr=subprocess.PIPE) as process:
        wait_for(process, lambda: logged(options["output"]))
        if ctrl_c:
            process.send_signal(signal.SIGINT)
        process.stderr.close()
        assert process.wait(LIMIT) == 128 + (signal.SIGINT if ctrl_c else signal.SIGPIPE)
    assert_last_step_is_saved(options["output"])


def test_with_no_standard_streams_messages_stay_out_of_the_files(graft, tmp_path, options):
    subprocess.run(["sh", "-c", '"$@" <&- >&- 2>&-', "sh", *graft.command("train", **options)], check=True)
    graft("train", **options | {"output": tmp_path / "usual"})
    assert result_of(options["output"]) == result_of(tmp_path / "usual")
    assert not any(b"tokens/s" in path.read_bytes() for path in options["output"].glob("events*"))


@pytest.mark.parametrize(("last_step", "nproc"), [(3, None), (2, 2)])
def test_a_signal_cuts_a_validation_short_and_the_resumed_run_does_it(graft, tmp_path, options, last_step, nproc):
    options |= {"eval_data": write_rows(tmp_path / "held.jsonl", make_rows(600, seed=1)), "eval_every": 2}
    options |= {"max_steps": last_step, "nproc": nproc, "precision": "fp32"}
    run = options["output"]
    with started(graft.command("train", **options)) as process:
        wait_for(process, lambda: logged(run) == 2)
        (process.children() or [process])[-1].terminate()
        assert process.wait(LIMIT) == 128 + signal.SIGTERM
    assert [line["step"] for line in read_metrics(run, "eval_loss")] == [0]
    assert_last_step_is_saved(run)

    graft("train", **options)
    graft("train", **options | {"output": tmp_path / "unbroken"})
    assert result_of(run) == result_of(tmp_path / "unbroken")


def test_a_signal_cuts_the_test_of_pretraining_short(graft, tmp_path, tiny):
    write_corpus(tmp_path / "corpus", random_documents(40, 60, vocabulary=200))
    run = tmp_path / "run"
    options = {"model": tiny("llama"), "data_path": tmp_path / "corpus", "output": run, "threads": 1, "split": "9,0,1"}
    options |= {"train_iters": 1, "micro_batch_size": 4, "seq_length": 64, "lr": 1e-4, "eval_iters": 20_000}
    with started(graft.command("pretrain", **options)) as process:
        wait_for(process, (run / "model.safetensors").exists)
        process.terminate()
        assert process.wait(LIMIT) == 128 + signal.SIGTERM
    assert not read_metrics(run, "test_loss")


class TwoRanks(contextlib.ExitStack):
    """Under --nproc, or started by hand. Each process's messages go to a pipe of its own."""

    def __init__(self, command, by_hand):
        super().__init__()
        meeting = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        meeting["RES_OPTIONS"] = "attempts:0"  # Or c10d would ask the name server what loopback is called.
        launches = (
            [(command, meeting | {"RANK": rank}) for rank in "01"] if by_hand else [([*command, "--nproc=2"], {})]
        )
        self.processes = [
            self.enter_context(started(words, env=os.environ | variables, stderr=subprocess.PIPE))
            for words, variables in launches
        ]

    def has_ended(self):
        return any(process.poll() is not None for process in self.processes)

    def interrupt(self, way, rank):
        if way == signal.SIGPIPE and rank == 0:  # Only the first rank prints, so the other gets the bare signal.
            return self.processes[0].stderr.close()
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            ranks = self.processes if len(self.processes) == 2 else self.processes[0].children()
            sorted(ranks, key=lambda process: process.pid)[rank].send_signal(way)

    def statuses(self):
        found = {process.wait(LIMIT) for process in self.processes}
        for process in self.processes:
            process.stderr.close()
        return found


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_random_interruptions_of_two_ranks_change_nothing(graft, tmp_path, options, rank):
    steps = 30
    options |= {"max_steps": steps, "save_every": 4, "lora_dropout": 0.1, "use_distributed_optimizer": True}
    options |= {"eval_data": write_rows(tmp_path / "held.jsonl", make_rows(7) * 6), "eval_every": 3, "patience": 9}
    graft("train", nproc=2, **options)
    expected = result_of(options["output"])
    step_seconds = sorted(line["seconds"] for line in read_metrics(options["output"]))[steps // 2]

    rng = random.Random(rank)
    ways = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL, signal.SIGPIPE]
    plan = itertools.cycle(ways if rank == 0 else reversed(ways))  # Three on each rank then cover every way.
    way = next(plan)
    landed = collections.Counter()
    in_validation = runs = 0
    while landed.total() < INTERRUPTIONS:
        runs += 1
        assert runs <= 2 * INTERRUPTIONS, "the interruptions keep missing"
        run = options["output"] = tmp_path / f"broken{runs}"
        command = graft.command("train", **options)
        for target in sorted(rng.sample(range(1, steps + 1), 5)):
            events = len(list(run.glob("events*")))
            with TwoRanks(command, by_hand=rng.random() < 0.5) as ranks:
                # A new event file shows that this start has dropped the metrics after its checkpoint.
                until(lambda: ranks.has_ended() or len(list(run.glob("events*"))) > events)  # noqa: B023
                resumed_at = logged(run)
                until(lambda: ranks.has_ended() or logged(run) >= max(target, resumed_at + 1))  # noqa: B023
                time.sleep(rng.uniform(0, 3 * step_seconds))
                ranks.interrupt(way, rank)
                statuses = ranks.statuses()
            if statuses == {0}:
                break
            finished = (run / "adapter_model.safetensors").exists()  # A signal may then find nothing to save.
            if way != signal.SIGKILL and not finished:
                assert statuses == {128 + way}
                assert_last_step_is_saved(run)
                last = run / f"checkpoint-{logged(run)}" / "checkpoint.json"
                in_validation += json.loads(last.read_text())["state"].get("validation_pending", False)
            landed[way.name] += 1
            way = next(plan)
            if landed.total() == INTERRUPTIONS:
                break
        assert "warning" not in graft("train", nproc=2, **options).stderr
        assert result_of(run) == expected
        assert not list(run.glob(".*")) and not list(run.glob("*.edited"))
    print(f"{landed.total()} interruptions of {runs} runs, {in_validation} of them in a validation: {dict(landed)}")
