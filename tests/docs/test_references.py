"""The manual's links, paths and flags lead somewhere, and its option tables are those of the programs."""

import re
import subprocess
import sys

import pytest
from manual import FENCED_BLOCK, ROOT, code_blocks

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
SOURCE_FOLDERS = [".ci", "bench", "cmake", "deploy", "env", "examples", "python", "scripts", "src", "tests"]
OTHER_PROGRAMS_FLAGS = {
    *["--bind-to", "--map-by", "--cpus-per-task", "--rdzv_endpoint", "--node_rank"],  # The launchers'.
    *["--chat-template-file", "--override-kv"],  # llama.cpp's.
    *["--calculate-per-token-loss", "--train-samples"],  # Megatron's.
    *["--build-arg", "--force-reinstall", "--hf-token"],  # buildah's, pip's and torchtune's.
}


def prose_of(page):
    return FENCED_BLOCK.sub("", page.read_text())


def code_spans_of(page):
    return re.findall(r"`([^`]*)`", prose_of(page))


def anchors_of(page):
    """As GitHub makes them: the heading in lower case, without punctuation, and with hyphens for spaces."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose_of(page)))
    return [target for target in targets if "://" not in target]


def resolves(target, origin):
    name, _, anchor = target.partition("#")
    path = origin.parent / name if name else origin
    return path.exists() and (not anchor or anchor in anchors_of(path))


def test_links_and_anchors_resolve():
    links = [(page, target) for page in PAGES for target in links_of(page)]
    assert any("#" in target for _, target in links)
    assert [f"{page.name}: {target}" for page, target in links if not resolves(target, page)] == []


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {index.parent / target for target in links_of(index)}
    assert set(ROOT.glob("docs/**/*.md")) - listed == {index}


def test_pages_that_code_and_messages_name_exist():
    files = [*ROOT.iterdir(), *(path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*"))]
    # What a release stored never changes, so it may name pages that have gone.
    files = [path for path in files if path.is_file() and not {"released", "__pycache__"} & set(path.parts)]
    mention = re.compile(r"(?<![\w/.-])docs/[\w/-]+\.md(?:#[\w-]+)?")
    named = [(path, target) for path in files for target in mention.findall(path.read_text(errors="replace"))]
    assert any(path.suffix == ".cpp" for path, _ in named)
    assert [f"{path}: {target}" for path, target in named if not resolves(target, ROOT / "README.md")] == []


def test_the_option_tables_are_up_to_date(build):
    command = [sys.executable, ROOT / "scripts/option_tables.py", build / "bin"]
    generated = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert (ROOT / "docs/options.md").read_text() == generated, "run `make docs`"


@pytest.fixture(scope="module")
def flags_of():
    """Each command's flags, from the first column of its option table."""
    _, *sections = (ROOT / "docs/options.md").read_text().split("\n## ")
    return {
        section.split("`")[1]: set(re.findall(r"--[\w-]+", " ".join(re.findall(r"^\| `(.*?)` \|", section, re.M))))
        for section in sections
    }


def test_the_option_tables_have_every_flag_of_the_help(build, flags_of):
    """This reads --help in another way than the generator does, so a flag that it drops is noticed."""
    assert {"graft train", "graft job submit", "tune run"} <= flags_of.keys()
    for command in (command for command in flags_of if command.startswith("graft ")):
        words = [build / "bin" / "graft", *command.split()[1:], "--help"]
        printed = subprocess.run(words, stdout=subprocess.PIPE, text=True, check=True).stdout
        assert set(re.findall(r"^ {10}(--[\w-]+)", printed, re.MULTILINE)) - flags_of[command] == {"--config"}, command


def test_the_examples_use_flags_that_exist(flags_of):
    blocks = [text for page in PAGES for language, text in code_blocks(page) if language == "sh"]
    lines = [" ".join(line.split()) for block in blocks for line in block.replace("\\\n", " ").splitlines()]
    # After `--` comes the command that a job runs.
    examples = [part for line in lines for part in line.split(" -- ") if part.startswith("graft ")]
    assert examples
    for example in examples:
        (command,) = (command for command in flags_of if f"{example} ".startswith(f"{command} "))
        assert set(re.findall(r"(?<= )--[\w-]+", example)) <= flags_of[command] | {"--config"}, example


def test_the_users_pages_name_only_flags_that_exist(flags_of):
    for_contributors = {"architecture.md", "gpu-kernels.md", "performance.md", "testing.md", "CHANGELOG.md"}
    spans = [span for page in PAGES if page.name not in for_contributors for span in code_spans_of(page)]
    named = {flag[0] for span in spans if (flag := re.match(r"--[a-z][\w-]*", span))}
    assert "--resume" in named
    assert named - {"--config", "--help"} - set().union(*flags_of.values()) - OTHER_PROGRAMS_FLAGS == set()


def test_the_manual_names_only_make_targets_that_exist():
    lines = [line for page in PAGES for _, block in code_blocks(page) for line in block.splitlines()]
    commands = lines + [span for page in PAGES for span in code_spans_of(page)]
    named = {target[1] for command in commands if (target := re.match(r"make ([a-z-]+)", command))}
    assert "gpu-check" in named
    assert named <= set(re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))


def test_other_trainers_keys_are_translated_to_options_that_exist(flags_of):
    translations, _ = (ROOT / "docs/migrating.md").read_text().split("## Defaults that differ")
    last_cells = [line.split(" | ")[-1] for line in translations.splitlines() if line.startswith("| ")]
    keys = {key[1] for cell in last_cells if (key := re.search(r"`(\w+)", cell))}
    assert {"lr", "lora_rank"} <= keys
    assert {"--" + key.replace("_", "-") for key in keys} <= flags_of["graft train"]
