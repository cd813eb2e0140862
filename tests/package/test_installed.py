"""Each way to install, from a clone of the last commit that is then deleted. `make package-check` runs it."""

import contextlib
import http.server
import json
import os
import re
import shutil
import signal
import ssl
import subprocess
import sys
import threading
import urllib.request
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
ENVIRONMENTS = Path(sys.prefix).parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = [{"prompt": f"What is {n} and {n}?", "completion": f"It is {2 * n}."} for n in range(4)]

JOB = """
import ssl, sys  # Python's own OpenSSL is loaded before the module's.
from graft.trainer import GraftTrainer, TrainerClient

client = TrainerClient()
options = {"max_steps": 2, "batch_size": 2}
name = client.train(trainer=GraftTrainer(model=sys.argv[1], data="rows.jsonl", options=options))
job = client.wait_for_job_status(name, {"Complete", "Failed"}, polling_interval=0.5)
assert job.status == "Complete", list(client.get_job_logs(name))
print(job.workspace)
"""


def run(*command, **variables):
    """As in the shell that called make, without this environment's programs and compiler."""
    inherited = {name: value for name, value in os.environ.items() if name not in ("CC", "CXX", "CMAKE_PREFIX_PATH")}
    inherited["PATH"] = inherited["PATH"].removeprefix(f"{sys.prefix}/bin:")
    subprocess.run(command, env=inherited | variables, check=True)


def create(prefix, *arguments):
    tools = [*map(shutil.which, ("micromamba", "mamba", "conda")), *ENVIRONMENTS.glob("micromamba-*")]
    run(next(filter(None, tools)), "create", "--yes", "--prefix", prefix, *arguments, "--channel", "conda-forge")


def pip_install(venv, version, *what, **variables):
    python = venv.with_name(f"python{version}")
    create(python, f"python={version}")
    run(python / "bin/python", "-m", "venv", venv)
    run(venv / "bin/pip", "install", "--no-cache-dir", *what, **variables)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    gone = folder / "gone"
    clone = gone / "graft"
    try:
        run("git", "clone", "--quiet", ROOT.as_uri(), clone)
        run("make", "-C", clone, "package", "install", f"PREFIX={folder / 'a tree'}")
        create(folder / "conda", "graft", "--channel", (clone / "dist/conda").as_uri())
        (wheel,) = clone.glob("dist/*-abi3-manylinux*.whl")
        pip_install(folder / "wheel", "3.14", wheel)  # Not the Python that built it.
        pip_install(folder / "git", "3.10", f"git+{clone.as_uri()}", GRAFT_CACHE=str(gone / "cache"))
        pip_install(folder / "engine wheels", "3.13", "torch", "pyarrow")
        before = subprocess.check_output([folder / "engine wheels/bin/pip", "freeze"], text=True).splitlines()
        run(
            folder / "engine wheels/bin/pip",
            "install",
            "--no-index",
            "--find-links",
            clone / "dist",
            "graft-llm[train]",
        )
        after = subprocess.check_output([folder / "engine wheels/bin/pip", "freeze"], text=True).splitlines()
        assert [line for line in after if not line.startswith("graft")] == before
        assert all(wheel.stat().st_size < 100e6 for wheel in clone.glob("dist/*.whl"))
        shutil.rmtree(gone)
        yield folder
    finally:
        shutil.rmtree(folder)  # It is large.


