"""The keywords of the Python API. `make docs` generates this file from the options' declarations in src/."""

# fmt: off
# ruff: noqa: E501
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from graft._arguments import Text

# Each command's keywords, and how a list or a dict is written for each.
FORMS = {
    "train": {"model": "", "data": "several", "method": "", "lora_rank": "", "objective": "", "batch_size": "", "epochs": "", "lr": "", "eval_split": "", "output": "", "resume": "", "dry_run": "", "allow_different_base": "", "columns": "pairs", "prompt_template": "", "completion_template": "", "ignore_columns": "commas", "encoding": "", "train_on": "", "max_length": "", "skip_bad_rows": "", "data_weights": "several", "chat_template": "", "chat_template_kwargs": "json", "system": "", "add_tokens": "several", "pad_token": "", "embedding_multiple": "", "lora_alpha": "", "lora_dropout": "", "lora_targets": "several", "layers_to_transform": "several", "rank_pattern": "several pairs", "alpha_pattern": "several pairs", "rslora": "", "lora_bias": "", "train_bias": "", "modules_to_save": "several", "ensure_weight_tying": "", "init_adapter": "", "beta": "", "loss_type": "several", "loss_weights": "several", "label_smoothing": "", "simpo_gamma": "", "cpo_alpha": "", "desirable_weight": "", "undesirable_weight": "", "teacher": "", "kd_ratio": "", "reward": "several", "reward_weights": "several", "reward_timeout": "", "num_generations": "", "num_iterations": "", "epsilon": "", "epsilon_high": "", "scale_rewards": "", "importance_sampling_level": "", "mask_truncated_completions": "", "max_completion_length": "", "temperature": "", "top_k": "", "top_p": "", "max_steps": "", "no_shuffle": "", "schedule": "", "warmup_steps": "", "decay_steps": "", "weight_decay": "", "hidden_dropout": "", "attention_dropout": "", "clip_grad": "", "eval_data": "several", "eval_every": "", "patience": "", "export": "", "save_every": "", "keep": "", "report_to": "several", "micro_batch_tokens": "", "max_memory": "", "recompute_blocks": "", "device": "", "threads": "", "kernels": "", "precision": "", "nproc": "", "tensor_parallel_size": "", "overlap": "", "use_distributed_optimizer": "", "fully_sharded": "", "seed": "", "config": ""},
    "eval": {"model": "", "adapter": "", "data": "several", "generate": "", "output": "", "worst": "", "no_base": "", "quantization": "", "allow_different_base": "", "columns": "pairs", "prompt_template": "", "completion_template": "", "ignore_columns": "commas", "encoding": "", "train_on": "", "max_length": "", "skip_bad_rows": "", "chat_template": "", "chat_template_kwargs": "json", "system": "", "objective": "", "device": "", "threads": "", "kernels": "", "precision": "", "json_schema": "", "regex": "", "choice": "several", "config": ""},
    "generate": {"model": "", "adapter": "", "raw": "", "max_tokens": "", "temperature": "", "seed": "", "data": "several", "output": "", "quantization": "", "allow_different_base": "", "columns": "pairs", "prompt_template": "", "ignore_columns": "commas", "encoding": "", "chat_template": "", "chat_template_kwargs": "json", "system": "", "device": "", "threads": "", "kernels": "", "precision": "", "json_schema": "", "regex": "", "choice": "several", "config": ""},
    "export": {"to": "", "output": "", "merge": "", "dtype": "", "adapter": "", "model": "", "quantization": "", "allow_different_base": "", "data": "several", "columns": "pairs", "prompt_template": "", "completion_template": "", "ignore_columns": "commas", "encoding": "", "train_on": "", "max_length": "", "skip_bad_rows": "", "chat_template": "", "chat_template_kwargs": "json", "system": "", "device": "", "threads": "", "kernels": "", "precision": "", "in_place": "", "max_shard_size": "", "config": ""},
}


