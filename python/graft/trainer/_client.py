"""The SDK's TrainerClient, on the C++ client."""

import json
import os
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graft import _jobs
from graft.trainer._initializers import Initializer
from graft.trainer._request import AnyTrainer, Option, make_request
from graft.trainer._results import Event, Runtime, TrainerType, TrainJob, read_event, read_job, read_runtime
from graft.trainer._trainers import BaseTrainer, CustomTrainer, CustomTrainerContainer, RuntimeConfig

# The supervisor imports this same package, from wherever it was found, and nothing from the user's working folder.
_SUPERVISE = "import sys; sys.path.insert(0, sys.argv[1]); from graft import _jobs; _jobs.supervise()"


@dataclass
class KubernetesBackendConfig:
    namespace: str | None = None
    config_file: str | os.PathLike[str] | None = None
    context: str | None = None


@dataclass
class LocalProcessBackendConfig:
    cleanup_venv: bool = True
    """Whether a job's installed packages are deleted when it ends."""
    folder: str | os.PathLike[str] | None = None
    """Where jobs are kept. By default $GRAFT_JOBS, or ~/.local/state/graft/jobs."""


@dataclass
class TrainJobTemplate:
    """Reusable arguments for a job. Pass them as `client.train(**template)`."""

    trainer: AnyTrainer
    runtime: str | Runtime | None = None
    initializer: Initializer | None = None

    def keys(self) -> list[str]:
        return list(vars(self))

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]


def _print_packages() -> None:
    import shutil
    import subprocess
    import sys

    print(f"Python: {sys.version}", flush=True)
    subprocess.run([sys.executable, "-m", "pip", "list"], check=False)
    if shutil.which("nvidia-smi"):
        subprocess.run(["nvidia-smi"], check=False)


def _name_of(runtime: str | Runtime | None) -> str:
    return runtime.name if isinstance(runtime, Runtime) else runtime or ""


def _lines(log: _jobs.Log | None) -> Iterator[str]:
    rest = b""
    while log is not None and (piece := log.read()) is not None:
        *lines, rest = (rest + piece).split(b"\n")
        yield from (line.decode(errors="replace") for line in lines)
    if rest:
        yield rest.decode(errors="replace")


class TrainerClient:
    """With no `backend_config`, jobs go to the configured Kubernetes cluster, or with none to this machine.

    Bad input is a ValueError. A missing job or runtime, a taken name and a failure are RuntimeErrors.
    """

    def __init__(self, backend_config: KubernetesBackendConfig | LocalProcessBackendConfig | None = None) -> None:
        backend, cluster, local = "auto", KubernetesBackendConfig(), LocalProcessBackendConfig()
        if isinstance(backend_config, KubernetesBackendConfig):
            backend, cluster = "kubernetes", backend_config
        elif isinstance(backend_config, LocalProcessBackendConfig):
            backend, local = "local", backend_config
        elif backend_config is not None:
            raise ValueError(f"{type(backend_config).__name__} is not a back end's config of graft.trainer")
        self._client = _jobs.Client(
            backend,
            os.path.expanduser(cluster.config_file or ""),
            cluster.context or "",
            cluster.namespace or "",
            os.path.expanduser(local.folder or ""),
            [sys.executable, "-I", "-c", _SUPERVISE, str(Path(_jobs.__file__).parents[1])],
            os.path.dirname(sys.executable),
            not local.cleanup_venv,
        )

    def list_runtimes(self) -> list[Runtime]:
        return [read_runtime(summary) for summary in json.loads(self._client.runtimes())]

    def get_runtime(self, name: str) -> Runtime:
        return read_runtime(json.loads(self._client.runtime(name).summary()))

    def get_runtime_packages(self, runtime: Runtime) -> None:
        """Runs a short job that prints the runtime's Python version, packages and GPUs."""

        class Probe(BaseTrainer):
            supported_frameworks = (runtime.trainer.framework,)
            starts_workers = True  # One process is enough.

            def get_train_func(self) -> Callable[[], None]:
                return _print_packages

        if runtime.trainer.framework in ("torchtune", "graft"):
            raise ValueError(f"{runtime.name} runs a built-in trainer, and has no Python packages to list")
        name = self.train(runtime, trainer=Probe(num_nodes=1))
        try:
            self.wait_for_job_status(name)
            print("\n".join(self.get_job_logs(name)))
        finally:
            self.delete_job(name, force=True)

    def train(
        self,
        runtime: str | Runtime | None = None,
        initializer: Initializer | None = None,
        trainer: AnyTrainer | None = None,
        options: Sequence[Option] | None = None,
        runtime_config: RuntimeConfig | None = None,
        dry_run: bool = False,
    ) -> str:
        """Creates a job and returns its name. A `dry_run` checks it, creates nothing, and returns its YAML."""
        request = make_request(initializer, trainer, options or (), runtime_config or RuntimeConfig())
        name = _name_of(runtime)
        if not name and not request.trainer.frameworks:
            name = os.environ.get("DEFAULT_TRAINING_RUNTIME", "torch-distributed")
        found = self._client.runtime_for(request.trainer, name)
        chosen = read_runtime(json.loads(found.summary()))
        if isinstance(trainer, BaseTrainer):
            trainer.validate_runtime(chosen)
        is_builtin = chosen.trainer.trainer_type == TrainerType.BUILTIN_TRAINER
        if is_builtin and isinstance(trainer, CustomTrainer | CustomTrainerContainer):
            raise ValueError(f"{chosen.name} is for torchtune, and needs a BuiltinTrainer")
        return self._client.check(request, found) if dry_run else self._client.submit(request, found)

    def list_jobs(self, runtime: str | Runtime | None = None) -> list[TrainJob]:
        return [read_job(summary) for summary in json.loads(self._client.jobs(_name_of(runtime)))]

    def get_job(self, name: str) -> TrainJob:
        return read_job(json.loads(self._client.job(name)))

    def get_job_logs(self, name: str, step: str = "node-0", follow: bool | None = False) -> Iterator[str]:
        """Yields a step's lines so far. With `follow`, it waits for the step to start and goes on until it ends."""
        return _lines(self._client.log(name, step, bool(follow)))

    def get_job_events(self, name: str) -> list[Event]:
        return [read_event(summary) for summary in json.loads(self._client.events(name))]

    def wait_for_job_status(
        self,
        name: str,
        status: Collection[str] = frozenset({"Complete"}),
        timeout: float = 600,
        polling_interval: float = 2,
        callbacks: Sequence[Callable[[TrainJob], object]] | None = None,
    ) -> TrainJob:
        """Raises RuntimeError if the job fails and that wasn't awaited, and TimeoutError if the time runs out."""

        def on_poll(summary: str) -> None:
            for callback in callbacks or ():
                callback(read_job(json.loads(summary)))

        statuses = [status] if isinstance(status, str) else sorted(status)
        return read_job(json.loads(self._client.wait(name, statuses, timeout, polling_interval, on_poll, time.sleep)))

    def delete_job(self, name: str, force: bool = False) -> None:
        """Ends the job's processes, and deletes it with its logs and its /workspace.

        Without `force`, it raises ValueError and changes nothing if /workspace holds the job's result or checkpoints.
        """
        self._client.remove(name, force)
