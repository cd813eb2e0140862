"""Corpora and samples by megatron-core, and Megatron's training loop written with PyTorch and transformers."""

import contextlib
import math
import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from tiny_configs import VOCABULARY

# Importing any part of megatron-core imports these GPU kernels, which need Triton. Nothing here calls them.
sys.modules["megatron.core.transformer.moe.ops.paged_stash"] = mock.Mock()
with warnings.catch_warnings(action="ignore"):  # About other GPU libraries.
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import DType, IndexedDataset, IndexedDatasetBuilder
    from megatron.core.datasets.utils import get_blend_from_list
    from megatron.core.optimizer.grad_scaler import DynamicGradScaler
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

EOD = 2  # The tiny models' eos_token_id.
DEFAULTS = {  # Megatron's, for the flags that the loop below reads.
    "seed": 1234,
    "split": "969,30,1",
    "eod_mask_loss": False,
    "reset_position_ids": False,
    "reset_attention_mask": False,
    "min_lr": 0.0,
    "lr_warmup_init": 0.0,
    "lr_warmup_iters": 0,
    "lr_warmup_fraction": None,
    "lr_decay_iters": None,
    "lr_decay_style": "linear",
    "lr_wsd_decay_iters": None,
    "lr_wsd_decay_style": "exponential",
    "weight_decay": 0.01,
    "start_weight_decay": None,
    "end_weight_decay": None,
    "weight_decay_incr_style": "constant",
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_eps": 1e-8,
    "clip_grad": 1.0,
    "eval_interval": 1000,
    "eval_iters": 100,
    "bf16": False,
}


def write_corpus(prefix, documents, vocabulary=VOCABULARY, dtype=None):
    """Writes an indexed corpus from each document's ids, as Megatron's tools/preprocess_data.py does."""
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype or DType.optimal_dtype(vocabulary))
    for ids in documents:
        builder.add_document(ids, [len(ids)] if len(ids) else [])
    builder.finalize(f"{prefix}.idx")
    return str(prefix)


def read_sequences(prefix):
    dataset = IndexedDataset(str(prefix))
    return [dataset[index].tolist() for index in range(len(dataset))]


def random_documents(count, longest, seed=0, vocabulary=VOCABULARY):
    """Each document ends in EOD. Small ids are more common, so that there is something to learn."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, longest, count)
    return [[*(3 + (vocabulary - 3) * rng.random(length) ** 3).astype(int).tolist(), EOD] for length in lengths]


def datasets(samples, **flags):
    """Returns megatron-core's training, validation and test data sets."""
    args = SimpleNamespace(**DEFAULTS | flags)
    words = args.data_path if isinstance(args.data_path, list) else [args.data_path]
    config = GPTDatasetConfig(
        random_seed=args.seed,
        sequence_length=args.seq_length,
        blend=get_blend_from_list(list(map(str, words))),
        split=args.split,
        tokenizer=SimpleNamespace(eod=EOD, vocab_size=VOCABULARY, unique_identifiers={}),
        reset_position_ids=args.reset_position_ids,
        reset_attention_mask=args.reset_attention_mask,
        eod_mask_loss=args.eod_mask_loss,
    )
    return BlendedMegatronDatasetBuilder(GPTDataset, samples, lambda: True, config).build()


def make_scheduler(optimizer, **flags):
    """Returns Megatron's learning-rate scheduler, which counts its steps in samples."""
    args = SimpleNamespace(**DEFAULTS | flags)
    batch = args.global_batch_size
    decay = (args.lr_decay_iters or args.train_iters) * batch
    constant = args.weight_decay_incr_style == "constant"
    return OptimizerParamScheduler(
        optimizer,
        init_lr=args.lr_warmup_init,
        max_lr=args.lr,
        min_lr=args.min_lr,
        lr_warmup_steps=args.lr_warmup_fraction * decay if args.lr_warmup_fraction else args.lr_warmup_iters * batch,
        lr_decay_steps=decay,
        lr_decay_style=args.lr_decay_style,
        start_wd=args.weight_decay if constant else args.start_weight_decay,
        end_wd=args.weight_decay if constant else args.end_weight_decay,
        wd_incr_steps=args.train_iters * batch,
        wd_incr_style=args.weight_decay_incr_style,
        use_checkpoint_opt_param_scheduler=False,
        wsd_decay_steps=args.lr_wsd_decay_iters and args.lr_wsd_decay_iters * batch,
        lr_wsd_decay_style=args.lr_wsd_decay_style,
    )