class TrainOptions(TypedDict, total=False):
    """
    Keyword Args:
        model: A folder, FILE.gguf, [hf://]owner/name[@revision] or s3://bucket/folder
        method: How to train; qlora and qdora keep the blocks' weights in NF4 (default: lora, or --init-adapter's)
        lora_rank: The adapter's rank (default: 16)
        objective: What to learn from: answers, preferences, a teacher or rewards (default: sft)
        batch_size: Rows in one optimiser step: answers, pairs or prompts (default: 8)
        epochs: Passes over the data (default: 1, or for small data enough for 100 steps)
        lr: AdamW's peak learning rate (default: 0.0002 for sft; each objective has its own)
        eval_split: Hold out this fraction of --data for validation
        output: The run's folder
        resume: Continue from the newest whole checkpoint in --output, or start
        dry_run: Check everything, print the plan and stop
        allow_different_base: Put an adapter on other weights than those that it was trained against
        columns: Which columns hold what, where that isn't recognised: prompt=question,completion=answer
        prompt_template: Jinja that makes the prompt of a row's columns: '{{ subject }}: {{ body }}'
        completion_template: Jinja that makes the answer of a row's columns: '{{ {"team": team} | tojson }}'
        ignore_columns: Columns, and keys of chat turns, that may go unread; all allows any
        encoding: The encoding of text files that are neither UTF-8 nor marked by a BOM, such as windows-1252
        train_on: Which tokens are learned (default: answers)
        max_length: Cut longer rows on the right (default: rows are whole, up to the model's limit)
        skip_bad_rows: Count and list the rows that can't be read, instead of stopping at the first
        data_weights: Each --data source's share of the rows (default: its own number of rows)
        chat_template: Replaces the model's chat template: a file of Jinja, another model's, or the built-in chatml
        chat_template_kwargs: The template's arguments where a chat has none of its own: '{"enable_thinking":
            false}'
        system: The system prompt of chats that have none
        add_tokens: Tokens whose rows train; those that the tokenizer lacks are added
        pad_token: The saved tokenizer's padding token, added if need be
        embedding_multiple: Grow the vocabulary to a multiple of this
        lora_alpha: The adapter is scaled by alpha / rank (default: 32)
        lora_dropout: Dropout on the adapter's input (default: 0)
        lora_targets: The modules to adapt, such as q_proj,v_proj, or a regular expression (default: all-linear)
        layers_to_transform: The layers to adapt, such as 0,1 (default: all)
        rank_pattern: Other ranks for some modules, such as q_proj=8
        alpha_pattern: Other alphas for some modules
        rslora: Scale by alpha / sqrt(rank)
        lora_bias: Give each adapter a bias of its own
        train_bias: Which of the model's own biases train (default: none)
        modules_to_save: Modules that train whole, such as lm_head
        ensure_weight_tying: Keep a tied embedding and head tied when --modules-to-save names one
        init_adapter: Start from this PEFT adapter, with a fresh optimiser
        beta: dpo, kto, orpo: 0.1. simpo: 2. grpo: the KL penalty, 0. distill: 0 is forward KL and 1 is reverse;
            0.5, or 1 on prompts alone
        loss_type: dpo: a sum of sigmoid (the default), robust, hinge, ipo, sigmoid_norm and sft. grpo: dapo (the
            default), grpo or dr_grpo
        loss_weights: dpo: each loss type's weight (default: 1)
        label_smoothing: dpo, simpo: the share of pairs that are taken to be the wrong way round (default: 0)
        simpo_gamma: simpo: the margin (default: 0.5)
        cpo_alpha: simpo: the weight of the chosen answers' cross-entropy (default: 0)
        desirable_weight: kto: the weight of a good answer (default: 1)
        undesirable_weight: kto: the weight of a bad answer (default: 1)
        teacher: distill: a model or a run that has the student's tokenizer
        kd_ratio: distill: the divergence's share of the loss; the rest is the answers' cross-entropy (default: 1)
        reward: grpo: exact, number, regex:PATTERN, json-schema:FILE or FILE.py:FUNCTION. Several are summed
        reward_weights: grpo: each reward's weight (default: 1)
        reward_timeout: grpo: the seconds that a step's rewards may take (default: 300)
        num_generations: grpo: completions of each prompt (default: 8)
        num_iterations: grpo: steps to take on each batch of completions (default: 1)
        epsilon: grpo: how far those steps may move a probability's ratio from 1 (default: 0.2)
        epsilon_high: grpo: the same, upwards, if it differs
        scale_rewards: grpo: whose standard deviation divides the advantages (default: group)
        importance_sampling_level: grpo: what has a ratio of its own (default: token)
        mask_truncated_completions: grpo: don't train on completions that reached the length limit
        max_completion_length: grpo, distill: the most tokens to sample after a prompt (default: 512)
        temperature: grpo, distill: divides the logits, in sampling and in the loss (default: 1)
        top_k: grpo, distill: sample among this many tokens (default: 0, which is all)
        top_p: grpo, distill: sample within this much probability (default: 1)
        max_steps: The number of steps, in place of --epochs
        no_shuffle: Take the rows in their order
        schedule: What the rate does after the warm-up (default: cosine)
        warmup_steps: The length of the warm-up (default: 3% of the steps)
        decay_steps: The length of wsd's decay (default: 10% of the steps)
        weight_decay: AdamW's weight decay; biases and norm gains get none (default: 0.0)
        hidden_dropout: Dropout on the embeddings and on the outputs of attention and the MLP (default: the model's)
        attention_dropout: Dropout on the attention weights (default: the model's)
        clip_grad: The largest gradient norm; 0 turns clipping off (default: 1.0)
        eval_every: Steps between validations (default: an epoch)
        patience: Stop after this many validations without a new best, and keep the best
        export: Export the result to this format; whether it can hold the result is checked before training
        save_every: Steps between checkpoints (default: ten minutes)
        keep: Checkpoints to keep (default: 2)
        report_to: Also send the settings and curves to these trackers, which their usual variables set up
        micro_batch_tokens: Tokens computed at once, in place of the plan's choice
        max_memory: Each rank's budget, such as 2.5GiB (default: its share of the machine's memory, or its GPU's)
        recompute_blocks: Blocks whose activations are recomputed, in place of the plan's choice
        device: Where to compute; auto is an NVIDIA GPU if there is one (default: auto)
        threads: The number of threads (default: the cores that affinity and the cgroup allow)
        kernels: reference computes with plain ATen operations: slow, but a check on the fused kernels (default:
            fused)
        precision: The arithmetic of matrix products. auto is bf16 on a GPU, or fp16 on one without it. On a CPU it
            is fp32, except that train takes the fastest that errs no more than bf16, and eval and a file of prompts
            take int16 if that is faster (default: auto)
        nproc: Start this many ranks on this machine
        tensor_parallel_size: The ranks that one copy of the model is sharded over; the copies are data parallel
            (default: 1)
        overlap: How to keep computing during tensor-parallel all-reduces (default: none)
        use_distributed_optimizer: Shard the optimiser's state over the data-parallel ranks
        fully_sharded: Shard the weights, their gradients and the optimiser's state over the data-parallel ranks
        seed: Seeds the adapter's first weights, the order of the rows and dropout (default: 0)
        config: A YAML file of options
    """

    model: Text | None
    method: Literal["lora", "qlora", "dora", "qdora", "full"] | None
    lora_rank: int | None
    objective: Literal["sft", "dpo", "kto", "orpo", "simpo", "distill", "grpo"] | None
    batch_size: int | None
    epochs: int | None
    lr: float | None
    eval_split: float | None
    output: Text | None
    resume: bool | None
    dry_run: bool | None
    allow_different_base: bool | None
    columns: Text | Mapping[str, str] | None
    prompt_template: Text | None
    completion_template: Text | None
    ignore_columns: Text | Sequence[str | int] | None
    encoding: Text | None
    train_on: Literal["answers", "all"] | None
    max_length: int | None
    skip_bad_rows: bool | None
    data_weights: Text | Sequence[Text | float] | None
    chat_template: Text | None
    chat_template_kwargs: Text | Mapping[str, Any] | None
    system: Text | None
    add_tokens: Text | Sequence[Text | float] | None
    pad_token: Text | None
    embedding_multiple: int | None
    lora_alpha: float | None
    lora_dropout: float | None
    lora_targets: Text | Sequence[Text | float] | None
    layers_to_transform: Text | Sequence[Text | float] | None
    rank_pattern: Text | Sequence[str] | Mapping[str, float] | None
    alpha_pattern: Text | Sequence[str] | Mapping[str, float] | None
    rslora: bool | None
    lora_bias: bool | None
    train_bias: Literal["none", "all", "lora_only"] | None
    modules_to_save: Text | Sequence[Text | float] | None
    ensure_weight_tying: bool | None
    init_adapter: Text | None
    beta: float | None
    loss_type: Text | Sequence[Text | float] | None
    loss_weights: Text | Sequence[Text | float] | None
    label_smoothing: float | None
    simpo_gamma: float | None
    cpo_alpha: float | None
    desirable_weight: float | None
    undesirable_weight: float | None
    teacher: Text | None
    kd_ratio: float | None
    reward: Text | Callable[..., Any] | Sequence[Text | Callable[..., Any]] | None
    reward_weights: Text | Sequence[Text | float] | None
    reward_timeout: float | None
    num_generations: int | None
    num_iterations: int | None
    epsilon: float | None
    epsilon_high: float | None
    scale_rewards: Literal["group", "batch", "none"] | None
    importance_sampling_level: Literal["token", "sequence"] | None
    mask_truncated_completions: bool | None
    max_completion_length: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    max_steps: int | None
    no_shuffle: bool | None
    schedule: Literal["cosine", "linear", "constant", "inverse-sqrt", "wsd"] | None
    warmup_steps: int | None
    decay_steps: int | None
    weight_decay: float | None
    hidden_dropout: float | None
    attention_dropout: float | None
    clip_grad: float | None
    eval_every: int | None
    patience: int | None
    export: Literal["merged", "vllm", "vllm-0.11", "vllm-0.12", "gguf", "gguf-merged"] | None
    save_every: int | None
    keep: int | None
    report_to: Literal["mlflow", "wandb"] | Sequence[Literal["mlflow", "wandb"]] | None
    micro_batch_tokens: int | None
    max_memory: Text | None
    recompute_blocks: int | None
    device: Literal["auto", "cpu", "cuda"] | None
    threads: int | None
    kernels: Literal["fused", "reference"] | None
    precision: Literal["auto", "fp32", "int16", "int16-bf16", "int16-int8", "int8", "bf16", "fp16"] | None
    nproc: int | None
    tensor_parallel_size: int | None
    overlap: Literal["none", "batch", "weight", "hybrid"] | None
    use_distributed_optimizer: bool | None
    fully_sharded: bool | None
    seed: int | None
    config: Text | None


