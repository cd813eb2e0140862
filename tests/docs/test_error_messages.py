"""Makes each mistake that docs/errors.md explains, and compares the program's message with the page's."""

import json
import re
import shlex
import shutil
import subprocess

from manual import MODEL, ROOT, code_blocks, make_tiny_model

GREETING = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
BAD_DATA = {
    "tickets.csv": (ROOT / "examples/tickets/train.csv").read_bytes(),
    "quiz.jsonl": {"question": "Which?", "choices": ["a", "b"], "answer": "a"},
    "commas.csv": b"question,answer\nHi,Hello, you\n",
    "blank.csv": b"question,answer\nHi,\n",
    "chats.jsonl": {"messages": [GREETING[0], {"role": "bot2", "content": "Hello"}]},
    "czech.csv": "question,answer\nRiver?,Řeka\n".encode("windows-1250"),
    "long.jsonl": {"prompt": "a " * 9000, "completion": "b"},
    "pairs.jsonl": {"prompt": "Hi", "chosen": "Hello", "rejected": "Go away"},
    "tools.jsonl": {"messages": GREETING, "tools": [{"type": "function", "function": {"name": "wave"}}]},
}
TRAIN = "train --model tiny --data good.csv --threads 1"
FIRST_RUN = f"{TRAIN} --max-steps 1 --output runs/first"
MISTAKES = [
    *(f"data --model tiny --data {name}" for name in BAD_DATA),
    "train --model falcon --data good.csv --dry-run",
    f"{TRAIN} --learning-rate 1e-3",
    f"{TRAIN} --dry-run --max-memory 100MiB",
    FIRST_RUN,
    f"{FIRST_RUN} --resume --lr 1e-3",
    f"{TRAIN} --method full --lr 10 --max-steps 4 --output runs/wild",
    "generate --adapter runs/first --model other --prompt Hi",
    f"{TRAIN} --dry-run --method dora --export vllm",
]


def pattern_of(shown):
    """The page wraps a message, and writes … for what it leaves out. Sizes in memory vary, so any will do."""
    pattern = re.escape(" ".join(shown.split())).replace("…", ".+")
    return re.sub(r"\d+\\ MiB", r"\\d+ MiB", pattern)


def test_the_page_has_the_programs_messages(build, download, tmp_path):
    def graft(arguments):
        command = [build.resolve() / "bin" / "graft", *shlex.split(arguments)]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    for seed, name in enumerate(["tiny", "other"]):
        make_tiny_model(tmp_path / name, download(MODEL, weights=False), seed)
    config = shutil.copytree(tmp_path / "tiny", tmp_path / "falcon") / "config.json"
    config.write_text(config.read_text().replace('"llama"', '"falcon"'))
    for name, content in BAD_DATA.items():
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    # No model can give both answers, so one that a huge learning rate has made certain must have a huge loss.
    (tmp_path / "good.csv").write_text("question,answer\nHi,Hello\nHi,Goodbye\n")
    assert graft(FIRST_RUN).returncode == 0

    printed = [graft(mistake).stderr.splitlines()[-1] for mistake in MISTAKES]
    shown = [text for language, text in code_blocks("docs/errors.md") if language == "text"]
    if json.loads(graft("doctor --device cpu --json").stdout)["cuda"]:  # A build for CUDA never gives this message.
        shown = [text for text in shown if "--device cuda" not in text]
    else:
        printed.append(graft(f"{TRAIN} --dry-run --device cuda").stderr.strip())
    for text in shown:
        assert any(re.fullmatch(pattern_of(text), line) for line in printed), "\n".join([text, "is none of:", *printed])
    assert len(shown) == len(printed)
