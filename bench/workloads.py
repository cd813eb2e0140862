"""Makes the benchmark's rows and models, in the build folder."""

import json
import sys
from dataclasses import replace
from pathlib import Path

from contenders import GRAFT, ROOT, Workload, output_of
from huggingface_hub import snapshot_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORK = ROOT / "build" / "bench" / "work"


class Workloads:
    def __init__(self, gsm8k: Path) -> None:
        if not (gsm8k / "train.jsonl").exists():
            sys.exit(
                f"{gsm8k}/train.jsonl is missing. Get it and test.jsonl from github.com/openai/grade-school-math, "
                "and pass BENCH='--gsm8k FOLDER'."
            )
        WORK.mkdir(parents=True, exist_ok=True)
        self.gsm8k = gsm8k
        self.model = Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
        self.rows = output_of(
            GRAFT, "data", "--model", self.model, "--data", gsm8k / "train.jsonl", "--json"
        ).splitlines()
        self.adapter = self.fresh_adapter(self.model, "start")

    def fresh_adapter(self, model: Path, name: str) -> Path:
        """Makes an untrained adapter, by training one step at a learning rate of 0."""
        folder = WORK / name
        if not (folder / "adapter_config.json").exists():
            flags = ["--data", self.write("start", self.rows[:1]), "--lr", 0, "--max-steps", 1]
            output_of(GRAFT, "train", "--model", model, "--output", folder, *flags)
        return folder

    def write(self, name: str, lines: list[str]) -> Path:
        path = WORK / f"{name}.jsonl"
        path.write_text("\n".join(lines) + "\n")
        return path

    def standard(self, steps: int, batch_size: int = 8) -> Workload:
        return Workload(
            self.model, self.write("standard", self.rows[: steps * batch_size]), steps, batch_size, self.adapter
        )

    def dense(self, length: int, steps: int, batch_size: int) -> Workload:
        """Rows of one length with every token trained, cut from GSM8K's rows laid end to end."""
        ids = [token for line in self.rows[:500] for token in json.loads(line)["input_ids"]]
        rows = [ids[i * length : (i + 1) * length] for i in range(steps * batch_size)]
        data = self.write("dense", [json.dumps({"input_ids": row, "labels": [-100, *row[1:]]}) for row in rows])
        return Workload(self.model, data, steps, batch_size, self.adapter)

    def random_model(self, name: str, family: str, shape: dict[str, object]) -> Path:
        folder = WORK / name
        if not (folder / "model.safetensors").exists():
            import torch
            import transformers

            config = transformers.AutoConfig.for_model(family, **{"tie_word_embeddings": True} | shape)
            transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        return folder

    def llama_1b(self) -> Path:
        """Llama-3.2-1B's shape, with random weights."""
        shape: dict[str, object] = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192}
        shape |= {"num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8}
        return self.random_model("llama-1b", "llama", shape)

    def on_qwen3_5(self, work: Workload) -> Workload:
        """The same rows on the shape of Qwen3.5-0.8B's text model, with random weights."""
        shape: dict[str, object] = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24}
        shape |= {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
        model = self.random_model("qwen3.5-0.8b", "qwen3_5_text", shape)
        return replace(work, model=model, adapter=self.fresh_adapter(model, "start-qwen3.5"))

    def on_lfm2(self, work: Workload) -> Workload:
        """The same rows on the shape of LFM2-350M, with random weights."""
        shape: dict[str, object] = {"hidden_size": 1024, "intermediate_size": 6656, "num_hidden_layers": 16}
        shape |= {"num_attention_heads": 16, "full_attn_idxs": [2, 5, 8, 10, 12, 14]}
        model = self.random_model("lfm2-350m", "lfm2", shape)
        return replace(work, model=model, adapter=self.fresh_adapter(model, "start-lfm2"))

    def on_experts(self, work: Workload) -> Workload:
        """The same rows on the shape of Qwen3-30B-A3B, cut to two of its 48 layers, with random weights."""
        shape: dict[str, object] = {"num_hidden_layers": 2, "head_dim": 128, "norm_topk_prob": True}
        model = self.random_model("qwen3-moe", "qwen3_moe", shape)
        return replace(work, model=model, adapter=self.fresh_adapter(model, "start-qwen3-moe"))

    def standard_1b(self, steps: int) -> Workload:
        model = self.llama_1b()
        return replace(self.standard(steps, batch_size=4), model=model, adapter=self.fresh_adapter(model, "start-1b"))

    def texts(self) -> list[str]:
        lines = (self.gsm8k / "train.jsonl").read_text().splitlines()
        return [text for line in lines for text in json.loads(line).values()]
