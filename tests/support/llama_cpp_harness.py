"""The real llama.cpp: its library for logits and ids, and its server for chats."""

import contextlib
import ctypes as c
import functools
import http.client
import json
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch

PREFIX = Path(sys.prefix)
POINTER = c.c_void_p


def to_gguf(graft, source, name, merge=False, **options):
    """Exports into the test's folder `name`. Returns the GGUF file and the command's standard error."""
    output = graft.scratch / name
    result = graft("export", adapter=source, to="gguf", merge=merge, output=output, **options)
    return output / ("model.gguf" if merge else "adapter.gguf"), result.stderr


def refusal(graft, source, merge=False, **options):
    file, message = to_gguf(graft, source, "refused", merge, status=2, **options)
    assert not file.parent.exists()
    return message


@functools.cache
def struct(name):
    """Builds a ctypes structure from the installed llama.h, since the fields change between releases."""
    header = re.sub(r"//.*", "", (PREFIX / "include" / "llama.h").read_text())
    plain = {"bool": c.c_bool, "float": c.c_float, "size_t": c.c_size_t, "int32_t": c.c_int32, "uint32_t": c.c_uint32}
    fields = []
    for kind, field in re.findall(r"(\w[^;]*?)\s*(\w+);", re.search(rf"struct {name} {{(.*?)}}", header, re.S)[1]):
        is_pointer = "*" in kind or kind.endswith("_callback")
        fields.append((field, POINTER if is_pointer else c.c_int if kind.startswith("enum") else plain[kind]))
    return type(name, (c.Structure,), {"_fields_": fields})


@c.CFUNCTYPE(None, c.c_int, c.c_char_p, POINTER)
def log_errors(level, text, _):
    if level == 4:
        print(text.decode(errors="replace"), end="")


@functools.cache
def library():
    llama = c.CDLL(str(PREFIX / "lib" / "libllama.so"))
    llama.llama_log_set(log_errors, None)
    llama.llama_backend_init()
    return llama


def call(name, result, *arguments):
    function = getattr(library(), "llama_" + name)
    function.restype = result
    value = function(*arguments)
    if result is POINTER:
        assert value, f"llama_{name} failed"
        return POINTER(value)
    return value


class Model:
    def __init__(self, file):
        parameters = call("model_default_params", struct("llama_model_params"))
        parameters.n_gpu_layers = 0
        self.model = call("model_load_from_file", POINTER, bytes(file), parameters)
        self.vocab = call("model_get_vocab", POINTER, self.model)
        self.size = call("vocab_n_tokens", c.c_int32, self.vocab)
        self.context_length = call("model_n_ctx_train", c.c_int32, self.model)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        call("model_free", None, self.model)

    def logits(self, ids, adapter=None, context=0):
        """Returns the logits, with the KV cache and attention in f32."""
        parameters = call("context_default_params", struct("llama_context_params"))
        parameters.n_ctx, parameters.n_threads, parameters.n_threads_batch = context, 1, 1
        parameters.type_k = parameters.type_v = parameters.flash_attn_type = 0
        parameters.op_offload = False
        with contextlib.ExitStack() as stack:
            session = call("init_from_model", POINTER, self.model, parameters)
            stack.callback(call, "free", None, session)
            if adapter:
                lora = call("adapter_lora_init", POINTER, self.model, bytes(adapter))
                scale = c.byref(c.c_float(1))
                assert call("set_adapters_lora", c.c_int32, session, c.byref(lora), c.c_size_t(1), scale) == 0
            tokens, wanted = np.array(ids, np.int32), np.ones(len(ids), np.int8)
            batch = struct("llama_batch")(n_tokens=len(ids), token=tokens.ctypes.data, logits=wanted.ctypes.data)
            assert call("decode", c.c_int32, session, batch) == 0
            logits = call("get_logits", c.POINTER(c.c_float), session)
            return torch.tensor(np.ctypeslib.as_array(logits, (len(ids), self.size)))

    def encode(self, text, automatic=True):
        data = text.encode()
        ids = (c.c_int32 * (4 * len(data) + 8))()
        return ids[: call("tokenize", c.c_int32, self.vocab, data, len(data), ids, len(ids), automatic, True)]

    def piece(self, token, special=True):
        text = c.create_string_buffer(1024)
        return c.string_at(text, call("token_to_piece", c.c_int32, self.vocab, token, text, len(text), 0, special))

    def stops(self):
        return {token for token in range(self.size) if call("vocab_is_eog", c.c_bool, self.vocab, token)}


class Server:
    def __init__(self, port):
        self.port = port

    def request(self, route, **body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request("POST" if body else "GET", route, json.dumps(body) if body else None)
            return json.load(connection.getresponse())

    def is_ready(self):
        with contextlib.suppress(ConnectionError):
            return self.request("/health").get("status") == "ok"

    def prompt_ids(self, messages):
        """Returns a chat's ids, as the server renders and encodes it before it answers."""
        prompt = self.request("/apply-template", messages=messages)["prompt"]
        return self.request("/tokenize", content=prompt, add_special=True)["tokens"]

    def answer(self, prompt, **options):
        messages = [{"role": "user", "content": prompt}]
        choice = self.request("/v1/chat/completions", messages=messages, temperature=0, **options)["choices"][0]
        return {"text": choice["message"]["content"], "finish_reason": choice["finish_reason"]}


@contextlib.contextmanager
def serve(model, *flags, folder=None):
    with socket.create_server(("127.0.0.1", 0)) as free:
        server = Server(free.getsockname()[1])
    command = [PREFIX / "bin" / "llama-server", "-m", model, "--host", "127.0.0.1", "--port", str(server.port)]
    command += ["--offline", "--device", "none", "--no-warmup", "-c", "256", "-np", "1", "-t", "1", *flags]
    log = model.with_suffix(".log")
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output, cwd=folder) as process:
        try:
            while not server.is_ready():
                assert process.poll() is None, log.read_text(errors="replace")
                time.sleep(0.02)
            yield server
        finally:
            process.kill()
            log.unlink()


def quantize(file, kind, *flags):
    """Returns a copy of the file in another type, made by llama.cpp. The type F32 dequantises."""
    output = file.with_name(f"{file.stem}-{kind}.gguf")
    command = [PREFIX / "bin" / "llama-quantize", "--allow-requantize", *flags, file, output, kind, "2"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr[-2000:]
    return output
