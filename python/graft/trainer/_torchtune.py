"""The SDK's BuiltinTrainer: settings that become the overrides of `tune run`."""

import json
import re
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from graft.trainer._initializers import DATASET_PATH, HuggingFaceDatasetInitializer, Initializer, S3DatasetInitializer
from graft.trainer._trainers import Resources


class Loss(Enum):
    CEWithChunkedOutputLoss = "torchtune.modules.loss.CEWithChunkedOutputLoss"


class DataType(Enum):
    BF16 = "bf16"
    FP32 = "fp32"


class DataFormat(Enum):
    JSON = "json"
    CSV = "csv"
    PARQUET = "parquet"
    ARROW = "arrow"
    TEXT = "text"
    XML = "xml"


@dataclass
class TorchTuneInstructDataset:
    source: DataFormat | None = None
    split: str | None = None
    train_on_input: bool | None = None
    new_system_prompt: str | None = None
    column_map: dict[str, str] | None = None


@dataclass
class LoraConfig:
    apply_lora_to_mlp: bool | None = None
    apply_lora_to_output: bool | None = None
    lora_attn_modules: list[str] = field(default_factory=lambda: ["q_proj", "v_proj", "output_proj"])
    lora_rank: int | None = None
    lora_alpha: int | None = None
    lora_dropout: float | None = None
    quantize_base: bool | None = None
    use_dora: bool | None = None


@dataclass
class TorchTuneConfig:
    dtype: DataType | None = None
    batch_size: int | None = None
    epochs: int | None = None
    loss: Loss | None = None
    num_nodes: int | None = None
    peft_config: LoraConfig | None = None
    dataset_preprocess_config: TorchTuneInstructDataset | None = None
    resources_per_node: Resources | None = None


@dataclass
class BuiltinTrainer:
    config: TorchTuneConfig


def _data_location(initializer: Initializer | None) -> dict[str, Any]:
    dataset = initializer.dataset if initializer else None
    if isinstance(dataset, S3DatasetInitializer):  # The SDK gives no location here, so its recipe can't find the data.
        return {"dataset.data_dir": DATASET_PATH}
    if not isinstance(dataset, HuggingFaceDatasetInitializer):
        return {}
    path = "/".join(dataset.storage_uri.removeprefix("hf://").strip("/").split("/")[2:])
    return {"dataset.data_files" if "." in path else "dataset.data_dir": f"{DATASET_PATH}/{path or '.'}"}


def _as_text(text: str | None) -> str | None:
    """Quotes and escapes text. Unquoted, "Note: be brief" would be a YAML mapping, and ${key} would be filled in."""
    if not text:
        return None
    return json.dumps(re.sub(r"(\\*)\$\{", r"\1\1\\${", text), ensure_ascii=False)


def overrides_of(config: TorchTuneConfig, initializer: Initializer | None) -> list[str]:
    """Returns the key=value overrides of `tune run`, in the same order as the SDK."""
    values = {name: getattr(config, name) for name in ("dtype", "batch_size", "epochs", "loss")}
    values |= _data_location(initializer)
    if lora := config.peft_config:
        if not lora.lora_attn_modules:
            raise ValueError("LoraConfig: with no lora_attn_modules, Kubeflow would train the whole model; name one")
        values |= {f"model.{name}": value for name, value in vars(lora).items() if name != "lora_attn_modules"}
        values["model.lora_attn_modules"] = f"[{','.join(lora.lora_attn_modules)}]"
    if dataset := config.dataset_preprocess_config:
        values["dataset"] = "torchtune.datasets.instruct_dataset"
        values |= {f"dataset.{name}": value for name, value in vars(dataset).items()}
        values["dataset.new_system_prompt"] = _as_text(dataset.new_system_prompt)
    return [
        f"{key}={value.value if isinstance(value, Enum) else value}"
        for key, value in values.items()
        if value is not None
    ]
