"""The types of bindings.cpp. A returned `str` is JSON, except from `submit` (a name) and `check` (YAML)."""

from collections.abc import Callable

class Trainer:
    name: str
    frameworks: list[str]
    script: str
    command: list[str]
    starts_workers: bool
    framework_args: list[str]
    num_nodes: int | None
    num_proc_per_node: int | None
    resources_per_node: dict[str, str]
    image: str

class Request:
    name: str
    trainer: Trainer
    def set_variables(self, env: dict[str, str], /) -> None: ...
    def set_packages(self, packages: list[str], index_urls: list[str], quiet: bool, as_user: bool, /) -> None: ...
    def set_initializer(self, kind: str, uri: str, env: dict[str, str], settings: dict[str, str], /) -> None: ...
    def set_patch(self, json: str, /) -> None: ...

class Runtime:
    def summary(self) -> str: ...

class Log:
    def read(self) -> bytes | None: ...

class Client:
    def __init__(
        self,
        backend: str,
        config_file: str,
        context: str,
        namespace: str,
        folder: str,
        supervisor: list[str],
        programs: str,
        keep_packages: bool,
        /,
    ) -> None: ...
    def runtimes(self) -> str: ...
    def runtime(self, name: str, /) -> Runtime: ...
    def runtime_for(self, trainer: Trainer, name: str, /) -> Runtime: ...
    def check(self, request: Request, runtime: Runtime, /) -> str: ...
    def submit(self, request: Request, runtime: Runtime, /) -> str: ...
    def jobs(self, runtime: str, /) -> str: ...
    def job(self, name: str, /) -> str: ...
    def log(self, name: str, step: str, follow: bool, /) -> Log | None: ...
    def events(self, name: str, /) -> str: ...
    def wait(
        self,
        name: str,
        statuses: list[str],
        timeout: float,
        interval: float,
        on_poll: Callable[[str], None],
        sleep: Callable[[float], None],
        /,
    ) -> str: ...
    def remove(self, name: str, force: bool, /) -> None: ...

def supervise() -> None: ...
