"""Starts ranks on this machine's loopback, as the launchers do, and cleans up after them."""

import contextlib
import os
import socket
import subprocess
import time

import psutil

LIMIT = 120  # Seconds. Only a hang reaches it.
LAUNCHERS = ("RANK", "WORLD_SIZE", "LOCAL_", "MASTER_", "PET_", "OMPI_", "PMI", "MPI_", "SLURM_", "GLOO_")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def until(condition):
    deadline = time.monotonic() + LIMIT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


class Job:
    """A process, with its output in files."""

    def __init__(self, command, variables, prefix):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(LAUNCHERS)}
        # Otherwise c10d would do a reverse DNS lookup of the loopback address.
        inherited["RES_OPTIONS"] = "attempts:0"
        self.files = prefix.with_suffix(".out"), prefix.with_suffix(".err")
        self.descendants = []
        with self.files[0].open("w") as stdout, self.files[1].open("w") as stderr:
            self.process = psutil.Popen(
                list(map(str, command)),
                env=inherited | {name: str(value) for name, value in variables.items()},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                process_group=0,
            )

    @property
    def stdout(self):
        return self.files[0].read_text()

    @property
    def stderr(self):
        return self.files[1].read_text()

    def ranks(self):
        """Returns the processes that this one has started, in the order of their ranks."""
        self.descendants = self.process.children(recursive=True)
        return sorted(self.descendants, key=lambda process: int(process.environ()["RANK"]))

    def runs_until(self, condition):
        until(lambda: condition() or is_gone(self.process))
        assert not is_gone(self.process), self.stderr
        return self

    def ends(self, status=0):
        assert self.process.wait(LIMIT) == status, self.stderr
        return self

    def error(self, status):
        """Waits for this status, and returns the one error message, which must be the last line of standard error."""
        *others, last = self.ends(status).stderr.splitlines()
        assert last.startswith("error: "), self.stderr
        assert not any(word in line for line in others for word in ("error", "c10d", "gloo", "frame #")), self.stderr
        return last

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.descendants += [*self.process.children(recursive=True), self.process]
        for process in self.descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()


class Jobs(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.started = 0

    def start(self, command, **variables):
        self.started += 1
        job = Job(command, variables, self.folder / f"job-{self.started}")
        self.callback(job.kill)
        return job

    def by_hand(self, command, size, ranks=None):
        """Starts ranks without a launcher, so that only the ranks themselves can stop each other."""
        common = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        return [self.start(command, RANK=rank, **common) for rank in ranks or range(size)]

    def pods(self, command, nodes, ranks_each):
        common = {"PET_NNODES": nodes, "PET_NPROC_PER_NODE": ranks_each}
        common |= {"PET_MASTER_ADDR": "localhost", "PET_MASTER_PORT": free_port()}
        return [self.start(command, PET_NODE_RANK=node, **common) for node in range(nodes)]

    def slurm_tasks(self, command, size):
        """Starts ranks with the variables that srun's manual lists. The real srun needs a cluster."""
        common = {"SLURM_JOB_ID": os.getpid(), "SLURM_STEP_ID": self.started, "SLURM_NODEID": 0}
        common |= dict.fromkeys(["SLURM_NTASKS", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"], size)
        common["SLURM_STEP_NODELIST"] = "localhost"
        return [self.start(command, SLURM_PROCID=rank, SLURM_LOCALID=rank, **common) for rank in range(size)]

    def torchrun(self, command, size, *options):
        address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
        return [self.start(["torchrun", "--nproc-per-node", size, *address, *options, "--no-python", *command])]

    def mpirun(self, command, size):
        options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
        return [self.start(["mpirun", "-np", size, *options, *command])]
