"""Tiny random models, rows of ids, and the same training written with transformers and PEFT."""

import copy
import ctypes
import importlib.util
import json
import random
import subprocess

import peft
import torch
import transformers
from safetensors.torch import load_file
from tiny_configs import FAMILIES, MULTIMODAL, SMALL_PROJECTORS, VOCABULARY

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
IDS = torch.randint(200, (100,), generator=torch.Generator().manual_seed(0)).tolist()


def dequantize_matrices_as_one_row():
    """Works around a fault in bitsandbytes 0.50. NF4's blocks run on from row to row, but its AVX-512 kernel, unlike
    its others, misreads the codes unless each row is whole blocks, and the tiny models' rows are not."""
    from bitsandbytes.cextension import lib

    def as_one_row(kernel):
        return lambda codes, scales, out, block, rows, columns: kernel(
            codes, scales, out, block, ctypes.c_longlong(1), ctypes.c_longlong(rows.value * columns.value)
        )

    for name in ["cdequantize_blockwise_cpu_nf4_fp32", "cdequantize_blockwise_cpu_fp4_fp32"]:
        setattr(lib, name, as_one_row(getattr(lib, name)))


if importlib.util.find_spec("bitsandbytes"):  # A machine for `make gpu-check` may lack it.
    dequantize_matrices_as_one_row()


class Graft:
    """Runs the program as a user would."""

    def __init__(self, build, scratch):
        self.program = build / "bin" / "graft"
        self.probe_program = build / "tests" / "bin" / "model_probe"
        self.scratch = scratch

    def command(self, name, **options):
        """Builds a command line. Small data would get many epochs, so training defaults to one unless `epochs=None`."""
        if name == "train" and not options.keys() & {"epochs", "max_steps", "config"}:
            options["epochs"] = 1
        return [str(self.program), name, *flags(options)]

    def __call__(self, name, status=0, **options):
        result = subprocess.run(self.command(name, **options), capture_output=True, text=True, stdin=subprocess.DEVNULL)
        assert result.returncode == status, result.stderr
        return result

    def json(self, name, **options):
        return json.loads(self(name, json=True, **options).stdout)

    def probe(self, ids, **options):
        output = self.scratch / "probe.safetensors"
        subprocess.run([self.probe_program, *flags({"ids": ids, "output": output, **options})], check=True)
        return {name: tensor.clone() for name, tensor in load_file(output).items()}


def flags(options):
    words = []
    for name, value in options.items():
        if value is not None and value is not False:
            values = [] if value is True else value if isinstance(value, list) else [value]
            words += ["--" + name.replace("_", "-"), *map(str, values)]
    return words


def model_class(family):
    return transformers.AutoModelForImageTextToText if family in MULTIMODAL else transformers.AutoModelForCausalLM


def family_of(folder):
    return json.loads((folder / "config.json").read_text())["model_type"]


def make_model(folder, family, dtype=torch.float32, shard_size="1GB", deviation=0.15, **settings):
    """Saves a tiny model with large weights, and random biases and gains. With the default initialisation, wrong
    mathematics barely moves the loss."""
    torch.manual_seed(0)
    common = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}
    if family in MULTIMODAL:
        text, vision = MULTIMODAL[family]
        values = {"text_config": common | text | settings, "vision_config": vision} | SMALL_PROJECTORS.get(family, {})
    else:
        values = common | FAMILIES[family] | settings
    model = model_class(family).from_config(transformers.AutoConfig.for_model(family, **copy.deepcopy(values)))
    for name, parameter in model.named_parameters():
        counts_from_one = family.startswith(("gemma2", "gemma3", "qwen3_5")) and "linear_attn" not in name
        counts_from_one |= family == "muse_glimmer" and "layernorm" in name
        is_gain = parameter.dim() == 1 and name.endswith(("weight", "scale", ".D")) and not counts_from_one
        torch.nn.init.normal_(parameter, mean=1 if is_gain else 0, std=deviation)
        # Gemma 4's scores have no scale but these gains. At 1, training magnifies fp32's rounding a thousandfold.
        if family.startswith("gemma4") and name.endswith("q_norm.weight"):
            parameter.data /= len(parameter) ** 0.5
        if name.endswith("A_log"):  # Some heads then remember a whole row, and some only a few tokens.
            parameter.data += torch.linspace(-5, 1, len(parameter))
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.6, 1.2)
        if name.endswith(("e_score_correction_bias", "expert_bias")):
            buffer.normal_(std=0.2)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def load_model(folder, nf4=False):
    options = {}
    if nf4:
        options["device_map"] = "cpu"
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.float32,
        )
    if "gemma2" in (folder / "config.json").read_text():  # The other attentions leave out the soft cap.
        options["attn_implementation"] = "eager"
    model = model_class(family_of(folder)).from_pretrained(folder, dtype=torch.float32, **options)
    if "mxfp4" in (folder / "config.json").read_text():  # transformers dequantises it to bf16, which is exact.
        model.float()
    # On some processors bitsandbytes would repack the weights for inference, in bf16.
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def grown(model, vocabulary):
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return model


