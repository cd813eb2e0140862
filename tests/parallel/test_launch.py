"""Starting ranks and losing them: first with a probe that only runs collectives, then with real training."""

import functools
import math
import os
import signal
import socket

import pytest
from harness import Graft, make_rows, read_metrics, write_rows
from ranks import Jobs, free_port, is_gone, until

SILENCE = "silence=3"  # The heartbeat timeout in seconds, in place of the default 15.
SHARDED = {"tensor_parallel_size": 2, "overlap": "batch"}


@pytest.fixture
def jobs(tmp_path):
    with Jobs(tmp_path) as started:
        yield started


@pytest.fixture
def probe(build):
    return lambda *words: [build / "tests" / "bin" / "ranks_probe", *words]


def at_work(job):
    return job.runs_until(lambda: job.stdout)


def assert_only_loopback(processes):
    sockets = [one for process in processes for one in process.net_connections("inet")]
    assert {end.ip for one in sockets for end in (one.laddr, one.raddr) if end} == {"127.0.0.1"}


@pytest.mark.parametrize(("size", "tensor"), [(1, 1), (3, 3), (6, 2)])
def test_collectives_are_right_in_every_group_and_only_rank_0_prints(jobs, probe, size, tensor):
    job = jobs.start(probe("check", f"nproc={size}", f"tensor={tensor}")).ends()
    assert job.stdout.startswith(f"rank 0 of {size}, {size} here, ")
    assert (job.stdout.count("\n"), job.stderr) == (1, "")


@pytest.mark.parametrize(
    ("lost", "stop", "cause"),
    [
        (0, signal.SIGKILL, "was lost"),
        (2, signal.SIGKILL, "was lost"),
        (0, signal.SIGSTOP, "has been silent"),
        (2, signal.SIGSTOP, "has been silent"),
    ],
)
def test_every_rank_names_the_lost_one_even_outside_its_group(jobs, probe, lost, stop, cause):
    ranks = jobs.by_hand(probe("work", "tensor=2", SILENCE), 4)
    at_work(ranks[0])
    ranks.pop(lost).process.send_signal(stop)
    for rank in ranks:
        assert rank.error(1).startswith(f"error: rank {lost} {cause}")
        assert rank.stderr.count("\n") == 1


def test_nccls_log_reaches_standard_error_from_every_rank(jobs, probe, monkeypatch):
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    for rank, job in enumerate(jobs.by_hand(probe("log-as-nccl"), 2)):
        assert job.ends().stderr == f"NCCL INFO of rank {rank}\n"
    job = jobs.start(probe("log-as-nccl", "nproc=3")).ends()
    assert sorted(job.stderr.splitlines()) == [f"NCCL INFO of rank {rank}" for rank in range(3)]
    assert "NCCL" not in job.stdout


def test_a_rank_that_fails_gives_its_reason_and_the_others_name_it(jobs, probe):
    ranks = jobs.by_hand(probe("fail", "who=1", SILENCE), 3)
    assert ranks.pop(1).error(1) == "error: the disk is full"
    assert all("rank 1 failed" in rank.error(1) for rank in ranks)


@pytest.mark.parametrize(
    ("scene", "status", "message"),
    [
        ("fail who=1", 1, "rank 1: the disk is full"),
        ("fail who=0", 1, "the disk is full"),
        ("refuse", 2, "no such file"),
        ("refuse who=0", 2, "no such file"),
        ("refuse-early", 2, "no such file"),
    ],
)
def test_nproc_gives_one_message(jobs, probe, scene, status, message):
    assert jobs.start(probe(*scene.split(), "nproc=3")).ends(status).stderr == f"error: {message}\n"


def test_bad_input_on_every_rank_is_one_message_without_a_launcher_too(jobs, probe):
    assert "".join(rank.ends(2).stderr for rank in jobs.by_hand(probe("refuse"), 3)) == "error: no such file\n"


def test_a_slow_rank_is_waited_for_but_not_one_that_has_finished(jobs, probe):
    slow = jobs.by_hand(probe("dawdle", "who=0", SILENCE), 2)
    short = jobs.by_hand(probe("leave", "who=1", SILENCE), 2)
    assert [rank.ends().stderr for rank in slow] == ["", ""]
    assert all("rank 1 finished while rank 0 still waited" in rank.error(1) for rank in short)


