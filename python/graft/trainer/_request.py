"""Converts the arguments of `train` to the C++ client's request."""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from graft import _jobs
from graft.trainer._initializers import Initializer
from graft.trainer._script import script_of
from graft.trainer._torchtune import BuiltinTrainer, overrides_of
from graft.trainer._trainers import BaseTrainer, CustomTrainer, CustomTrainerContainer, PipConfig, RuntimeConfig

AnyTrainer = BaseTrainer | BuiltinTrainer | CustomTrainer | CustomTrainerContainer
Option = Callable[[dict[str, Any]], None]


def _words(items: Iterable[object] | None, what: str) -> list[str]:
    if isinstance(items, str | os.PathLike):
        raise ValueError(f"{what} must be a list, with one item for each word")
    return [str(item) for item in items or ()]


def _pairs(given: Mapping[str, object] | None) -> dict[str, str]:
    for name, value in (given or {}).items():
        if value is None:
            raise ValueError(f"{name} is None; give it a value, or leave it out")
    return {name: str(value) for name, value in (given or {}).items()}


def _flags(arguments: Mapping[str, Any]) -> list[str]:
    words = []
    for name, value in arguments.items():
        if value is True:
            words.append(f"--{name}")
        elif value is not None and value is not False:
            words += [f"--{name}={item}" for item in (value if isinstance(value, list | tuple) else [value])]
    return words


def _describe_specialised(trainer: BaseTrainer, described: _jobs.Trainer) -> None:
    described.frameworks = _words(trainer.supported_frameworks, "supported_frameworks")
    if not described.frameworks:
        raise ValueError(f"{described.name} must name its supported_frameworks")
    if func := trainer.get_train_func():
        described.script = script_of(func, trainer.get_train_func_args())
    described.command = _words(trainer.get_command(), "command")
    if not described.script and not described.command:
        raise ValueError(f"{described.name} needs a function or a command")
    described.starts_workers = trainer.starts_workers
    arguments = dict(trainer.get_framework_args())
    described.num_proc_per_node = arguments.pop("num-proc-per-node", None)
    described.framework_args = _flags(arguments)
    described.num_nodes = trainer.get_num_nodes()
    described.resources_per_node = _pairs(trainer.get_resources_per_node())
    described.image = trainer.get_image() or ""


def _describe(trainer: AnyTrainer, initializer: Initializer | None) -> _jobs.Trainer:
    described = _jobs.Trainer()
    described.name = type(trainer).__name__
    if isinstance(trainer, BaseTrainer):
        _describe_specialised(trainer, described)
    elif isinstance(trainer, BuiltinTrainer):
        described.frameworks = ["torchtune"]
        described.command = ["tune", "run", *overrides_of(trainer.config, initializer)]
        described.num_nodes = trainer.config.num_nodes
        described.resources_per_node = _pairs(trainer.config.resources_per_node)
    elif isinstance(trainer, CustomTrainer | CustomTrainerContainer):
        if isinstance(trainer, CustomTrainer):
            described.script = script_of(trainer.func, trainer.func_args)
        described.num_nodes = trainer.num_nodes
        described.resources_per_node = _pairs(trainer.resources_per_node)
        described.image = trainer.image or ""
    else:
        raise ValueError(f"{described.name} is not a trainer of graft.trainer")
    return described


def _configure(request: _jobs.Request, trainer: AnyTrainer | None, config: RuntimeConfig) -> None:
    env, packages, pip = config.env or {}, config.packages, config.pip_config
    if isinstance(trainer, CustomTrainer | CustomTrainerContainer):
        env = (trainer.env or {}) | env
    if isinstance(trainer, CustomTrainer):
        packages = trainer.packages_to_install if packages is None else packages
        pip = pip or PipConfig(trainer.pip_index_urls)
    pip = pip or PipConfig()
    request.set_variables(_pairs(env) | _pairs(config.secrets))
    urls = _words(pip.index_urls, "index_urls")
    request.set_packages(_words(packages, "packages"), urls, pip.quiet, pip.install_as_user)


def make_request(
    initializer: Initializer | None, trainer: AnyTrainer | None, options: Sequence[Option], config: RuntimeConfig
) -> _jobs.Request:
    request = _jobs.Request()
    if trainer is not None:
        request.trainer = _describe(trainer, initializer)
    _configure(request, trainer, config)
    for kind, source in vars(initializer or Initializer()).items():
        if source is not None:
            settings = source._variables()
            credentials = {name: settings.pop(name) for name in source._credential_names() if name in settings}
            request.set_initializer(kind, source.storage_uri, credentials, settings)

    patch: dict[str, Any] = {}
    for option in options:
        option(patch)
    if "trainer" in patch.get("spec", {}) and not isinstance(trainer, CustomTrainerContainer | None):
        raise ValueError("TrainerCommand and TrainerArgs need a CustomTrainerContainer or no trainer")
    request.name = patch.get("metadata", {}).pop("name", "")
    request.set_patch(json.dumps(patch))
    return request
