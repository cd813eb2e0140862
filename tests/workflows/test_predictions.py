"""`generate --data` and `eval`'s findings for each row, against transformers and PEFT."""

import csv
import json
import shutil
import signal
import subprocess

import peft
import pytest
import yaml
from export_harness import BASE_TEMPLATE, make_chat_model, prompt_ids, reply
from harness import Graft, load_model, mean_loss, write_rows
from serving_harness import wait_for

ANSWERS = {"a": "red", "b": "blue", "c": "=1+1", "d": '{"x": 1, "y": [2]}', "e": "-5"}


@pytest.fixture(scope="module")
def run(build, tmp_path_factory):
    """A run that knows ANSWERS, and was given its prompts through a template."""
    folder = tmp_path_factory.mktemp("taught")
    data = write_rows(folder / "rows.jsonl", [{"key": key, "label": label} for key, label in ANSWERS.items()])
    options = {"prompt_template": "{{ key }}?", "completion_template": "{{ label }}", "max_steps": 150, "lr": 0.01}
    Graft(build, folder)("train", model=make_chat_model(folder / "model"), data=data, output=folder / "run", **options)
    return folder / "run"


def lines_of(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def adapted(run):
    return peft.PeftModel.from_pretrained(load_model(run.parent / "model"), run)


def test_rows_keep_their_order_and_their_columns(graft, tmp_path, run):
    rows = [{"id": number, "key": "abcde"[number * 7 % 5], "note": {"é": [number]}} for number in range(300)]
    graft("generate", adapter=run, data=write_rows(tmp_path / "in.jsonl", rows), output=tmp_path / "out.jsonl")
    assert lines_of(tmp_path / "out.jsonl") == [row | {"prediction": ANSWERS[row["key"]]} for row in rows]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_every_shape_gives_transformers_reply_with_or_without_its_answer(graft, tmp_path, run):
    question = {"role": "user", "content": "Why so?"}
    ids = prompt_ids(run, "Why so?")
    rows = [{"prompt": "Why so?"}, {"question": "Why so?", "answer": "No"}, {"text": "Why so?"}, {"input_ids": ids}]
    rows += [{"messages": [question]}, {"messages": [question, {"role": "assistant", "content": "No"}]}]
    rows += [
        {"input_ids": [*ids, 5, 6], "labels": [-100] * len(ids) + [5, 6]},
        {"instruction": "Why so?", "output": None},
    ]
    printed = graft(
        "generate", adapter=run, data=write_rows(tmp_path / "in.jsonl", rows), max_tokens=24, precision="fp32"
    )
    expected = reply(adapted(run), run, "Why so?").removesuffix("</s>")
    assert [json.loads(line)["prediction"] for line in printed.stdout.splitlines()] == [expected] * len(rows)


def test_a_formula_stays_text_in_a_spreadsheet(graft, tmp_path, run):
    rows = [{"key": "c", "=name": '\t@x;"=y"'}, {"key": "e", "other": -1.5}, {"key": "d", "other": "-2+3"}]
    graft("generate", adapter=run, data=write_rows(tmp_path / "in.jsonl", rows), output=tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file)) == [
            ["key", "'=name", "other", "prediction"],
            ["c", '\'\t@x;"=y"', "", "'=1+1"],
            ["e", "", "-1.5", "-5"],
            ["d", "", "'-2+3", ANSWERS["d"]],
        ]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interruption_loses_no_finished_row(graft, tmp_path, run, stop):
    rows = [{"id": number, "key": "abcde"[number % 5]} for number in range(20_000)]
    output, journal = tmp_path / "out.jsonl", tmp_path / ".out.jsonl.unfinished"
    options = {"adapter": run, "data": write_rows(tmp_path / "in.jsonl", rows), "output": output, "threads": 1}
    with subprocess.Popen(graft.command("generate", **options), stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: journal.exists() and journal.read_text().count("\n") > 50, "some replies")
        process.send_signal(stop)
    finished = journal.read_text().count("\n") - 1
    assert 50 <= finished < len(rows)
    expected = [row | {"prediction": ANSWERS[row["key"]]} for row in rows]
    if stop == signal.SIGINT:
        assert process.returncode == 130
        saved = lines_of(output)
        assert len(saved) == finished and saved == [expected[number] for number in sorted(row["id"] for row in saved)]
    assert f"continuing after the {finished:,} rows" in graft("generate", **options).stderr
    assert lines_of(output) == expected and not journal.exists()