def edit_config(model, change, name="config.json"):
    config = json.loads((model / name).read_text())
    change(config)
    (model / name).write_text(json.dumps(config))


def make_adapter(folder, model, deviation=0.05, vocabulary=None, **settings):
    """Saves a PEFT adapter whose trained tensors have all been moved from their initial values."""
    torch.manual_seed(1)
    targets = (
        r".*language_model.*(_proj(_\w+|ection)?|input_gate|\.w\d)" if family_of(model) in MULTIMODAL else "all-linear"
    )
    if family_of(model) in ("nemotron_h", "falcon_h1"):  # PEFT raises an error on Mamba's out_proj.
        targets = r".*\.(in|[qkvo]|gate|up|down)_proj"
    settings = {"r": 5, "lora_alpha": 12, "target_modules": targets, "task_type": "CAUSAL_LM"} | settings
    adapted = peft.get_peft_model(grown(load_model(model), vocabulary), peft.LoraConfig(**copy.deepcopy(settings)))
    for name, parameter in adapted.named_parameters():
        if parameter.requires_grad and "lora_A" not in name:
            parameter.data += torch.randn_like(parameter) * deviation
    adapted.save_pretrained(folder)
    return folder


def make_rows(count, seed=0):
    """Returns ragged rows that share their first six tokens, with answers from one token to the whole row."""
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        ids = [1, 5, 9, 13, 17, 21] + [rng.randrange(3, VOCABULARY) for _ in range(rng.randrange(2, 60))]
        start = rng.randrange(1, len(ids))
        labels = [-100] * start + ids[start:]
        rows.append({"input_ids": ids + [7], "labels": labels + [-100]})
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_metrics(run, key="loss"):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if key in line]


def result_of(run):
    """Returns a run's weights and metrics without timings, so that two identical runs compare equal."""
    (weights,) = run.glob("*.safetensors")
    return weights.read_bytes(), [line | {"seconds": None} for line in read_metrics(run, "step")]


def mean_loss(model, rows):
    """Returns transformers' own loss for the rows as one padded batch."""
    pad = torch.nn.utils.rnn.pad_sequence
    ids = pad([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    labels = pad([torch.tensor(row["labels"]) for row in rows], batch_first=True, padding_value=-100)
    mask = pad([torch.ones(len(row["input_ids"]), dtype=torch.long) for row in rows], batch_first=True)
    return model(input_ids=ids, labels=labels, attention_mask=mask, use_cache=False).loss


def train_reference(model, rows, steps, batch_size, lr, warmup_steps, weight_decay, clip_grad=1.0):
    """Trains with PyTorch, and returns each step's loss, gradient norm and learning rate."""
    trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    decays = {name: "magnitude" in name or (p.dim() > 1 and not name.endswith("bias")) for name, p in trained}
    decayed, others = ([p for name, p in trained if decays[name] == wanted] for wanted in (True, False))
    groups = [{"params": decayed, "weight_decay": weight_decay}, {"params": others, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, lr=lr)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, warmup_steps, steps)
    batches = [rows[first : first + batch_size] for first in range(0, len(rows), batch_size)]
    history = []
    model.train()
    for step in range(steps):
        loss = mean_loss(model, batches[step % len(batches)])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_([p for _, p in trained], clip_grad or float("inf"))
        history.append({"loss": loss.item(), "grad_norm": norm.item(), "lr": schedule.get_last_lr()[0]})
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return history


def logits_of(model, ids):
    with torch.no_grad():
        return model.eval()(torch.tensor([ids]), use_cache=False).logits[0]


def logit_error(graft, expected, ids=IDS, **options):
    return (graft.probe(ids, **options)["logits"] - logits_of(expected, ids)).abs().max()
