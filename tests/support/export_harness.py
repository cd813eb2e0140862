"""Helpers for the export tests: running an export, a tiny chat model, and a model of how vLLM applies an adapter."""

import json
import math

import tokenizers
import torch
import transformers
from harness import IDS, grown, load_model, logits_of, make_model, write_rows
from safetensors.torch import load_file

TOKENS = 258  # Every byte, the end of a text and the end of a turn.
END_OF_TEXT, END_OF_TURN = 256, 257
BASE_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
BASE_TEMPLATE += "{% if add_generation_prompt %}assistant: {% endif %}"
CUSTOM_TEMPLATE = "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}<end>{% endfor %}"
CUSTOM_TEMPLATE += "{% if add_generation_prompt %}[a]{% endif %}"


def export(graft, source, to, name="export", **options):
    """Runs an export. Returns the output folder and the command's JSON report."""
    output = graft.scratch / name
    return output, graft.json("export", adapter=source, to=to, output=output, **options)


def contents(folder):
    """Maps every path in the folder, hidden or not, to its bytes."""
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def refusal(graft, source, to, status=2, **options):
    """Runs an export that must fail without changing any file, and returns its message."""
    before = contents(graft.scratch)
    output = None if options.get("in_place") else graft.scratch / "refused" / "export"
    result = graft("export", status=status, adapter=source, to=to, **{"output": output} | options)
    assert contents(graft.scratch) == before
    return result.stderr


def error_between(model, expected, ids=IDS):
    return (logits_of(model, ids) - logits_of(expected, ids)).abs().max().item()


def make_chat_model(folder, family="llama", rows=TOKENS, **settings):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>", "<end>"])
    options = {"tokenizer_object": tokenizer, "eos_token": "</s>", "chat_template": BASE_TEMPLATE}
    transformers.PreTrainedTokenizerFast(**options).save_pretrained(folder)
    return make_model(folder, family, vocab_size=rows, eos_token_id=END_OF_TEXT, **settings)


def teach(graft, model, answers, name="run", **options):
    rows = [{"prompt": prompt, "completion": answer} for prompt, answer in answers.items()]
    data = write_rows(graft.scratch / "answers.jsonl", rows)
    graft("train", model=model, data=data, output=graft.scratch / name, **{"max_steps": 80, "lr": 0.01} | options)
    return graft.scratch / name


def prompt_ids(folder, prompt):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)["input_ids"]


def reply(model, folder, prompt):
    """Generates with transformers, by the folder's tokenizer, template and stop tokens. The stop token is included."""
    ids = torch.tensor([prompt_ids(folder, prompt)])
    settings = transformers.GenerationConfig.from_pretrained(folder)
    settings.max_new_tokens = 24
    tokens = model.eval().generate(input_ids=ids, attention_mask=torch.ones_like(ids), generation_config=settings)
    return transformers.AutoTokenizer.from_pretrained(folder).decode(tokens[0, ids.shape[1] :])


def read_like_vllm(folder):
    """Returns each module's `a`, `b` (scaled), `bias` and new `rows`, as vLLM reads them."""
    config = json.loads((folder / "adapter_config.json").read_text())
    assert config["bias"] == "none" and not config["use_dora"] and not config.get("modules_to_save")
    scale = config["lora_alpha"] / (math.sqrt(config["r"]) if config["use_rslora"] else config["r"])
    parts = {"lora_A.weight": "a", "lora_B.weight": "b", "lora_embedding_A": "a", "lora_embedding_B": "b"}
    parts["lora_B.bias"] = "bias"
    modules = {}
    for name, tensor in load_file(folder / "adapter_model.safetensors").items():
        module, _, ending = name.removeprefix("base_model.model.").partition(".lora_")
        part = parts["lora_" + ending]
        modules.setdefault(module, {})[part] = tensor.float() * (scale if part == "b" else 1)
    if (folder / "new_embeddings.safetensors").exists():
        rows = load_file(folder / "new_embeddings.safetensors")
        for module, name in {"model.embed_tokens": "input_embeddings", "lm_head": "output_embeddings"}.items():
            if module in modules:
                modules[module]["rows"] = rows[name].float()
    return modules


def served(base, folder):
    """Returns the base model in transformers, with the adapter added as vLLM adds it."""
    modules, model = read_like_vllm(folder), load_model(base)
    size = model.config.vocab_size
    grown(model, size + max(len(parts.get("rows", [])) for parts in modules.values()))
    # Untie the head, since it and the embedding each get their own new rows.
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    for name, parts in modules.items():
        module = model.get_submodule(name)
        if "rows" in parts:
            module.weight.data[size:] = parts["rows"]

        def add(module, inputs, output, parts=parts):
            (x,), a = inputs, parts["a"].T
            return (
                output
                + (a[x] if isinstance(module, torch.nn.Embedding) else x @ a) @ parts["b"].T
                + parts.get("bias", 0)
            )

        module.register_forward_hook(add)
    return model
