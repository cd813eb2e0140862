"""scripts/check_layers.py, on small trees of sources."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / "scripts/check_layers.py"


def check(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return subprocess.run([sys.executable, SCRIPT, root], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("name", "line", "complaint"),
    [
        ("train/loop.cpp", '#include "workflows/run/plan.h"', "train/ must not depend on workflows/"),
        ("data/readers/csv.h", '#include "../../cli/program.h"', "data/ must not depend on cli/"),
        ("workflows/run/run.cpp", "sigaction(SIGINT, &action, nullptr);", "signal handler"),
        ("server/server.cpp", "std::signal(SIGTERM, [](int) {});", "signal handler"),
        ("parallel/watch.cpp", "if (lost) _exit(1);", "end the process"),
        ("kernels/cuda/norm.cu", "std::abort();", "end the process"),
        ("misc/helpers.h", "", "is in no layer"),
        ("data/load.cpp", 'throw InputError("raise --max-length");', "spell a flag, such as --max-length"),
        ("data/load.cpp", '\nlog::warn("a {} "\n  "b; give --{}", name);', "load.cpp:2: only cli/ may spell a flag"),
        ("data/load.cpp", 'auto help = R"(give "it" to\n--system)";', "spell a flag, such as --system"),
        ("data/load.cpp", 'if (c == \'"\') return "--" + option.name;', "spell a flag"),
        ("data/load.cpp", 'return "`graft data --limit 3` shows it; raise --seed";', "such as --seed"),
        ("data/load.cpp", 'return "graft train needs more memory, so raise --max-memory";', "such as --max-memory"),
        ("export/vllm.cpp", 'return "train with --lora-rank";', "such as --lora-rank"),
    ],
)
def test_a_broken_rule_fails_and_names_the_file(tmp_path, name, line, complaint):
    result = check(tmp_path, {"cli/program.h": "", name: line})
    assert result.returncode == 1
    assert result.stderr.startswith(name) and complaint in result.stderr


def test_what_only_looks_like_a_broken_rule_passes(tmp_path):
    files = {
        "cli/main.cpp": '#include "base/log.h"\nsigaction(SIGINT, &action, nullptr);\n_exit(0);',
        "base/process.cpp": "std::signal(SIGCHLD, SIG_DFL);\n_exit(127);",
        "train/loop.cpp": 'hooks.signal();\nrequest->abort();\nstop_at_exit();\nlog("exit(1)");  // Never exit(1).',
        "cli/train.cpp": 'throw InputError("--output is required");',
        "export/vllm.cpp": 'flags = {"--enable-lora"};  // See "--to".',
        "hub/cache.cpp": 'name = format("{}--{}", a, b); at = name.find("--"); --at; card = "---\\nmodels--a";',
        "data/load.cpp": 'log("`graft export --dtype fp32` or\\n    graft generate --model . "\n"--prompt Once");',
    }
    result = check(tmp_path, files)
    assert (result.returncode, result.stderr) == (0, "")