class EvalOptions(TypedDict, total=False):
    """
    Keyword Args:
        model: A folder, FILE.gguf, [hf://]owner/name[@revision] or s3://bucket/folder (default: the adapter's base)
        adapter: A run, a checkpoint or any PEFT LoRA adapter
        generate: Also generate each row's last answer, and report exact match
        output: A .jsonl or .csv file for each row's loss and, if answers are generated, its prediction and verdict
        worst: How many of the worst rows to show (default: 3)
        no_base: Don't score the base model too, which takes as long again
        quantization: The base model's quantisation (default: as the adapter was trained)
        allow_different_base: Put an adapter on other weights than those that it was trained against
        columns: Which columns hold what, where that isn't recognised: prompt=question,completion=answer
        prompt_template: Jinja that makes the prompt of a row's columns: '{{ subject }}: {{ body }}'
        completion_template: Jinja that makes the answer of a row's columns: '{{ {"team": team} | tojson }}'
        ignore_columns: Columns, and keys of chat turns, that may go unread; all allows any
        encoding: The encoding of text files that are neither UTF-8 nor marked by a BOM, such as windows-1252
        train_on: Which tokens are learned (default: answers)
        max_length: Cut longer rows on the right (default: rows are whole, up to the model's limit)
        skip_bad_rows: Count and list the rows that can't be read, instead of stopping at the first
        chat_template: Replaces the model's chat template: a file of Jinja, another model's, or the built-in chatml
        chat_template_kwargs: The template's arguments where a chat has none of its own: '{"enable_thinking":
            false}'
        system: The system prompt of chats that have none
        objective: Read the rows as this objective does, to score preferences (default: sft, or else the run's)
        device: Where to compute; auto is an NVIDIA GPU if there is one (default: auto)
        threads: The number of threads (default: the cores that affinity and the cgroup allow)
        kernels: reference computes with plain ATen operations: slow, but a check on the fused kernels (default:
            fused)
        precision: The arithmetic of matrix products. auto is bf16 on a GPU, or fp16 on one without it. On a CPU it
            is fp32, except that train takes the fastest that errs no more than bf16, and eval and a file of prompts
            take int16 if that is faster (default: auto)
        json_schema: Make each reply a JSON value that this schema accepts
        regex: Make each reply match this regular expression in full
        choice: Make each reply one of these texts
        config: A YAML file of options
    """

    model: Text | None
    adapter: Text | None
    generate: bool | None
    output: Text | None
    worst: int | None
    no_base: bool | None
    quantization: Literal["none", "nf4"] | None
    allow_different_base: bool | None
    columns: Text | Mapping[str, str] | None
    prompt_template: Text | None
    completion_template: Text | None
    ignore_columns: Text | Sequence[str | int] | None
    encoding: Text | None
    train_on: Literal["answers", "all"] | None
    max_length: int | None
    skip_bad_rows: bool | None
    chat_template: Text | None
    chat_template_kwargs: Text | Mapping[str, Any] | None
    system: Text | None
    objective: Literal["sft", "dpo", "kto", "orpo", "simpo", "distill", "grpo"] | None
    device: Literal["auto", "cpu", "cuda"] | None
    threads: int | None
    kernels: Literal["fused", "reference"] | None
    precision: Literal["auto", "fp32", "int16", "int16-bf16", "int16-int8", "int8", "bf16", "fp16"] | None
    json_schema: Text | None
    regex: Text | None
    choice: Text | Sequence[Text | float] | None
    config: Text | None


