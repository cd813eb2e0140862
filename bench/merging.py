"""How much of an adapter's gain in loss each default merged export keeps, as transformers and llama.cpp measure it.

Usage: python bench/merging.py TRAIN.jsonl TEST.jsonl, whose rows have a `prompt` and a `completion`.
"""

import base64
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from contenders import GRAFT, ROOT
from huggingface_hub import snapshot_download
from transformers.convert_slow_tokenizer import bytes_to_unicode
from workloads import MODEL

sys.path.append(str(ROOT / "tests" / "support"))
import llama_cpp_harness  # noqa: E402

Row = tuple[list[int], int]  # The token ids, and the index at which the answer starts.
# `tune` lays out a prompt with Llama 3's special tokens, so those names are given to tokens that SmolLM2 has.
LLAMA_TOKENS = {"begin_of_text": 0, "end_of_text": 0, "start_header_id": 1, "end_header_id": 3, "eot_id": 2}


def run(program: Path, *arguments: object) -> None:
    subprocess.run([program, *map(str, arguments)], check=True, stdout=sys.stderr)


def mean_loss(logits_of: Callable[[list[int]], Any], rows: list[Row]) -> float:
    losses = [
        torch.nn.functional.cross_entropy(
            logits_of(ids)[start - 1 : -1].float(), torch.tensor(ids[start:]), reduction="none"
        )
        for ids, start in rows
    ]
    return float(torch.cat(losses).mean())


def transformers_losses(rows: list[Row], base: Path, adapter: Path, merged: Path) -> list[float]:
    """Returns the losses of the base, the adapter and the export. The export is loaded with no options, so it runs in
    bf16. The other two run in fp32, since PEFT on a bf16 base itself rounds part of the update away, which would
    flatter the export."""

    def loss_of(model: Any) -> float:
        with torch.no_grad():
            return mean_loss(lambda ids: model(torch.tensor([ids])).logits[0], rows)

    load = transformers.AutoModelForCausalLM.from_pretrained
    exact = load(base, dtype=torch.float32)
    return [loss_of(exact), loss_of(peft.PeftModel.from_pretrained(exact, adapter)), loss_of(load(merged))]


def llama_cpp_loss(rows: list[Row], file: Path, adapter: Path | None = None) -> float:
    with llama_cpp_harness.Model(file) as model:
        return mean_loss(lambda ids: model.logits(ids, adapter, context=256), rows)


def report(name: str, base: float, adapter: float, merged: float) -> None:
    print(f"| {name} | {base:.4f} | {adapter:.4f} | {merged:.4f} | {(base - merged) / (base - adapter):.1%} |")


def export(source: Path, output: Path, *options: str) -> Path:
    """Exports twice, on one thread and on two, and checks that the bytes are the same."""
    again = output.with_suffix(".again")
    for threads, folder in enumerate((output, again), start=1):
        run(GRAFT, "export", source, "--output", folder, "--threads", threads, *options)
    assert all(file.read_bytes() == (again / file.name).read_bytes() for file in output.iterdir())
    return output


def measure_export(base: Path, train: Path, test: list[dict[str, str]], work: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    rows = []
    for row in test:
        chat = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        rows.append((prompt + tokenizer.encode(row["completion"]) + [tokenizer.eos_token_id], len(prompt)))
    adapter = work / "run"
    run(GRAFT, "train", "--model", base, "--data", train, "--epochs", 1, "--output", adapter)

    merged = export(adapter, work / "merged", "--to", "merged")
    report("`--to merged`, in transformers", *transformers_losses(rows, base, adapter, merged))

    plain = export(base, work / "base", "--to", "gguf") / "model.gguf"
    lora = export(adapter, work / "lora", "--to", "gguf") / "adapter.gguf"
    whole = export(adapter, work / "gguf", "--to", "gguf", "--merge") / "model.gguf"
    losses = llama_cpp_loss(rows, plain), llama_cpp_loss(rows, plain, lora), llama_cpp_loss(rows, whole)
    report("`--to gguf --merge`, in llama.cpp", *losses)


def write_llama_tokenizer(base: Path, folder: Path) -> list[str]:
    """Writes SmolLM2's vocabulary in Llama 3's format, and returns the overrides that name it."""
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    vocabulary = json.loads((base / "vocab.json").read_text())
    tokens = [bytes(map(byte_of.__getitem__, token)) for token in sorted(vocabulary, key=vocabulary.get)]
    missing = [bytes([byte]) for byte in range(256) if bytes([byte]) not in tokens]
    # That format needs a token for every byte, so the missing bytes replace the rarest tokens.
    tokens[len(tokens) - len(missing) :] = missing
    ranks, specials = folder / "tokenizer.model", folder / "special_tokens.json"
    ranks.write_text("".join(f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)))
    added = [{"id": number, "content": f"<|{name}|>"} for name, number in LLAMA_TOKENS.items()]
    specials.write_text(json.dumps({"added_tokens": added}))
    return [f"tokenizer.path={ranks}", f"tokenizer.special_tokens_path={specials}"]


def measure_tune(base: Path, train: Path, test: list[dict[str, str]], work: Path) -> None:
    encode = transformers.AutoTokenizer.from_pretrained(base).encode
    begin, _, start, end, stop = LLAMA_TOKENS.values()
    rows = []
    for row in test:
        prompt = [begin, start, *encode("user"), end, *encode("\n\n"), *encode(row["prompt"]), stop]
        prompt += [start, *encode("assistant"), end, *encode("\n\n")]
        rows.append(([*prompt, *encode(row["completion"]), stop], len(prompt)))
    overrides = [f"checkpointer.checkpoint_dir={base}", f"output_dir={work / 'tune'}", "device=cpu", "epochs=1"]
    overrides += ["dataset=torchtune.datasets.instruct_dataset", "dataset.source=json", f"dataset.data_files={train}"]
    overrides += ["dataset.column_map={input: prompt, output: completion}", *write_llama_tokenizer(base, work)]
    # Match the steps and the adapter that `graft train` has by default.
    overrides += ["batch_size=8", "gradient_accumulation_steps=1", "lr_scheduler.num_warmup_steps=1"]
    overrides += ["optimizer.lr=2e-4", "model.lora_rank=16", "model.lora_alpha=32"]
    recipe = ["lora_finetune_single_device", "--config", "llama3_2/1B_lora_single_device"]
    run(GRAFT.with_name("tune"), "run", *recipe, *overrides)

    epoch = work / "tune" / "epoch_0"
    adapter = next(epoch.rglob("adapter_config.json")).parent
    report("`tune`'s `epoch_0`, in transformers", *transformers_losses(rows, base, adapter, epoch))


def main() -> None:
    train, test = (Path(name).resolve() for name in sys.argv[1:])
    rows = [json.loads(line) for line in test.read_text().splitlines()]
    base = Path(snapshot_download(MODEL, allow_patterns=["*.json", "merges.txt", "model.safetensors"]))
    print("| Export | Base | Adapter | Export | Gain kept |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as work:
        measure_export(base, train, rows, Path(work))
        measure_tune(base, train, rows, Path(work))


if __name__ == "__main__":
    main()
