"""What is fetched into a job's volume before it trains."""

from dataclasses import dataclass, field, fields

DATASET_PATH = "/workspace/dataset"
MODEL_PATH = "/workspace/model"
OUTPUT_PATH = "/workspace/output"


def _other_formats() -> list[str]:
    return ["*.msgpack", "*.h5", "*.bin", "*.pt", "*.pth"]


@dataclass
class BaseInitializer:
    storage_uri: str

    def _variables(self) -> dict[str, str]:
        """Returns the initializer's variables: each field that is set, but for storage_uri, named in capitals."""
        given = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "storage_uri"}
        return {
            name.upper(): ",".join(value) if isinstance(value, list) else str(value)
            for name, value in given.items()
            if value is not None
        }

    def _credential_names(self) -> list[str]:
        """The variables that go in the job's Secret: those of the fields that are kept out of `repr`."""
        return [each.name.upper() for each in fields(self) if not each.repr]

    def _require_scheme(self, scheme: str) -> None:
        if not self.storage_uri.startswith(scheme):
            raise ValueError(f"{type(self).__name__}: storage_uri must start with {scheme}")


@dataclass
class HuggingFaceDatasetInitializer(BaseInitializer):
    ignore_patterns: list[str] | None = None
    access_token: str | None = field(default=None, repr=False)


@dataclass
class HuggingFaceModelInitializer(BaseInitializer):
    ignore_patterns: list[str] | None = field(default_factory=_other_formats)
    access_token: str | None = field(default=None, repr=False)


@dataclass
class _S3Initializer(BaseInitializer):
    ignore_patterns: list[str] | None = None
    endpoint: str | None = None
    access_key_id: str | None = field(default=None, repr=False)
    secret_access_key: str | None = field(default=None, repr=False)
    region: str | None = None
    role_arn: str | None = None

    def __post_init__(self) -> None:
        self._require_scheme("s3://")


@dataclass
class S3DatasetInitializer(_S3Initializer):
    pass


@dataclass
class S3ModelInitializer(_S3Initializer):
    ignore_patterns: list[str] | None = field(default_factory=_other_formats)


@dataclass
class DataCacheInitializer(BaseInitializer):
    """For Kubeflow's own data cache runtime. `graft fetch` doesn't read cache:// addresses."""

    metadata_loc: str
    num_data_nodes: int
    head_cpu: str | None = None
    head_mem: str | None = None
    worker_cpu: str | None = None
    worker_mem: str | None = None
    iam_role: str | None = None

    def __post_init__(self) -> None:
        self._require_scheme("cache://")
        if self.storage_uri.count("/") != 3 or self.num_data_nodes < 2:
            raise ValueError("DataCacheInitializer needs cache://SCHEMA/TABLE and at least two data nodes")

    def _variables(self) -> dict[str, str]:
        variables = super()._variables()
        variables["CLUSTER_SIZE"] = str(int(variables.pop("NUM_DATA_NODES")) + 1)  # The head node counts too.
        return variables


@dataclass
class Initializer:
    dataset: HuggingFaceDatasetInitializer | S3DatasetInitializer | DataCacheInitializer | None = None
    model: HuggingFaceModelInitializer | S3ModelInitializer | None = None