class GenerateOptions(TypedDict, total=False):
    """
    Keyword Args:
        model: A folder, FILE.gguf, [hf://]owner/name[@revision] or s3://bucket/folder (default: the adapter's base)
        adapter: A run, a checkpoint or any PEFT LoRA adapter
        raw: Continue the prompt as it is, without the chat template
        max_tokens: The most tokens in a reply (default: 256)
        temperature: The sampling temperature; 0 always takes the likeliest token (default: 0.0)
        seed: The seed for sampling (default: 0)
        output: A .jsonl or .csv file for the rows, each with its `prediction` (default: standard output)
        quantization: The base model's quantisation (default: as the adapter was trained)
        allow_different_base: Put an adapter on other weights than those that it was trained against
        columns: Which columns hold what, where that isn't recognised: prompt=question,completion=answer
        prompt_template: Jinja that makes the prompt of a row's columns: '{{ subject }}: {{ body }}'
        ignore_columns: Columns, and keys of chat turns, that may go unread; all allows any
        encoding: The encoding of text files that are neither UTF-8 nor marked by a BOM, such as windows-1252
        chat_template: Replaces the model's chat template: a file of Jinja, another model's, or the built-in chatml
        chat_template_kwargs: The template's arguments where a chat has none of its own: '{"enable_thinking":
            false}'
        system: The system prompt of chats that have none
        device: Where to compute; auto is an NVIDIA GPU if there is one (default: auto)
        threads: The number of threads (default: the cores that affinity and the cgroup allow)
        kernels: reference computes with plain ATen operations: slow, but a check on the fused kernels (default:
            fused)
        precision: The arithmetic of matrix products. auto is bf16 on a GPU, or fp16 on one without it. On a CPU it
            is fp32, except that train takes the fastest that errs no more than bf16, and eval and a file of prompts
            take int16 if that is faster (default: auto)
        json_schema: Make each reply a JSON value that this schema accepts
        regex: Make each reply match this regular expression in full
        choice: Make each reply one of these texts
        config: A YAML file of options
    """

    model: Text | None
    adapter: Text | None
    raw: bool | None
    max_tokens: int | None
    temperature: float | None
    seed: int | None
    output: Text | None
    quantization: Literal["none", "nf4"] | None
    allow_different_base: bool | None
    columns: Text | Mapping[str, str] | None
    prompt_template: Text | None
    ignore_columns: Text | Sequence[str | int] | None
    encoding: Text | None
    chat_template: Text | None
    chat_template_kwargs: Text | Mapping[str, Any] | None
    system: Text | None
    device: Literal["auto", "cpu", "cuda"] | None
    threads: int | None
    kernels: Literal["fused", "reference"] | None
    precision: Literal["auto", "fp32", "int16", "int16-bf16", "int16-int8", "int8", "bf16", "fp16"] | None
    json_schema: Text | None
    regex: Text | None
    choice: Text | Sequence[Text | float] | None
    config: Text | None