def scheduled_rates(**flags):
    """Returns the learning rate of each iteration, if none is skipped."""
    group = {}
    scheduler = make_scheduler(SimpleNamespace(param_groups=[group]), **flags)
    rates = []
    for _ in range(flags["train_iters"]):
        rates.append(group["lr"])
        scheduler.step(flags["global_batch_size"])
    return rates


def loss_scales(overflows, initial_loss_scale, loss_scale_window, hysteresis=2, min_loss_scale=1):
    """Returns the loss scale of each iteration, given which of them overflow."""
    tensor = torch.tensor
    with mock.patch("torch.tensor", lambda values, dtype, device: tensor(values, dtype=dtype)):  # It asks for CUDA.
        scaler = DynamicGradScaler(initial_loss_scale, min_loss_scale, 2.0, 0.5, loss_scale_window, hysteresis)
    scales = []
    for overflowed in overflows:
        scales.append(scaler.scale.item())
        scaler.update(overflowed)
    return scales


def mean_loss(model, dataset, first, count):
    """Returns the mean loss over all unmasked tokens of the batch, regardless of micro-batches."""
    batch = torch.utils.data.default_collate([dataset[index] for index in range(first, first + count)])
    mask = torch.zeros(batch["attention_mask"].shape).masked_fill(batch["attention_mask"], -math.inf)
    logits = model(batch["tokens"], position_ids=batch["position_ids"], attention_mask=mask, use_cache=False).logits
    losses = torch.nn.functional.cross_entropy(logits.float().transpose(1, 2), batch["labels"], reduction="none")
    return (losses * batch["loss_mask"]).sum() / batch["loss_mask"].sum()


def pretrain_reference(model, skipped=(), **flags):
    """Trains `model` in place, making no update at the `skipped` iterations."""
    args = SimpleNamespace(**DEFAULTS | flags)
    batch, held_out = args.global_batch_size, args.eval_iters * args.global_batch_size
    validations = args.train_iters // args.eval_interval + 1
    training, validation, test = datasets([args.train_iters * batch, validations * held_out, held_out], **flags)
    parameters = list(model.parameters())
    groups = [
        {"params": [p for p in parameters if p.dim() > 1]},
        {"params": [p for p in parameters if p.dim() == 1], "wd_mult": 0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(args.adam_beta1, args.adam_beta2), eps=args.adam_eps)
    scheduler = make_scheduler(optimizer, **flags)
    result = SimpleNamespace(steps=[], validations=[], test_loss=None)

    def loss_of(dataset, first, count):
        with torch.autocast("cpu", torch.bfloat16) if args.bf16 else contextlib.nullcontext():
            return mean_loss(model, dataset, first, count)

    def validate(step):
        with torch.no_grad():
            loss = loss_of(validation, len(result.validations) * held_out, held_out)
        result.validations.append({"step": step, "eval_loss": loss.item()})

    for step in range(1, args.train_iters + 1):
        loss = loss_of(training, (step - 1) * batch, batch)
        line = {"loss": loss.item(), "lr": optimizer.param_groups[0]["lr"]}
        if step not in skipped:
            loss.backward()
            line["grad_norm"] = torch.nn.utils.clip_grad_norm_(parameters, args.clip_grad or math.inf).item()
            line["num_zeros"] = sum(int((p.grad == 0).sum()) for p in parameters)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step(batch)
        result.steps.append(line)
        if held_out and (step % args.eval_interval == 0 or step == args.train_iters):
            validate(step)
    if held_out:
        with torch.no_grad():
            result.test_loss = loss_of(test, 0, held_out).item()
    return result