class User:
    """Has an empty home, and no variables but those that lead to the hub. What its programs open is recorded."""

    def __init__(self, home, *prefixes):
        self.home, self.traces = home, []
        wanted = re.compile(r"HF_ENDPOINT|HF_HUB_\w+_TIMEOUT|(https?|all|no)_proxy", re.IGNORECASE)
        self.variables = {name: value for name, value in os.environ.items() if wanted.fullmatch(name)}
        self.variables |= {"HOME": home, "PATH": "".join(f"{prefix}/bin:" for prefix in prefixes) + "/usr/bin:/bin"}
        (home / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))

    @contextlib.contextmanager
    def start(self, *command):
        self.traces.append(self.home / f"trace-{len(self.traces)}")
        strace = [shutil.which("strace"), "-fz", "--seccomp-bpf", "--trace=/^open,execve", "-o", self.traces[-1]]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen([*strace, *command], env=self.variables, cwd=self.home, process_group=0, **output) as it:
            try:
                yield it
            finally:
                if it.poll() is None:
                    os.killpg(it.pid, signal.SIGTERM)

    def run(self, *command, status=0):
        with self.start(*command) as process:
            output, _ = process.communicate(timeout=900)
        assert process.returncode == status, output
        return output

    def assert_independent(self, library):
        opened = {path for trace in self.traces for path in re.findall(r'"(/[^"]*)"', trace.read_text())}
        assert any(library in path for path in opened)
        from_the_build = {path for path in opened if path.startswith((f"{ROOT}/", f"{ENVIRONMENTS}/"))}
        # OpenSSL reads its settings from where it was first installed, if they are still there.
        assert {path for path in from_the_build if not path.endswith("/ssl/openssl.cnf")} == set()


API = """
import graft, json, sys
rows = [json.loads(line) for line in open("rows.jsonl")]
run = graft.train(model=sys.argv[1], data=rows, eval_data=rows[:2], output="python", max_steps=2)
assert graft.evaluate(adapter=run)["loss"] < run.result["start_eval_loss"]
assert "Paris" in graft.generate(adapter=run, prompts="What is the capital of France?", max_tokens=16)
assert graft.export(run, to="gguf", merge=True, output="gguf")["modelfile"]
"""


def test_the_python_api(installed, tmp_path):
    use_the_python_api(installed, "engine wheels", tmp_path)


def test_the_engine_from_a_git_url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    run("git", "clone", "--quiet", ROOT.as_uri(), folder / "gone")
    pip_install(folder / "engine from git", "3.11", f"graft-llm[train] @ git+file://localhost{folder}/gone")
    shutil.rmtree(folder / "gone")
    use_the_python_api(folder, "engine from git", tmp_path_factory.mktemp("home"))
    fine_tune_and_serve(folder, "engine from git", tmp_path_factory.mktemp("home"))
    shutil.rmtree(folder)


def use_the_python_api(installed, way, tmp_path):
    user = User(tmp_path, installed / way)
    if way == "engine wheels":  # Its libraries have the names of the engine's own.
        (user.variables["LD_LIBRARY_PATH"],) = installed.glob(f"{way}/lib/*/site-packages/torch/lib")
    user.run("python", "-c", "import torch, pyarrow" * (way == "engine wheels") + API, MODEL)
    user.assert_independent("graft_engine/bin/../lib/graft/libtorch_cpu")
    shutil.rmtree(tmp_path / ".cache")


def test_wheels_of_two_builds_are_one_clear_error(installed, tmp_path):
    (mark,) = installed.glob("engine wheels/lib/*/site-packages/graft_engine/builds/graft-llm-engine-libtorch")
    build = mark.read_text()
    mark.write_text("another")
    try:
        assert "is from another build" in User(tmp_path, installed / "engine wheels").run("graft", "doctor", status=1)
    finally:
        mark.write_text(build)


@pytest.mark.parametrize("way", ["conda", "a tree", "engine wheels"])
def test_the_programs_fine_tune_and_serve(installed, way, tmp_path):
    fine_tune_and_serve(installed, way, tmp_path)


