"""Data files as Python's csv, gzip and zipfile, openpyxl and pyarrow write them, against the same rows as JSON."""

import csv
import datetime
import decimal
import gzip
import io
import json
import random
import subprocess
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont
from openpyxl.utils.datetime import CALENDAR_MAC_1904, CALENDAR_WINDOWS_1900

PAIRS = [("null", "NA"), ("007", " 1.50 "), ('Say "café", then; stop', "one\ntwo\t<&> €"), ("_x_", "TRUE")]
HEADER = ["id", "prompt", "completion"]
TABLE = [HEADER, *([index, *pair] for index, pair in enumerate(PAIRS))]
JSON_LINES = "".join(json.dumps(dict(zip(HEADER, row, strict=True))) + "\n" for row in TABLE[1:]).encode()
COLUMNS = pa.Table.from_pylist([dict(zip(HEADER, row, strict=True)) for row in TABLE[1:]])


class Data:
    """Runs `graft data` with a model whose tokens are bytes, so that the ids spell the text."""

    def __init__(self, program, model):
        self.command = [program, "data", "--model", model]

    def run(self, data, *flags, status=0, piped=None):
        done = subprocess.run([*self.command, "--data", data, *flags], capture_output=True, input=piped, timeout=120)
        self.log = done.stderr.decode()
        assert done.returncode == status, self.log
        return done.stdout.decode()

    def pairs(self, data, *flags, piped=None):
        rows = [json.loads(line) for line in self.run(data, "--json", *flags, piped=piped).splitlines()]
        splits = [(bytes(row["input_ids"][:-1]), row["labels"].count(-100)) for row in rows]
        return [(text[:at].decode(), text[at:].decode()) for text, at in splits]

    def refusal(self, data):
        self.run(data, status=2)
        return self.log


