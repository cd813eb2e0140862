"""Starting ranks and losing them: first with a probe that only runs collectives, then with real training."""

import os
import signal
import socket
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "parallel"))
from ranks import Jobs, free_port, is_gone, until  # noqa: E402

SILENCE = "silence=3"  # Seconds, in place of 15.


@pytest.fixture
def jobs(tmp_path):
    with Jobs(tmp_path) as started:
        yield started


@pytest.fixture
def probe(build):
    return lambda *words: [build / "tests" / "bin" / "ranks_probe", *words]


def at_work(job):
    return job.runs_until(lambda: job.stdout)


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
    twins = jobs.by_hand(probe("check"), 3, ranks=[0, 1, 1])
    assert all("two processes were started as rank 1" in rank.error(2) for rank in twins)

    common = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    unlike = [jobs.start(probe("check", f"tensor={rank + 1}"), RANK=rank, **common) for rank in range(2)]
    assert all("tensor-parallel size of 2, but rank 0" in rank.error(2) for rank in unlike)

    with socket.create_server(("127.0.0.1", 0)) as server:
        common["MASTER_PORT"] = server.getsockname()[1]
        assert "in use; choose another with MASTER_PORT" in jobs.start(probe("check"), RANK=0, **common).error(1)


def test_nproc_uses_only_loopback_and_leaves_no_orphans(jobs, probe):
    job = at_work(jobs.start(probe("work", "nproc=2"), MASTER_ADDR="elsewhere.invalid", GLOO_SOCKET_IFNAME="eth0"))
    ranks = job.ranks()
    sockets = [one for process in [job.process, *ranks] for one in process.net_connections("inet")]
    assert {end.ip for one in sockets for end in (one.laddr, one.raddr) if end} == {"127.0.0.1"}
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