@pytest.mark.parametrize(
    ("rows", "output", "named"),
    [
        ([{"key": "a"}, {"other": "b"}], "out.jsonl", "in.jsonl:2"),
        ([{"prompt": "a" * 200}], "out.jsonl", "but the model takes 128"),
        ([{"key": "a", "prediction": "old"}], "out.jsonl", "rename it"),
        ([{"key": "a"}], "in.jsonl", "is the data itself"),
        ([{"key": "a"}], "out.txt", "ends in .jsonl or .csv"),
    ],
)
def test_bad_input_stops_before_any_reply(graft, tmp_path, run, rows, output, named):
    data = write_rows(tmp_path / "in.jsonl", rows)
    assert named in graft("generate", 2, adapter=run, data=data, output=tmp_path / output).stderr
    assert list(tmp_path.iterdir()) == [data] and lines_of(data) == rows


def test_each_rows_loss_prediction_and_verdict_beside_the_bases(graft, tmp_path, run):
    labels = [("a", "red"), ("b", "red"), ("d", '{"y":[2.0],"x":1}'), ("d", '{"x": 1, "y": ["2"]}'), ("e", "-5.0")]
    data = write_rows(tmp_path / "in.jsonl", [{"key": key, "label": label} for key, label in labels])
    result = graft.json("eval", adapter=run, data=data, generate=True, output=tmp_path / "out.jsonl", precision="fp32")
    rows = lines_of(tmp_path / "out.jsonl")
    assert [row["verdict"] for row in rows] == ["right", "wrong", "right", "wrong", "wrong"]
    models = {"loss": adapted(run), "base_loss": load_model(run.parent / "model")}
    encoded = graft(
        "data",
        model=run.parent / "model",
        data=data,
        json=True,
        prompt_template="{{ key }}?",
        columns="completion=label",
    )
    for number, (row, (key, label), ids) in enumerate(zip(rows, labels, encoded.stdout.splitlines(), strict=True), 1):
        assert (row["row"], row["prompt"], row["answer"]) == (f"{data}:{number}", f"{key}?", label)
        assert (row["prediction"], row["base_verdict"]) == (ANSWERS[key], "wrong")
        for name, model in models.items():
            assert row[name] == pytest.approx(mean_loss(model, [json.loads(ids)]).item(), rel=1e-3, abs=1e-5)
    assert (result["exact_match"], result["base"]["exact_match"]) == (0.4, 0)
    wrong = sorted((row for row in rows if row["verdict"] == "wrong"), key=lambda row: -row["loss"])
    assert result["worst"] == wrong and "confusion" not in result


def test_a_few_labels_get_a_confusion_table(graft, tmp_path, run):
    labels = [("a", "red"), ("a", "red"), ("a", "blue"), ("b", "blue"), ("e", "blue")]
    data = write_rows(tmp_path / "in.jsonl", [{"key": key, "label": label} for key, label in labels])
    result = graft.json("eval", adapter=run, data=data, generate=True, no_base=True)
    assert result["confusion"] == {"red": {"red": 2}, "blue": {"red": 1, "blue": 1, "(other)": 1}}
    assert "base" not in result
    table = [line.split() for line in graft("eval", adapter=run, data=data, generate=True).stdout.splitlines()]
    assert ["blue", "1", "1", "1"] in table and ["red", "0", "2", "0"] in table


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("held_out", ["eval_split", "eval_data"])
def test_the_default_is_the_runs_own_validation_rows(graft, tmp_path, run, method, held_out):
    rows = [{"prompt": f"{number}?", "completion": str(number % 3)} for number in range(30)]
    data, own = write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "run"
    validation = write_rows(tmp_path / "held.jsonl", rows[:4]) if held_out == "eval_data" else data
    options = {"model": run.parent / "model", "data": data, "output": own, "method": method, "seed": 7, "lr": 3e-3}
    options[held_out] = 0.3 if held_out == "eval_split" else validation
    trained = graft.json("train", max_steps=10, precision="fp32", **options)
    result = graft.json("eval", adapter=own, precision="fp32")
    assert result["loss"] == pytest.approx(trained["eval_loss"], rel=1e-5)
    assert result["base"]["loss"] == pytest.approx(trained["start_eval_loss"], rel=1e-5)

    metadata = yaml.safe_load((own / "README.md").read_text().split("---\n")[1])
    assert metadata["model-index"][0]["results"][0]["metrics"][0]["value"] == round(trained["eval_loss"], 4)
    assert "--system needs --data" in graft("eval", 2, adapter=own, system="Be brief").stderr
    write_rows(validation, [{"prompt": "new", "completion": "row"}, *lines_of(validation)])
    assert "no longer gives the rows" in graft("eval", 2, adapter=own).stderr