@pytest.fixture(scope="module")
def data(build, tmp_path_factory):
    model = tmp_path_factory.mktemp("bytes")
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"</s>": 256}
    flags = dict.fromkeys(["normalized", "lstrip", "rstrip", "single_word"], False)
    files = {
        "config": {"model_type": "gpt2", "vocab_size": 257, "n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 256},
        "tokenizer_config": {"eos_token": "</s>"},
        "tokenizer": {
            "added_tokens": [{"id": 256, "content": "</s>", "special": True, **flags}],
            "decoder": {"type": "ByteFallback"},
            "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True},
        },
    }
    for name, content in files.items():
        (model / f"{name}.json").write_text(json.dumps(content))
    return Data(build / "bin" / "graft", model)


def csv_bytes(encoding="utf-8", **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(TABLE)
    return text.getvalue().encode(encoding)


def arrow_bytes(writer, **options):
    sink = io.BytesIO()
    with writer(sink, COLUMNS.schema, **options) as file:
        for batch in COLUMNS.to_batches(3):
            file.write_batch(batch)
    return sink.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return book


def xlsx_bytes(book, change=lambda name, content: content):
    plain, changed = io.BytesIO(), io.BytesIO()
    book.save(plain)
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(changed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in source.namelist():
            archive.writestr(name, change(name, source.read(name)))
    return changed.getvalue()


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


def written(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


FILES = {
    "excel.csv": csv_bytes("utf-8-sig"),
    "german.csv": csv_bytes(delimiter=";"),
    "quoted.tsv": csv_bytes(delimiter="\t", quoting=csv.QUOTE_ALL, lineterminator="\n"),
    "unicode.txt": csv_bytes("utf-16", delimiter="\t"),
    "table.csv.gz": gzip.compress(csv_bytes()),
    "joined.jsonl.gz": gzip.compress(JSON_LINES[:50]) + gzip.compress(JSON_LINES[50:]),
    "joined.jsonl.zst": zstd(JSON_LINES[:50]) + zstd(JSON_LINES[50:]),
    "stream.arrow": arrow_bytes(pa.ipc.new_stream),
    "file.feather": arrow_bytes(pa.ipc.new_file, options=pa.ipc.IpcWriteOptions(compression="lz4")),
    "rows.parquet": arrow_bytes(pa.parquet.ParquetWriter),
    "book.xlsx": xlsx_bytes(workbook(Rows=TABLE)),
}


@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_the_same_rows_from_a_file_and_a_pipe(data, tmp_path, name):
    assert data.pairs(written(tmp_path / name, FILES[name])) == PAIRS
    assert data.pairs("/dev/stdin", piped=FILES[name]) == PAIRS


@pytest.mark.parametrize("name", ["table.csv.gz", "joined.jsonl.zst", "stream.arrow", "file.feather", "book.xlsx"])
def test_a_damaged_file_is_refused_or_read_and_a_short_one_refused(data, tmp_path, name):
    whole = FILES[name]
    assert f"{name}: can't be" in data.refusal(written(tmp_path / name, whole[:-13]))
    generator = random.Random(0)
    for _ in range(2):
        damaged = bytearray(whole)
        damaged[generator.randrange(len(whole))] ^= 0xFF
        done = subprocess.run([*data.command, "--data", written(tmp_path / name, damaged)], capture_output=True)
        assert done.returncode == 0 or (done.returncode == 2 and name.encode() in done.stderr), done.stderr


def test_a_compressed_file_longer_than_the_buffer(data, tmp_path):
    rows = JSON_LINES + b" " * 3_000_000 + JSON_LINES
    written(tmp_path / "a.jsonl.gz", gzip.compress(rows))
    written(tmp_path / "b.jsonl.zst", zstd(rows))
    assert data.pairs(tmp_path) == PAIRS * 4


def test_a_file_that_unpacks_without_end_is_refused(data, tmp_path):
    assert "unpacks to over 256 MiB" in data.refusal(written(tmp_path / "a.zst", zstd(b" " * 2**20) * 300))
    book = bytearray(FILES["book.xlsx"])
    stated_size = book.rindex(b"xl/worksheets/sheet1.xml") - 22  # In the archive's directory.
    book[stated_size : stated_size + 4] = (2**30).to_bytes(4, "little")
    assert "unpacks to over 256 MiB" in data.refusal(written(tmp_path / "a.xlsx", book))
    entities = b'<!DOCTYPE x [<!ENTITY a "b">]>'
    book = xlsx_bytes(workbook(Rows=TABLE), lambda name, xml: entities + xml if "sheet1" in name else xml)
    assert "document type declaration" in data.refusal(written(tmp_path / "a.xlsx", book))


@pytest.mark.parametrize("dates", [CALENDAR_WINDOWS_1900, CALENDAR_MAC_1904, "iso"])
def test_a_workbooks_values_become_what_the_sheet_shows(data, tmp_path, dates):
    values = {
        "42": 42,
        "0.3": 0.1 + 0.2,
        "1234567890123": 1234567890123,
        "FALSE": False,
        "2024-02-29": datetime.date(2024, 2, 29),
        "1999-12-31 23:59:58": datetime.datetime(1999, 12, 31, 23, 59, 58),
        "7:05:00": datetime.time(7, 5),
        "plain bold": CellRichText("plain ", TextBlock(InlineFont(b=True), "bold")),
        "a\nb _x000D_ 😀": "a_x000D_\nb _x005F_x000D_ _xD83D__xDE00_",
        "36:00:00": datetime.timedelta(hours=36),
    }
    formatted = {
        "0.5 days": (0.5, '[Red]0.0 "days"'),
        "8%": (0.08, "0%"),
        "00501": (501, "00000"),
        "$9,876.50": (9876.5, '"$"#,##0.00'),
        "7 July 2021": (datetime.date(2021, 7, 7), "d mmmm yyyy"),
    }
    values |= {shown: value for shown, (value, _) in formatted.items()}
    book = workbook(Rows=[HEADER[1:], *(["Q", value] for value in values.values())])
    book.iso_dates = dates == "iso"
    book.epoch = CALENDAR_WINDOWS_1900 if book.iso_dates else dates
    for shown, (_, code) in formatted.items():
        book["Rows"].cell(list(values).index(shown) + 2, 2).number_format = code
    book["Rows"].merge_cells("A2:A4")
    assert data.pairs(written(tmp_path / "a.xlsx", xlsx_bytes(book))) == [("Q", text) for text in values]


def test_a_cell_that_cannot_be_shown_matters_only_where_it_is_used(data, tmp_path):
    book = workbook(Rows=[HEADER, [45000, "Q", 45000]])
    for code, cause in [("mm-dd-yy", "each computer shows in its own way"), ("[DBNum1]0", 'its format "[DBNum1]0"')]:
        book["Rows"]["A2"].number_format, book["Rows"]["C2"].number_format = code, "0"
        assert data.pairs(written(tmp_path / "a.xlsx", xlsx_bytes(book))) == [("Q", "45000")]
        book["Rows"]["C2"].number_format = code
        assert cause in data.refusal(written(tmp_path / "a.xlsx", xlsx_bytes(book)))


def test_a_sheets_totals_and_stray_cells_are_bad_rows(data, tmp_path):
    rows = [HEADER[1:], ["tea", 3], ["cake", 4], ["Total", 7], ["pie", 5, None, "or 6"]]
    file = written(tmp_path / "a.xlsx", xlsx_bytes(workbook(Rows=rows)))
    assert "row 4): is a row of totals" in data.refusal(file)
    assert data.pairs(file, "--skip-bad-rows") == [("tea", "3"), ("cake", "4")]
    assert 'row 5): "or 6" is in column 4, which has no name' in data.log


def test_arrows_dates_and_decimals_become_text(data, tmp_path):
    noon = datetime.datetime(2021, 7, 7, 12, 30)
    values = {
        "2021-07-07": pa.array([noon.date()]),
        "2021-07-07 12:30:00": pa.array([noon], pa.timestamp("ns")),
        "2021-07-07 12:30:00Z": pa.array([noon], pa.timestamp("us", "UTC")),
        "12:30:00.250": pa.array([noon.time().replace(microsecond=250_000)], pa.time32("ms")),
        "-1.50": pa.array([decimal.Decimal("-1.50")]),
    }
    for index, value in enumerate(values.values()):
        pa.parquet.write_table(pa.table({"prompt": ["Q"], "completion": value}), tmp_path / f"{index}.parquet")
    assert data.pairs(tmp_path) == [("Q", text) for text in values]


def test_shared_strings_leave_out_their_reading_aids(data, tmp_path):
    main = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
    strings = ["<t>prompt</t>", "<t>completion</t>", "<t>東京</t><rPh><t>トウキョウ</t></rPh>", "<r><t>a</t></r>" * 2]
    cells = [f'<x:c t="s"><x:v>{index}</x:v></x:c>' for index in range(4)]
    rows = "".join(f"<x:row>{cells[at]}{cells[at + 1]}</x:row>" for at in (0, 2))
    relation = '<Relationship Id="s" Type="http://x/sharedStrings" Target="/xl/strings.xml"/></Relationships>'

    def change(name, xml):
        if name.endswith("sheet1.xml"):
            return f'<x:worksheet xmlns:x="{main}"><x:sheetData>{rows}</x:sheetData></x:worksheet>'
        return xml.replace(b"</Relationships>", relation.encode()) if name.endswith("workbook.xml.rels") else xml

    file = written(tmp_path / "a.xlsx", xlsx_bytes(workbook(Rows=TABLE), change))
    with zipfile.ZipFile(file, "a") as archive:
        items = "".join(f"<si>{each}</si>" for each in strings)
        archive.writestr("xl/strings.xml", f'<sst xmlns="{main}">{items}</sst>')
    assert data.pairs(file) == [("東京", "aa")]


def test_the_sheet_with_the_columns_is_read(data, tmp_path):
    offset = [["A title"], [], *([None, *row] for row in TABLE)]
    book = workbook(Notes=[["Instruction"], ["Fill this in"]], Rows=offset, Old=TABLE, Empty=[])
    assert 'sheets "Rows" and "Old" both hold data' in data.refusal(written(tmp_path / "a.xlsx", xlsx_bytes(book)))
    book["Old"].sheet_state = "hidden"
    assert data.pairs(written(tmp_path / "a.xlsx", xlsx_bytes(book))) == PAIRS
    assert 'reading only the sheet "Rows"' in data.log


def test_bad_cells_stop_the_run_or_are_listed(data, tmp_path):
    rows = [HEADER, ["#N/A", "Q", "A"], [1, "Q", "#REF!"], [2, "=1+1", "A"], *[[3, "Q"]] * 30]
    file = written(tmp_path / "a.xlsx", xlsx_bytes(workbook(Rows=rows)))
    assert 'a.xlsx (sheet "Rows", row 3): "completion" holds the error "#REF!"' in data.refusal(file)
    assert data.pairs(file, "--skip-bad-rows") == [("Q", "A")]
    assert 'row 4): "prompt" is a formula with no stored result' in data.log
    assert data.log.count("warning: skipped") == 32
    assert "32 skipped as bad" in data.log


def test_training_stops_at_a_bad_row_before_step_one_or_skips_it(graft, tiny, tmp_path):
    file = written(tmp_path / "a.csv", b'input_ids\n"[1, 2, 3]"\n' + b"words\n" * 25)
    options = {"model": tiny("llama"), "data": file, "output": tmp_path / "run"}
    assert 'a.csv:3: "input_ids" is text' in graft("train", status=2, **options).stderr
    assert not (tmp_path / "run" / "metrics.jsonl").exists()
    done = graft("train", skip_bad_rows=True, **options)
    assert "a.csv:22: " in done.stderr and "a.csv:23: " not in done.stderr and "skipped 5 more" in done.stderr
    assert "25 skipped as bad" in done.stdout + done.stderr


def test_a_folders_splits_are_compared(data, tmp_path):
    written(tmp_path / "data" / "train-00000-of-00001.csv", csv_bytes())
    written(tmp_path / "data" / "validation.jsonl", JSON_LINES.splitlines()[1] + b'{"prompt":"null","completion":"x"}')
    report = data.run(tmp_path, "--eval-data", tmp_path, "--limit", "0").replace(f"{tmp_path}/data/", "")
    assert report.startswith("4 rows")
    assert "also in the training data: 1 (validation.jsonl:1 = train-00000-of-00001.csv:3)" in report
    assert "another answer: 1 (validation.jsonl:1 (row 2) = train-00000-of-00001.csv:2)" in report


@pytest.mark.parametrize("name", ["delta_byte_array", "delta_encoding_optional_column"])
def test_other_writers_csv_is_read_as_python_reads_it(data, shared_data, name):
    file = shared_data / "parquet-testing" / f"{name}_expect.csv"
    with file.open(newline="") as text:
        rows = [{key.strip(): value for key, value in row.items()} for row in csv.DictReader(text)]
    expected = [(row["c_birth_country"], row["c_email_address"]) for row in rows]
    flags = ["--columns", "prompt=c_birth_country,completion=c_email_address", "--skip-bad-rows"]
    flags += ["--ignore-columns", "all"]
    assert data.pairs(file, *flags) == [pair for pair in expected if all(pair)] != []