def test_a_rank_that_never_comes_is_named(jobs, probe):
    without_last = jobs.by_hand(probe("check", "arrival=3"), 3, ranks=[0, 1])
    without_first = jobs.by_hand(probe("check", "arrival=1"), 2, ranks=[1])
    assert all("rank 2 didn't come to 127.0.0.1:" in rank.error(1) for rank in without_last)
    assert "rank 0 didn't come" in without_first[0].error(1)


def test_ranks_that_disagree_are_refused(jobs, probe):
    duplicates = jobs.by_hand(probe("check"), 3, ranks=[0, 1, 1])
    assert all("two processes were started as rank 1" in rank.error(2) for rank in duplicates)

    common = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    unlike = [jobs.start(probe("check", f"tensor={rank + 1}"), RANK=rank, **common) for rank in range(2)]
    assert all("tensor-parallel size of 2, but rank 0" in rank.error(2) for rank in unlike)

    with socket.create_server(("127.0.0.1", 0)) as server:
        common["MASTER_PORT"] = server.getsockname()[1]
        assert "in use; choose another with MASTER_PORT" in jobs.start(probe("check"), RANK=0, **common).error(1)


def test_nproc_uses_only_loopback_and_leaves_no_orphans(jobs, probe):
    job = at_work(jobs.start(probe("work", "nproc=2"), MASTER_ADDR="elsewhere.invalid", GLOO_SOCKET_IFNAME="nowhere0"))
    ranks = job.ranks()
    assert_only_loopback([job.process, *ranks])
    job.process.kill()
    until(lambda: all(map(is_gone, ranks)))


def test_a_job_that_is_suspended_as_a_whole_goes_on(jobs, probe):
    job = at_work(jobs.start(probe("work", "nproc=2", SILENCE)))
    everyone = [job.process, *job.ranks()]
    os.killpg(job.process.pid, signal.SIGTSTP)
    until(lambda: all(process.status() == "stopped" for process in everyone))
    jobs.start(["sleep", 4]).ends()
    os.killpg(job.process.pid, signal.SIGCONT)
    jobs.start(["sleep", 0.5]).ends()
    os.killpg(job.process.pid, signal.SIGTERM)
    assert job.ends(128 + signal.SIGTERM).stderr == ""


def test_torchrun_can_restart_a_script_that_runs_the_program_twice(jobs, probe):
    program = probe()[0]
    script = (
        f'{program} check && {program} check && if [ "$TORCHELASTIC_RESTART_COUNT" = 0 ]; then {program} fail who=0; fi'
    )
    (job,) = jobs.torchrun(["sh", "-c", script], 2, "--max-restarts", 1)
    assert job.ends().stdout.count("rank 0 of 2") == 5


@pytest.fixture(scope="module")
def task(build, tiny, tmp_path_factory):
    """task(command) returns the command's options, and its losses when run as one process."""
    folder = tmp_path_factory.mktemp("launch")

    @functools.cache
    def run(command):
        options = {"model": tiny("gpt2"), "lr": 3e-3, "precision": "fp32", "hidden_dropout": 0.1}
        if command == "train":
            options |= {"data": write_rows(folder / "rows.jsonl", make_rows(7)), "batch_size": 4, "max_steps": 20}
            options["schedule"] = "constant"  # So a run's first steps don't depend on its length.
            options["warmup_steps"] = 0
        else:
            from megatron_harness import random_documents, write_corpus

            options |= {"data_path": write_corpus(folder / "corpus", random_documents(150, 16)), "seq_length": 24}
            options |= {"micro_batch_size": 2, "global_batch_size": 4, "train_iters": 20, "eval_iters": 0}
        Graft(build, folder)(command, output=folder / command, **options)
        return options, losses(folder / command)

    return run


def losses(run):
    return [line["loss"] for line in read_metrics(run)]


def checkpoints(run):
    return sorted(int(path.parent.name.split("-")[1]) for path in run.glob("checkpoint-*/checkpoint.json"))


def has_steps(run, count):
    return lambda: (run / "metrics.jsonl").exists() and (run / "metrics.jsonl").read_text().count("\n") >= count


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("launcher", "counts", "command", "layout"),
    [
        ("torchrun", [2], "train", SHARDED),
        ("mpirun", [2], "pretrain", {}),
        ("pods", [2, 2], "pretrain", SHARDED),
        ("slurm_tasks", [2], "train", {}),
    ],
)
def test_every_launcher_trains_as_one_process_does(graft, jobs, tmp_path, task, launcher, counts, command, layout):
    options, alone = task(command)
    started = getattr(jobs, launcher)(graft.command(command, output=tmp_path / "run", **options | layout), *counts)
    first, *others = [job.ends() for job in started]
    assert losses(tmp_path / "run") == pytest.approx(alone, rel=1e-4)
    assert f"ranks:   {math.prod(counts)}:" in first.stderr
    assert first.stdout.count("Saved") == 1
    assert all(job.stdout + job.stderr == "" for job in others)