@pytest.mark.parametrize("clock", ["%d %b %Y", "%F %H:%M:%S.%f"])
def test_a_template_with_the_date_gives_the_same_rows_on_another_day(graft, tmp_path, run, monkeypatch, clock):
    template = tmp_path / "dated.jinja"
    template.write_text(
        f"{{% if strftime_now is defined %}}{{{{ strftime_now('{clock}') }}}}{{% endif %}}" + BASE_TEMPLATE
    )
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"{n}?", "completion": "Yes"} for n in range(10)])
    options = {"model": run.parent / "model", "data": data, "chat_template": template, "eval_split": 0.2}
    options |= {"output": tmp_path / "run", "resume": True, "precision": "fp32"}
    monkeypatch.setenv("TZ", "WEST+12")
    graft("train", max_steps=2, **options)
    monkeypatch.setenv("TZ", "EAST-14")  # It is 26 hours later there.
    trained = graft.json("train", max_steps=3, **options)
    assert graft.json("eval", adapter=tmp_path / "run", precision="fp32")["loss"] == pytest.approx(trained["eval_loss"])


def test_a_random_models_bytes_become_valid_text(graft, tmp_path, run):
    data = write_rows(tmp_path / "in.jsonl", [{"prompt": f"{n}?", "completion": "é" * 9} for n in range(5)])
    for command, options in [("generate", {"max_tokens": 20}), ("eval", {"generate": True})]:
        graft(command, model=run.parent / "model", data=data, output=tmp_path / "out.csv", **options)
        assert "\ufffd" in (tmp_path / "out.csv").read_text()


def test_without_validation_rows_it_asks_for_data(graft, run):
    assert "--data is required" in graft("eval", 2, adapter=run).stderr
    assert "--data is required" in graft("eval", 2, model=run.parent / "model").stderr


def test_the_card_follows_a_longer_run_unless_it_was_edited(graft, tmp_path, tiny, rows_file):
    from huggingface_hub import ModelCard

    run = tmp_path / "run"
    options = {"model": tiny("llama"), "data": rows_file, "output": run, "eval_split": 0.3, "resume": True}
    graft("train", max_steps=2, **options)
    first = (run / "README.md").read_text()
    graft("train", max_steps=4, **options)
    (run / "README.md").write_text(first)  # As if that start had been killed before it saved its result.
    result = graft.json("train", max_steps=6, **options)
    assert ModelCard.load(run / "README.md").data.eval_results[0].metric_value == round(result["eval_loss"], 4)
    (run / "README.md").write_text("My words.\n" + first)
    graft("train", max_steps=8, **options)
    assert (run / "README.md").read_text().startswith("My words.")


def test_the_report_shows_replies_before_and_after(graft, tmp_path, run, browser):
    graft("report", runs=run, samples=5, output=tmp_path / "page.html")
    page = browser.new_page()
    page.goto((tmp_path / "page.html").as_uri())
    _, *rows = page.evaluate("[...samples0.rows].map(row => [...row.cells].map(cell => cell.textContent))")
    assert [(prompt, answer, after) for prompt, answer, _, after in rows] == [
        (f"{k}?", a, a) for k, a in ANSWERS.items()
    ]
    assert all(before != after for *_, before, after in rows)

    # A run from somebody else may name any file.
    copy = shutil.copytree(run, tmp_path / "copy")
    secret = write_rows(tmp_path / "secret.jsonl", [{"key": "secret", "label": "words"}])
    (copy / "run.yaml").write_text((run / "run.yaml").read_text().replace(str(run.parent / "rows.jsonl"), str(secret)))
    assert "no sample replies" in graft("report", runs=copy, output=tmp_path / "page.html").stderr
    assert "words" not in (tmp_path / "page.html").read_text()
