"""Makes quantised GGUF files of Llama's shapes with llama.cpp, to train on and to serve."""

import sys
import tempfile
from pathlib import Path

import gguf
from contenders import GRAFT, output_of
from workloads import WORK, Workloads


def convert(source: Path, target: Path, kind: str) -> Path:
    if not target.exists():
        output_of(Path(sys.prefix) / "bin" / "llama-quantize", "--allow-requantize", source, target, kind)
    return target


def quantised(model: Path, kind: str = "Q4_K_M") -> Path:
    target = WORK / f"{model.name}-{kind}.gguf"
    if not target.exists():
        with tempfile.TemporaryDirectory(dir=WORK) as folder:
            output_of(GRAFT, "export", "--model", model, "--to", "gguf", "--merge", "--output", folder)
            convert(Path(folder) / "model.gguf", target, kind)
    return target


def llama_1b(loads: Workloads) -> tuple[Path, Path]:
    """Returns the file in Q4_K_M, and the same weights in bf16."""
    packed = quantised(loads.llama_1b())
    return packed, convert(packed, WORK / "llama-1b-dequantised.gguf", "BF16")


def llama_1b_to_serve(loads: Workloads, kind: str) -> tuple[Path, Path]:
    """Returns the file and an untrained adapter for it. llama-server needs a tokenizer, so it gets SmolLM2's."""
    folder = WORK / "llama-1b-with-tokenizer"
    folder.mkdir(exist_ok=True)
    for source in [*loads.llama_1b().iterdir(), *loads.model.glob("tokenizer*.json")]:
        if not (folder / source.name).exists():
            (folder / source.name).symlink_to(source)
    file = quantised(folder, kind)
    return file, loads.fresh_adapter(file, f"start-1b-{kind}")


def llama_8b(loads: Workloads) -> Path:
    """Llama-3.1-8B's shape. Q4_K_M gives half of the layers more bits, so two are quantised and repeated."""
    target = WORK / "llama-8b-Q4_K_M.gguf"
    if target.exists():
        return target
    shape: dict[str, object] = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
    shape |= {"num_hidden_layers": 2, "tie_word_embeddings": False}
    reader = gguf.GGUFReader(quantised(loads.random_model("llama-8b-two-layers", "llama", shape)))
    writer = gguf.GGUFWriter(target, "llama")
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, 32 if name == "llama.block_count" else field.contents(), *field.types)
    for tensor in reader.tensors:
        kind, layer, rest = [*tensor.name.split(".", 2), ""][:3]
        for name in [f"blk.{i}.{rest}" for i in range(int(layer), 32, 2)] if kind == "blk" else [tensor.name]:
            writer.add_tensor(name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
