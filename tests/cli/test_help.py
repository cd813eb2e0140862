"""--help, and completion in an interactive bash."""

import os
import re
import subprocess
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[2] / "src"


def output_of(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def help_pages(program, *command):
    """Of every command below this one."""
    text = output_of(program, *command, "--help")
    if command:
        yield " ".join([program.name, *command]), text
    if re.match(r"Usage: .* (COMMAND|ACTION) \[", text):
        for name in re.findall(r"^  (\w+)  ", text, re.MULTILINE):
            yield from help_pages(program, *command, name)


def test_every_command_has_an_example_on_one_line_with_its_own_flags(build, tmp_path):
    pages = dict([*help_pages(build / "bin" / "graft"), *help_pages(build / "bin" / "tune")])
    assert {"graft train", "graft report", "graft job", "graft job logs", "graft runtime get", "tune cp"} < set(pages)
    for command, text in pages.items():
        *above, example = text.splitlines()
        assert example.startswith("Example: ") and command in example, command
        for flag in re.findall(r"--[\w-]+", example.split(" -- ")[0]):
            assert re.search(rf"{flag}(?![\w-])", "\n".join(above)), (command, flag)
    for command in ["tune cp", "tune validate"]:  # They name a built-in config.
        words = pages[command].split("Example: tune ")[1].split()
        subprocess.run([build / "bin" / "tune", *words], cwd=tmp_path, check=True)


def test_bash_completes(build, tmp_path):
    (tmp_path / "my runs").mkdir()
    (tmp_path / "rows.jsonl").touch()
    cases = {
        "graft tr": "graft train ",
        "graft ro": "graft ro",
        "graft --v": "graft --version ",
        "graft train --lora-dr": "graft train --lora-dropout ",
        "graft train --resume --meth": "graft train --resume --method ",
        "graft train --method qd": "graft train --method qdora ",
        "graft train --method=qd": "graft train --method=qdora ",
        "graft train --method ro": "graft train --method ro",
        "graft train --lr ro": "graft train --lr ro",
        "graft train --data ro": "graft train --data rows.jsonl ",
        "graft train --data=ro": "graft train --data=rows.jsonl ",
        "graft report my": r"graft report my\ runs/",
        "graft job su": "graft job submit ",
        "graft job logs first --fo": "graft job logs first --follow ",
        "graft job submit --backend k": "graft job submit --backend kubernetes ",
        "graft job submit -- cat --backe": "graft job submit -- cat --backe",
        "graft job submit -- cat ro": "graft job submit -- cat rows.jsonl ",
    }
    # Control-T prints the line as it stands and clears it, so nothing that is typed runs.
    keys = """source <(graft completion bash)\nbind -x '"\\C-t": echo "$READLINE_LINE"; READLINE_LINE='\n"""
    result = subprocess.run(
        ["bash", "--norc", "-i"],
        input=keys + "".join(f"{typed}\t\x14" for typed in cases),
        env={"PATH": f"{build / 'bin'}:{os.defpath}", "HOME": str(tmp_path), "INPUTRC": os.devnull},
        cwd=tmp_path,
        start_new_session=True,
        capture_output=True,
        text=True,
    )
    assert result.stdout.splitlines() == list(cases.values()), result.stderr


def test_the_options_that_messages_name_exist(build):
    """Checks each literal name in a call of spell(), its value if the option has choices, and each whole command."""
    pages = dict(help_pages(build / "bin" / "graft"))
    choices = {}  # By option. An empty set stands for a command in which the option takes any value.
    for command in pages:
        for line in output_of(build / "bin" / "graft", *command.split()[1:], "--completions").splitlines():
            flag, _, *values = line.split()
            choices.setdefault(flag.removeprefix("--"), []).append(set(values))
    sources = {path.relative_to(SOURCES).as_posix(): path.read_text() for path in SOURCES.rglob("*.[ch]*")}
    call = re.compile(r'\bspell\(\s*"([^"]*)"(?:,\s*"([^"]*)"\s*\))?')
    named = [(place, *found) for place, text in sources.items() for found in call.findall(text)]
    named += [("tune", name, "") for name in re.findall(r'\{"([^"]*)", "', sources["cli/tune/spelling.cpp"])]
    assert len(named) > 200
    for place, name, value in named:
        assert name in choices, f"{place}: no command has the option {name}"
        assert not value or any(not each or value in each for each in choices[name]), f"{place}: {name} {value}"
    for place, text in sources.items():
        for command, rest in re.findall(r'[`" ](graft [a-z]+)( [^`"\n]*)', text):
            if command in pages and not place.startswith("cli/") and command != "graft job":
                for flag in re.findall(r"--[\w-]+", rest):
                    assert re.search(rf"{flag}(?![\w-])", pages[command]), (place, command, flag)


def test_long_lists_of_options_are_grouped_with_the_common_ones_first(build):
    for command in ["train", "eval", "generate", "export", "serve", "pretrain"]:
        text = output_of(build / "bin" / "graft", command, "--help")
        headings = re.findall(r"^(\w[\w ]+):$", text, re.MULTILINE)
        assert headings[0] == "Common options" and len(headings) > 3
        assert text.index("--model" if command != "export" else "--to") < text.index(headings[1] + ":")
