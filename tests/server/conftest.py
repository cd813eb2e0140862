"""A tiny chat model with adapters, and servers of it. Each test file gets its own."""

from types import SimpleNamespace

import pytest
import transformers
from export_harness import CUSTOM_TEMPLATE, TOKENS, make_chat_model
from harness import load_model, make_adapter
from server_harness import CONTEXT, KEY, MARKUP
from serving_harness import serve


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("server")
    model = make_chat_model(root / "model", max_position_embeddings=CONTEXT)
    inside = root / "adapters"
    make_adapter(inside / "a", model)
    make_adapter(inside / "b", model, r=16, lora_alpha=16, use_rslora=True)
    make_adapter(inside / "own", model, vocabulary=TOKENS + 1, modules_to_save=["embed_tokens", "lm_head"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, chat_template=CUSTOM_TEMPLATE)
    tokenizer.add_tokens([MARKUP])
    tokenizer.save_pretrained(inside / "own")
    return SimpleNamespace(root=root, model=model, inside=inside)


@pytest.fixture(scope="module")
def tokenizer(files):
    return transformers.AutoTokenizer.from_pretrained(files.model)


@pytest.fixture(scope="module")
def base(files):
    return load_model(files.model).eval()


@pytest.fixture(scope="module")
def start(build, files):
    def start(adapters=(), model=files.model, **options):
        usual = {"served_model_name": "base", "threads": 1, "kv_cache_memory_bytes": "256MiB"}
        return serve(build, model, {name: files.inside / name for name in adapters}, **usual | options)

    return start


@pytest.fixture(scope="module")
def server(start, files):
    with start(["a", "b", "own"], adapter_dir=files.inside) as server:
        yield server


@pytest.fixture(scope="module")
def small(start):
    """A server with an API key, and room for one running request and two in the queue."""
    with start(["a"], api_key=KEY, max_num_seqs=1, max_queue=2, max_body_size="64KiB") as server:
        yield server
