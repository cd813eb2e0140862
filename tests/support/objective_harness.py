"""Tiny chat models that spell text letter by letter, and rows and rewards for the objectives."""

import json
import random
import string

from harness import edit_config, make_model
from tiny_configs import VOCABULARY
from tokenizers import Tokenizer, decoders, models

SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
# A random model stops after some 15 tokens, since many of its ids end a reply.
STOPS = [2, *range(VOCABULARY - 14, VOCABULARY)]
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role[0] }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>a\n{% endif %}"
)
# It logs each call, and likes vowels.
REWARD = """
import json, pathlib

def vowels(completions, completion_ids, prompts, **others):
    with pathlib.Path(__file__).with_suffix(".log").open("a") as log:
        print(json.dumps({"prompts": prompts, "ids": completion_ids}), file=log)
    return [sum(letter in "aeiouAEIOU" for letter in text) + len(text) % 3 / 4 for text in completions]
"""


def add_tokenizer(folder, template=TEMPLATE, stops=STOPS):
    letters = [*SPECIALS, *string.printable[:97]]
    letters += [chr(0x100 + i) for i in range(VOCABULARY - len(letters))]
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(SPECIALS + [letters[stop] for stop in STOPS[1:]])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": SPECIALS[2], "pad_token": SPECIALS[0]}
    (folder / "tokenizer_config.json").write_text(
        json.dumps(config | ({"chat_template": template} if template else {}))
    )
    edit_config(folder, lambda config: config.update(eos_token_id=stops), "generation_config.json")
    return folder


def make_chat_model(folder, family="llama", **settings):
    return add_tokenizer(make_model(folder, family, **settings))


def words(rng, most=20):
    return "".join(rng.choices("abcdefghijklmnop", k=rng.randint(1, most))) + rng.choice(".!?")


def make_pairs(count, seed=0):
    rng = random.Random(seed)
    return [{"prompt": words(rng), "chosen": "y" + words(rng), "rejected": "n" + words(rng)} for _ in range(count)]


def make_prompts(count, seed=0):
    return [{"prompt": row["prompt"]} for row in make_pairs(count, seed)]


def make_answers(count, seed=0):
    return [{"prompt": row["prompt"], "completion": row["chosen"]} for row in make_pairs(count, seed)]


def make_labelled(count, seed=0):
    return [row | {"label": i % 3 != 0} for i, row in enumerate(make_answers(count, seed))]


def write_reward(folder, code=REWARD, function="vowels"):
    (folder / "reward.py").write_text(code)
    return f"{folder}/reward.py:{function}"


def reward_calls(folder):
    return [json.loads(line) for line in (folder / "reward.log").read_text().splitlines()]


def sequences_of(graft, **options):
    """Returns what `graft data` shows, with each sequence's prompt and answer as ids."""
    sequences = [json.loads(line) for line in graft("data", json=True, **options).stdout.splitlines()]
    for each in sequences:
        each["answer"] = [label for label in each["labels"] if label != -100]
        each["prompt"] = each["input_ids"][: each["labels"].index(each["answer"][0]) if each["answer"] else None]
    return sequences
