"""Runs every command of the README, the tutorial and the guides to fine-tuning and serving, as the pages give them.

A folder that has a model's name takes the place of that model on the hub, so the quick tests put a tiny model there.
"""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys

import pytest
from manual import MODEL, ROOT, code_blocks, make_tiny_model

USUAL_ADDRESS = "http://127.0.0.1:8000"
# The tests have been built already, so `make` runs its recipes without configuring or compiling. `make test` is what
# runs this file, so its own recipe is only expanded.
MAKE = """make() {
  if [ "$1" = test ]; then command make --dry-run test; else command make --old-file=configure BUILD=true "$@"; fi
}"""


class Reader:
    """Follows a page in a copy of the checkout, as a reader does in a terminal."""

    def __init__(self, folder, servers):
        self.folder, self.servers = folder, servers
        self.setup = [MAKE]
        self.address = None
        # Only the page's own `export PATH` may find `graft`, and the make that runs the tests passes on no flags.
        self.environment = os.environ | {"PATH": os.defpath, "MAKEFLAGS": "", "no_proxy": "127.0.0.1"}

    def shell(self, script, **options):
        command = ["bash", "-ec", "\n".join([*self.setup, script])]
        options |= {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, cwd=self.folder, env=self.environment, text=True, errors="replace", **options)

    def start_server(self, command):
        """On a free port, which later commands then use in place of the usual one."""
        server = self.servers.enter_context(self.shell(f"exec {command.partition('#')[0]} --port 0"))
        self.servers.callback(server.send_signal, signal.SIGINT)
        printed = ""
        for line in server.stdout:
            printed += line
            if announcement := re.match(r"Serving .* at (\S+)", line):
                self.address = announcement[1]
                return
        pytest.fail(f"the server didn't start:\n{printed}")

    def run_block(self, block):
        """Returns what the block prints. A server runs until it is stopped, so it must be the block's last command."""
        script, is_served, serve_arguments = block.partition("graft serve")
        assert "\n" not in serve_arguments.strip(), f"a reader would never get past the server in:\n{block}"
        assert USUAL_ADDRESS not in script or self.address, "a request comes before the server has started"
        process = self.shell(script.replace(USUAL_ADDRESS, self.address or ""))
        printed, _ = process.communicate()
        assert process.returncode == 0, f"{script}\n{printed}"
        self.setup += re.findall(r"^export .*", script, re.MULTILINE)
        if is_served:
            self.start_server("graft serve" + serve_arguments.rstrip())
        return printed

    def follow(self, page, edit=lambda text: text):
        """Returns what each block of commands printed, with the output that the page shows after it, if any."""
        steps = []
        for language, text in code_blocks(page):
            if language == "sh":
                steps.append((self.run_block(edit(text)), ""))
            elif language == "python":
                steps.append((self.run_block(shlex.join([sys.executable, "-c", text])), ""))
            elif language == "text":
                steps[-1] = (steps[-1][0], text)
            else:
                assert language == "json", f"{page} has a block of {language!r}, which this test can't run"
        return steps


@pytest.fixture
def reader(build, tmp_path):
    for name in ["Makefile", "scripts", "examples"]:
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / "build").mkdir()
    for name in ["bin", "examples"]:
        (tmp_path / "build" / name).symlink_to(build.resolve() / name)
    with contextlib.ExitStack() as servers:
        yield Reader(tmp_path, servers)


@pytest.fixture
def tiny_model(download, tmp_path):
    make_tiny_model(tmp_path / MODEL, download(MODEL, weights=False))


def missing_lines(shown, printed):
    """The lines of a page's output that the program didn't print. Decimals vary by processor, so any will do."""

    def without_decimals(text):
        return re.sub(r"\d+\.\d{2,}", "X", text)

    return [line for line in shown.splitlines() if without_decimals(line) not in without_decimals(printed)]


@pytest.mark.unsanitized
def test_the_readme(reader, tiny_model, tmp_path):
    rows = [{"prompt": f"{count} teas, please", "completion": f"{count} teas"} for count in range(8)]
    (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (made, _), *_ = reader.follow("README.md")
    assert made.count("exact match") == 2 and "can't be reached" not in made
    assert "pytest" in made
    for result in ["build/demo/run/adapter_model.safetensors", "report.html", "first-gguf/model.gguf"]:
        assert (tmp_path / result).is_file()
    assert '"object":"list"' in reader.run_block(f"curl -s {USUAL_ADDRESS}/v1/models")


def test_the_tutorial(reader, tiny_model, tmp_path):
    steps = reader.follow("docs/tutorial.md")
    # A tiny random model doesn't learn the task, so only the slow test below can check the answers.
    answers = re.compile(r'exact match|^\{"team"|^"message"')
    missing = [line for printed, shown in steps for line in missing_lines(shown, printed)]
    assert [line for line in missing if not answers.search(line)] == []
    assert any('"object":"chat.completion"' in printed for printed, _ in steps)
    assert (tmp_path / "report.html").is_file()
    assert (tmp_path / "models/tickets/model.safetensors").is_file()
    # The prose also offers the server's page, and the training command with --resume.
    assert "<title>" in reader.run_block(f"curl -sf {USUAL_ADDRESS}")
    (training,) = (text for _, text in code_blocks("docs/tutorial.md") if text.startswith("graft train"))
    assert "resuming from runs/tickets/checkpoint-46" in reader.run_block(f"{training.strip()} --resume")


def write_the_guides_data(folder):
    """The files that docs/fine-tuning.md takes its reader to have. The training rows are the page's own examples."""
    (examples,) = (text for language, text in code_blocks("docs/fine-tuning.md") if language == "json")
    for name in ["train.jsonl", "more.jsonl", "test.jsonl"]:
        (folder / name).write_text(examples)
    (folder / "stories.csv").write_text("title,story\nTea,It was hot.\n")
    (folder / "texts.jsonl").write_text(
        "".join(json.dumps({"text": f"{count} teas. " * 9}) + "\n" for count in range(40))
    )
    call = {"type": "function", "function": {"name": "brew", "arguments": "{}"}}
    answer = {"role": "assistant", "reasoning_content": "They want tea.", "tool_calls": [call]}
    tool = {"type": "function", "function": {"name": "brew"}}
    chat = {"messages": [{"role": "user", "content": "Tea, please"}, answer], "tools": [tool]}
    (folder / "tools.jsonl").write_text(json.dumps(chat))


@pytest.mark.slow
@pytest.mark.unsanitized
def test_the_guides_to_fine_tuning_and_serving(reader, tiny_model, tmp_path):
    def shorten_pretraining(commands):
        return re.sub(r"--(train-iters|eval-iters|micro-batch-size) \d+", r"--\1 1", commands)

    write_the_guides_data(tmp_path)
    reader.setup.append('export PATH="$PWD/build/bin:$PATH"')
    reader.follow("docs/fine-tuning.md", shorten_pretraining)
    assert (tmp_path / "runs/gpt/model.safetensors").is_file()
    reader.follow("docs/serving.md")
    # The page's prose gives these files to llama.cpp.
    for file in re.findall(r"gguf/\w+/\w+\.gguf", (ROOT / "docs/serving.md").read_text()):
        assert (tmp_path / file).is_file()


@pytest.mark.slow
def test_the_tutorial_prints_what_it_shows_with_the_real_model(reader, download):
    download(MODEL)
    for printed, shown in reader.follow("docs/tutorial.md"):
        assert missing_lines(shown, printed) == [], printed
