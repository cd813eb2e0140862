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

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 211
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 24,
}


LLAMA_SHAPE = {"hidden_size": 64, "intermediate_size": 104, "num_hidden_layers": 2, "num_attention_heads": 8}
LLAMA_SHAPE |= {"num_key_value_heads": 2, "max_position_embeddings": 128, "rms_norm_eps": 1e-3, "pad_token_id": None}
GPT_SHAPE = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 128, "layer_norm_epsilon": 1e-3}
GPT_SHAPE |= {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
GEMMA_SHAPE = LLAMA_SHAPE | {"head_dim": 12, "query_pre_attn_scalar": 20, "sliding_window": 17}
MIXED_LAYERS = ["sliding_attention", "full_attention"]
GROWING_QUERIES = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 32}
GROWING_QUERIES |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5}
DELTA_SHAPE = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 16}
DELTA_SHAPE |= {"linear_value_head_dim": 16, "layer_types": ["linear_attention", "full_attention"], "head_dim": 24}
GEMMA4_SHAPE = LLAMA_SHAPE | {"head_dim": 8, "global_head_dim": 16, "sliding_window": 17, "pad_token_id": 0}
GEMMA4_SHAPE |= {"layer_types": MIXED_LAYERS}
# As in E2B: per-layer inputs, and blocks that borrow their keys and values.
SMALL_GEMMA4 = GEMMA4_SHAPE | {"num_hidden_layers": 5, "layer_types": [*MIXED_LAYERS * 2, "full_attention"]}
SMALL_GEMMA4 |= {"num_kv_shared_layers": 3, "use_double_wide_mlp": True, "final_logit_softcapping": 3.0}
SMALL_GEMMA4 |= {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCABULARY}
# As in 12B and 31B.
LARGE_GEMMA4 = GEMMA4_SHAPE | {"attention_k_eq_v": True, "num_key_value_heads": 4, "num_global_key_value_heads": 2}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "router_aux_loss_coef": 0.5}


def three_axes(*sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": list(sections)}}


# Each family's config turns on what sets it apart, at sizes (such as windows) that short rows are affected by.
FAMILIES = {
    "llama": LLAMA_SHAPE | {"head_dim": 12, "rope_parameters": LLAMA3},
    "mistral": LLAMA_SHAPE | {"head_dim": 12, "sliding_window": 17},
    "mixtral": LLAMA_SHAPE | {"num_local_experts": 4, "router_aux_loss_coef": 0.5},
    "granite": LLAMA_SHAPE
    | {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.6, "logits_scaling": 2.0},
    "gpt_bigcode": GPT_SHAPE,
    "gpt2": GPT_SHAPE,
    "qwen2": LLAMA_SHAPE | {"use_sliding_window": True, "sliding_window": 17, "max_window_layers": 1},
    "qwen3": LLAMA_SHAPE | {"head_dim": 12, "tie_word_embeddings": True},
    "gemma2": GEMMA_SHAPE | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA_SHAPE | {"layer_types": MIXED_LAYERS},
    "phi3": LLAMA_SHAPE | {"sliding_window": 17, "partial_rotary_factor": 0.75},
    "ministral3": LLAMA_SHAPE | {"head_dim": 12, "rope_parameters": GROWING_QUERIES},
    "qwen3_5_text": LLAMA_SHAPE | DELTA_SHAPE | three_axes(1, 1, 1),
    "qwen3_moe": LLAMA_SHAPE | EXPERTS | {"head_dim": 12, "norm_topk_prob": True},
    "qwen3_5_moe_text": LLAMA_SHAPE
    | DELTA_SHAPE
    | three_axes(1, 1, 1)
    | EXPERTS
    | {"shared_expert_intermediate_size": 40},
    "gemma4_text": SMALL_GEMMA4,
    "lfm2": LLAMA_SHAPE | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8, "norm_eps": 1e-3},
    "smollm3": LLAMA_SHAPE | {"num_hidden_layers": 4},
}
VIT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
QWEN_VIT = {"depth": 1, "hidden_size": 16, "num_heads": 2, "patch_size": 2}
QWEN3_VIT = QWEN_VIT | {"intermediate_size": 16, "out_hidden_size": 64, "num_position_embeddings": 4}
# llama.cpp 9222 never reads this family's epsilon, and takes it for 0.
QWEN2_VL = LLAMA_SHAPE | three_axes(2, 1, 1) | {"rms_norm_eps": 1e-9}
# The text model's settings, and the vision tower's.
MULTIMODAL = {
    "gemma3": (FAMILIES["gemma3_text"], VIT | {"patch_size": 14}),
    "mistral3": (FAMILIES["ministral3"] | {"model_type": "ministral3"}, VIT | {"patch_size": 14, "head_dim": 8}),
    "qwen2_vl": (QWEN2_VL, QWEN_VIT | {"embed_dim": 16}),
    "qwen2_5_vl": (QWEN2_VL, QWEN_VIT | {"intermediate_size": 16, "out_hidden_size": 64}),
    "qwen3_vl": (LLAMA_SHAPE | {"head_dim": 12} | three_axes(2, 2, 2), QWEN3_VIT | {"deepstack_visual_indexes": [0]}),
    "qwen3_5": (FAMILIES["qwen3_5_text"], QWEN3_VIT),
    "qwen3_5_moe": (FAMILIES["qwen3_5_moe_text"], QWEN3_VIT),
    "gemma4": (SMALL_GEMMA4, VIT | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}),
    "gemma4_unified": (
        LARGE_GEMMA4,
        {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16},
    ),
}
MIXTURES = ["mixtral", "qwen3_moe", "qwen3_5_moe_text"]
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
        values = {"text_config": common | text | settings, "vision_config": vision}
    else:
        values = common | FAMILIES[family] | settings
    model = model_class(family).from_config(transformers.AutoConfig.for_model(family, **copy.deepcopy(values)))
    for name, parameter in model.named_parameters():
        counts_from_one = family.startswith(("gemma2", "gemma3", "qwen3_5")) and "linear_attn" not in name
        is_gain = parameter.dim() == 1 and name.endswith("weight") and not counts_from_one
        torch.nn.init.normal_(parameter, mean=1 if is_gain else 0, std=deviation)
        # Gemma 4's scores have no scale but these gains. At 1, training magnifies fp32's rounding a thousandfold.
        if family.startswith("gemma4") and name.endswith("q_norm.weight"):
            parameter.data /= len(parameter) ** 0.5
        if name.endswith("A_log"):  # Some heads then remember a whole row, and some only a few tokens.
            parameter.data += torch.linspace(-5, 1, len(parameter))
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.6, 1.2)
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
    targets = r".*language_model.*(_proj(_\w+|ection)?|input_gate)" if family_of(model) in MULTIMODAL else "all-linear"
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
    decayed = [p for name, p in trained if p.dim() > 1 or "magnitude" in name]
    others = [p for name, p in trained if p.dim() == 1 and "magnitude" not in name]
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