def fine_tune_and_serve(installed, way, tmp_path):
    user = User(tmp_path, installed / way)
    user.run("graft", "train", "--model", MODEL, "--data", "rows.jsonl", "--output", "run", "--max-steps", "2")
    assert (tmp_path / "run/adapter_model.safetensors").exists()

    with user.start("graft", "serve", "run", "--port", "0") as server:
        url = next(found[1] for line in server.stdout if (found := re.match(r"Serving .+ at (\S+)", line)))
        question = {"role": "user", "content": "What is the capital of France?"}
        body = json.dumps({"model": "run", "messages": [question], "temperature": 0, "max_tokens": 16}).encode()
        request = urllib.request.Request(f"{url}/v1/chat/completions", body, {"Content-Type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as reply:
            assert "Paris" in json.load(reply)["choices"][0]["message"]["content"]

    assert "The base: loss" in user.run("graft", "eval", "--adapter", "run", "--data", "rows.jsonl")
    user.run("graft", "export", "run", "--to", "merged", "--output", "merged")
    assert "lora_finetune_single_device" in user.run("tune", "ls")
    user.assert_independent("libtorch_cpu")
    shutil.rmtree(tmp_path / ".cache")


@pytest.mark.parametrize("way", ["conda", "a tree"])
def test_bash_completion_finds_the_script(installed, way, tmp_path):
    user = User(tmp_path, installed / way)
    user.variables["XDG_DATA_DIRS"] = installed / way / "share"
    script = 'source "$0"; _completion_loader graft; complete -p graft'
    assert "-F _graft" in user.run("bash", "-c", script, f"{sys.prefix}/share/bash-completion/bash_completion")


@pytest.mark.parametrize(("way", "programs"), [("wheel", "conda"), ("git", "a tree")])
def test_the_python_client_runs_a_job(installed, way, programs, tmp_path):
    assert "make install" in User(tmp_path, installed / way).run("python", "-c", JOB, MODEL, status=1)

    user = User(tmp_path, installed / way, installed / programs)
    workspace = Path(user.run("python", "-c", JOB, MODEL).splitlines()[-1])
    assert (workspace / "output/adapter_model.safetensors").exists()
    user.assert_independent("graft_llm.libs/libcurl")
    shutil.rmtree(tmp_path / ".cache")


class NoJobs(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        self.send_response(200)
        self.send_header("Content-Length", "13")
        self.end_headers()
        self.wfile.write(b'{"items": []}')


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_the_python_client_speaks_tls(installed, way, tmp_path):
    """The local back end never calls the libcurl and OpenSSL that the module brings."""
    new = "req -x509 -newkey rsa:2048 -nodes -subj /CN=api -addext subjectAltName=IP:127.0.0.1 -keyout key -out pem"
    subprocess.run(["openssl", *new.split()], cwd=tmp_path, check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "pem", tmp_path / "key")
    with http.server.HTTPServer(("127.0.0.1", 0), NoJobs) as server:
        server.socket, server.asked = tls.wrap_socket(server.socket, server_side=True), []
        config = {
            "clusters": [{"name": "c", "cluster": {"server": f"https://127.0.0.1:{server.server_port}"}}],
            "users": [{"name": "u", "user": {"token": "none"}}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "x",
        }
        (tmp_path / "config").write_text(json.dumps(config))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        user = User(tmp_path, installed / way)
        user.variables |= {"KUBECONFIG": tmp_path / "config", "no_proxy": "127.0.0.1"}
        command = ["python", "-c", "import ssl, graft.trainer; print(graft.trainer.TrainerClient().list_jobs())"]
        try:
            assert "self-signed certificate" in user.run(*command, status=1)
            user.variables["SSL_CERT_FILE"] = tmp_path / "pem"
            assert user.run(*command) == "[]\n"
        finally:
            server.shutdown()
    assert any("trainjobs" in path for path in server.asked)
    user.assert_independent("graft_llm.libs/libssl")


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_the_wheel_has_its_licences(installed, way):
    (folder,) = installed.glob(f"{way}/lib/*/site-packages/graft_llm-*.dist-info/licenses")
    for name in ("libcurl", "openssl", "krb5", "fmt", "nlohmann_json", "xxhash", "nanobind", "robin-map"):
        assert any((folder / name).iterdir())


def test_all_have_one_version(installed, tmp_path):
    (version,) = re.findall(r"graft (\S+)", User(tmp_path, installed / "conda").run("graft", "--version"))
    assert len(list(installed.glob(f"conda/conda-meta/graft-{version}-*.json"))) == 1
    for way in ("wheel", "git"):
        assert list(installed.glob(f"{way}/lib/*/site-packages/graft_llm-{version}.dist-info"))