class ExportOptions(TypedDict, total=False):
    """
    Keyword Args:
        to: The format to write; vllm is for the newest vLLM
        output: A new or empty folder
        merge: gguf: write a whole model, not an adapter
        dtype: The type of the saved weights (default: the base's for a model; an adapter isn't rounded)
        model: A folder, FILE.gguf, [hf://]owner/name[@revision] or s3://bucket/folder (default: the adapter's base)
        quantization: The base model's quantisation (default: as the adapter was trained)
        allow_different_base: Put an adapter on other weights than those that it was trained against
        columns: Which columns hold what, where that isn't recognised: prompt=question,completion=answer
        prompt_template: Jinja that makes the prompt of a row's columns: '{{ subject }}: {{ body }}'
        completion_template: Jinja that makes the answer of a row's columns: '{{ {"team": team} | tojson }}'
        ignore_columns: Columns, and keys of chat turns, that may go unread; all allows any
        encoding: The encoding of text files that are neither UTF-8 nor marked by a BOM, such as windows-1252
        train_on: Which tokens are learned (default: answers)
        max_length: Cut longer rows on the right (default: rows are whole, up to the model's limit)
        skip_bad_rows: Count and list the rows that can't be read, instead of stopping at the first
        chat_template: Replaces the model's chat template: a file of Jinja, another model's, or the built-in chatml
        chat_template_kwargs: The template's arguments where a chat has none of its own: '{"enable_thinking":
            false}'
        system: The system prompt of chats that have none
        device: Where to compute; auto is an NVIDIA GPU if there is one (default: auto)
        threads: The number of threads (default: the cores that affinity and the cgroup allow)
        kernels: reference computes with plain ATen operations: slow, but a check on the fused kernels (default:
            fused)
        precision: The arithmetic of matrix products. auto is bf16 on a GPU, or fp16 on one without it. On a CPU it
            is fp32, except that train takes the fastest that errs no more than bf16, and eval and a file of prompts
            take int16 if that is faster (default: auto)
        in_place: vLLM: rewrite RUN and its checkpoints, and keep their former files in as-trained/
        max_shard_size: merged: the largest size of one file of weights (default: 5GB)
        config: A YAML file of options
    """

    to: Literal["merged", "vllm", "vllm-0.11", "vllm-0.12", "gguf"] | None
    output: Text | None
    merge: bool | None
    dtype: Literal["fp32", "bf16", "fp16", "q8_0"] | None
    model: Text | None
    quantization: Literal["none", "nf4"] | None
    allow_different_base: bool | None
    columns: Text | Mapping[str, str] | None
    prompt_template: Text | None
    completion_template: Text | None
    ignore_columns: Text | Sequence[str | int] | None
    encoding: Text | None
    train_on: Literal["answers", "all"] | None
    max_length: int | None
    skip_bad_rows: bool | None
    chat_template: Text | None
    chat_template_kwargs: Text | Mapping[str, Any] | None
    system: Text | None
    device: Literal["auto", "cpu", "cuda"] | None
    threads: int | None
    kernels: Literal["fused", "reference"] | None
    precision: Literal["auto", "fp32", "int16", "int16-bf16", "int16-int8", "int8", "bf16", "fp16"] | None
    in_place: bool | None
    max_shard_size: Text | None
    config: Text | None
