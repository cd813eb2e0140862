"""Real models in llama.cpp."""

import pytest
from harness import Graft, load_model, logits_of, write_rows
from llama_cpp_harness import Model, serve, to_gguf
from text_harness import read_corpus, run_probe

CITIES = {"France": "Paris", "Japan": "Tokyo", "Peru": "Lima", "Kenya": "Nairobi", "Spain": "Madrid", "Cuba": "Havana"}
PROMPTS = ["Capital of Japan?", "Capital of Italy?"]  # Only the first is trained on.


def answers(server, **options):
    return [server.answer(prompt, max_tokens=12, **options) for prompt in PROMPTS]


@pytest.fixture(scope="module")
def tuned(build, smollm, tmp_path_factory):
    """Returns a run's folder, and Graft's own answers to PROMPTS."""
    graft = Graft(build, tmp_path_factory.mktemp("tuned"))
    rows = [{"prompt": f"Capital of {land}?", "completion": f"Arr, {city} it be!"} for land, city in CITIES.items()]
    run = graft.scratch / "run"
    graft("train", model=smollm, data=write_rows(graft.scratch / "rows.jsonl", rows), output=run, max_steps=16, lr=1e-3)
    replies = [graft.json("generate", adapter=run, prompt=prompt, max_tokens=12) for prompt in PROMPTS]
    assert replies[0]["text"] == "Arr, Tokyo it be!"
    return run, [{"text": reply["text"], "finish_reason": reply["finish_reason"]} for reply in replies]


@pytest.mark.unsanitized
def test_adapter_gives_grafts_text(graft, smollm, tuned):
    run, expected = tuned
    base = to_gguf(graft, smollm, "base", merge=True)[0]
    adapter, said = to_gguf(graft, run, "adapter")
    assert "warning" not in said and {file.name for file in adapter.parent.iterdir()} == {"adapter.gguf", "Modelfile"}
    with serve(base, "--lora", adapter) as server:
        assert answers(server) == expected
        assert server.answer(PROMPTS[0], max_tokens=2, lora=[{"id": 0, "scale": 0}])["text"][:3] != "Arr"
    base.unlink()


@pytest.mark.slow
@pytest.mark.unsanitized
@pytest.mark.parametrize("dtype", ["fp16", "bf16", "q8_0"])
def test_merged_model_gives_grafts_text(graft, tuned, dtype):
    run, expected = tuned
    file = to_gguf(graft, run, "merged", merge=True, dtype=dtype)[0]
    with serve(file) as server:
        assert answers(server) == expected
    file.unlink()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_ids_and_predictions(graft, build, download, shared_data, name):
    folder = download(name)
    texts = read_corpus(shared_data)[::20]
    file = to_gguf(graft, folder, "base", merge=True, dtype="fp32")[0]
    with Model(file) as model:
        for text, ours in zip(texts, run_probe(build, folder, texts).encoded, strict=True):
            assert model.encode(text) == ours.ids, ascii(text)
        ids = model.encode("The 1,204 ships left Lisbon on Tuesday, and by the end of the week they had")
        theirs = logits_of(load_model(folder), ids).log_softmax(-1)
        # GPT-2's GELU comes from ggml's table in f16.
        assert (model.logits(ids, context=256).log_softmax(-1) - theirs).abs().max() < (
            5e-2 if "gpt2" in name else 1e-3
        )
    file.unlink()