@pytest.mark.parametrize("launcher", ["nproc", "mpirun"])
def test_bad_input_is_one_message(graft, jobs, tmp_path, task, launcher):
    options = task("train")[0] | {"output": tmp_path / "run", "data": tmp_path / "missing.jsonl"}
    command = graft.command("train", **options)
    job = jobs.start([*command, "--nproc", 3]) if launcher == "nproc" else jobs.mpirun(command, 3)[0]
    assert job.ends(2).stderr.count("missing.jsonl") == 1
    assert not (tmp_path / "run").exists()


def test_a_rank_with_nothing_to_learn_takes_the_same_steps(graft, tmp_path, task):
    rows = make_rows(3)
    rows[1]["labels"] = [-100] * len(rows[1]["labels"])
    options = task("train")[0] | {"data": write_rows(tmp_path / "rows.jsonl", rows), "max_steps": None, "epochs": 3}
    options |= {"save_every": 1, "keep": 1}
    for size in (1, 2):  # With one row a step, one of the two ranks has no row.
        alone, together = tmp_path / f"alone-{size}", tmp_path / f"together-{size}"
        graft("train", output=alone, **options | {"batch_size": size})
        graft("train", output=together, nproc=2, **options | {"batch_size": size})
        assert losses(together) == pytest.approx(losses(alone), rel=1e-4)
        assert checkpoints(together) == [len(losses(alone))]


@pytest.mark.parametrize(("launcher", "lost"), [("nproc", 1), ("by_hand", 0)])
def test_a_killed_rank_is_named_and_a_restart_resumes(graft, jobs, tmp_path, task, launcher, lost):
    run = tmp_path / "run"
    options = task("train")[0] | {"output": run, "resume": True, "save_every": 3}
    endless = graft.command("train", **options | SHARDED | {"max_steps": 100_000})
    if launcher == "nproc":
        survivor = jobs.start([*endless, "--nproc", 2]).runs_until(has_steps(run, 7))
        ranks = survivor.ranks()
    else:
        started = jobs.by_hand(endless, 2)
        survivor, ranks = started[1 - lost].runs_until(has_steps(run, 7)), [job.process for job in started]
    ranks[lost].kill()
    assert survivor.error(1).startswith(f"error: rank {lost} was ")
    assert all(map(is_gone, ranks))

    saved = checkpoints(run)[-1]
    options["max_steps"] = saved + 5
    assert f"checkpoint-{saved}" in graft("train", nproc=2, **options | SHARDED).stderr
    graft("train", **options | {"output": tmp_path / "unbroken"})
    assert losses(run) == pytest.approx(losses(tmp_path / "unbroken"), rel=1e-4)


def test_sigterm_to_one_rank_checkpoints_all_at_one_step(graft, jobs, tmp_path, task):
    run = tmp_path / "run"
    options = task("train")[0] | {"output": run, "resume": True, "use_distributed_optimizer": True}
    ranks = jobs.by_hand(graft.command("train", **options | SHARDED | {"max_steps": 100_000}), 4)
    ranks[3].runs_until(has_steps(run, 2)).process.terminate()
    assert not any("error" in rank.ends(128 + signal.SIGTERM).stderr for rank in ranks)
    steps = len(losses(run))
    assert checkpoints(run) == [steps]

    # Each rank holds a shard of the weights and moments, so a rank that saved a different step would show here.
    options["max_steps"] = steps + 5
    assert f"checkpoint-{steps}" in graft("train", **options).stderr
    graft("train", **options | {"output": tmp_path / "unbroken"})
    assert losses(run) == pytest.approx(losses(tmp_path / "unbroken"), rel=1e-4)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_whole_job_counts_once(graft, jobs, tmp_path, task, stop):
    run = tmp_path / "run"
    job = jobs.start(graft.command("train", output=run, nproc=2, **task("train")[0] | {"max_steps": 100_000}))
    job.runs_until(has_steps(run, 1))
    assert_only_loopback([job.process, *job.ranks()])
    os.killpg(job.process.pid, stop)  # As a terminal sends Ctrl-C.
    assert "error" not in job.ends(128 + stop).stderr
    assert checkpoints(run) == [len(losses(run))]
