"""The specialised trainers. Each names the frameworks whose runtimes it fits, and says what a worker runs."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, Literal

from graft.trainer._initializers import DATASET_PATH, MODEL_PATH, OUTPUT_PATH
from graft.trainer._results import Runtime

Resources = Mapping[str, str | int | float]
Path = str | os.PathLike[str]


@dataclass
class PipConfig:
    index_urls: list[str] | None = field(default=None, repr=False)
    """The main index, then others. By default pip's own settings apply."""
    quiet: bool = True
    install_as_user: bool = False


@dataclass
class RuntimeConfig:
    """The packages and environment of a job. They override a trainer's own packages and variables."""

    packages: list[str] | None = None
    env: dict[str, str] | None = field(default=None, repr=False)
    """Variables. Their values go in the job's Secret."""
    pip_config: PipConfig | None = None
    secrets: dict[str, str] | None = field(default=None, repr=False)
    """More variables, which win over those of `env`."""


@dataclass(kw_only=True)
class BaseTrainer:
    """Subclass it, set `supported_frameworks`, and override `get_train_func` or `get_command`."""

    supported_frameworks: ClassVar[Sequence[str]] = ()
    """Values of a runtime's label trainer.kubeflow.org/framework, best first."""
    starts_workers: ClassVar[bool] = False
    """If so, no torchrun or mpirun goes before the command."""

    num_nodes: int | None = None
    resources_per_node: Resources | None = None
    image: str | None = None

    def get_train_func(self) -> Callable[..., Any] | None:
        return None

    def get_train_func_args(self) -> Mapping[str, Any] | None:
        return None

    def get_command(self) -> Sequence[Path] | None:
        return None

    def get_framework_args(self) -> Mapping[str, Any]:
        """Options for torchrun or mpirun, or else for the command: {"max-restarts": 3} is --max-restarts=3.

        True is a flag alone, None and False are left out, and a list repeats its flag.
        "num-proc-per-node" goes to the job instead.
        """
        return {}

    def get_num_nodes(self) -> int | None:
        return self.num_nodes

    def get_resources_per_node(self) -> Resources | None:
        return self.resources_per_node

    def get_image(self) -> str | None:
        return self.image

    def validate_runtime(self, runtime: Runtime) -> None:
        """Raises ValueError if the trainer can't use it. It is called before anything is created."""
        if runtime.trainer.framework not in self.supported_frameworks:
            raise ValueError(f"{type(self).__name__} can't use {runtime.name}, a {runtime.trainer.framework} runtime")


@dataclass
class _WorkerTrainer(BaseTrainer):
    func: Callable[..., Any] | None = None
    func_args: Mapping[str, Any] | None = None
    _: KW_ONLY
    command: Sequence[Path] | None = None
    """In place of `func`: what each worker runs."""

    def get_train_func(self) -> Callable[..., Any] | None:
        return self.func

    def get_train_func_args(self) -> Mapping[str, Any] | None:
        return self.func_args

    def get_command(self) -> Sequence[Path] | None:
        return self.command


@dataclass(kw_only=True)
class TorchTrainer(_WorkerTrainer):
    """Workers start under torchrun."""

    supported_frameworks = ("torch",)

    num_proc_per_node: int | None = None
    max_restarts: int | None = None
    monitor_interval: float | None = None

    def get_framework_args(self) -> Mapping[str, Any]:
        return {
            "num-proc-per-node": self.num_proc_per_node,
            "max-restarts": self.max_restarts,
            "monitor-interval": self.monitor_interval,
        }


@dataclass(kw_only=True)
class MPITrainer(_WorkerTrainer):
    """Workers start under Open MPI's mpirun. Kubeflow has no runtime labelled mpi, but its deepspeed one uses MPI."""

    supported_frameworks = ("mpi", "deepspeed", "mlx")

    num_proc_per_node: int | None = None

    def get_framework_args(self) -> Mapping[str, Any]:
        return {"num-proc-per-node": self.num_proc_per_node}


@dataclass
class JAXTrainer(_WorkerTrainer):
    """A worker on each node, with JAX_COORDINATOR_ADDRESS, JAX_NUM_PROCESSES and JAX_PROCESS_ID."""

    supported_frameworks = ("jax",)


@dataclass
class XGBoostTrainer(_WorkerTrainer):
    """A worker on each node, with the DMLC_* variables. The first worker must start the tracker."""

    supported_frameworks = ("xgboost",)


@dataclass(kw_only=True)
class GraftTrainer(BaseTrainer):
    """`graft train` or `graft pretrain`. By default it reads what the initializers have fetched."""

    supported_frameworks = ("graft",)
    starts_workers = True

    task: Literal["train", "pretrain"] = "train"
    model: Path | None = MODEL_PATH
    data: Path | Sequence[Path] = DATASET_PATH
    """For pretraining, --data-path: a corpus's prefix."""
    output: Path = OUTPUT_PATH
    options: Mapping[str, Any] = field(default_factory=dict)
    """The command's other options, as in its --config: {"method": "qlora", "lora_rank": 8}."""
    num_proc_per_node: int | None = None

    def get_command(self) -> Sequence[Path]:
        if self.task not in ("train", "pretrain"):
            raise ValueError(f"GraftTrainer: task is {self.task!r}, but must be 'train' or 'pretrain'")
        return ["graft", self.task]

    def get_framework_args(self) -> Mapping[str, Any]:
        own = {
            "model": self.model,
            "data" if self.task == "train" else "data-path": self.data,
            "output": self.output,
            "resume": self.output == OUTPUT_PATH,  # In the job's own volume, a run can only be that of a restarted pod.
            "num-proc-per-node": self.num_proc_per_node,
        }
        return own | {name.replace("_", "-"): value for name, value in self.options.items()}


@dataclass
class CustomTrainer:
    """The SDK's trainer for a function. With no runtime named, it takes torch-distributed."""

    func: Callable[..., Any]
    func_args: Mapping[str, Any] | None = None
    image: str | None = None
    packages_to_install: list[str] | None = None
    pip_index_urls: list[str] | None = field(default=None, repr=False)
    num_nodes: int | None = None
    resources_per_node: Resources | None = None
    env: dict[str, str] | None = None


@dataclass
class CustomTrainerContainer:
    """The SDK's trainer for an image."""

    image: str
    num_nodes: int | None = None
    resources_per_node: Resources | None = None
    env: dict[str, str] | None = None
