"""A batch's input file: its encodings, its bad lines, and the order of its rows."""

import json
import random

import pytest

from admin.batches.lines import BadFileError, read_requests

URL = "/v1/completions"


def row(name, prompt="Größe \u2028 東京"):
    return json.dumps(
        {"custom_id": str(name), "url": URL, "body": {"prompt": prompt}}, ensure_ascii=False
    )


def read(tmp_path, data):
    path = tmp_path / "rows"
    path.write_bytes(data)
    return [*read_requests(path, URL)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \n\n\ufeff"])
def test_a_file_as_people_save_it_reads_as_a_clean_one(tmp_path, encoding, newline):
    rows = [row(0), row(1)]
    clean = [line["data"] for line in read(tmp_path, "".join(f"{r}\n" for r in rows).encode())]
    assert [line["data"] for line in read(tmp_path, newline.join(rows).encode(encoding))] == clean
    assert json.loads(clean[1]) == json.loads(rows[1])["body"]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (f"[{row(0)}]".encode(), "JSON array"),
        (json.dumps(json.loads(row(0)), indent=1).encode(), "spans lines"),
        (b"custom_id,url,body\r\n1,a,b", "CSV"),
        (b'"custom_id";"body"', "CSV"),
        (b"PK\x03\x04", "spreadsheet"),
        (b"\n\n", "empty"),
        (b"{}", "needs a custom_id"),
        (f"[\n{row(0)},\n{row(1)}\n]".encode(), "JSON array"),
        ("\n".join(row(i, "") for i in range(50_001)).encode(), "50,000 rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_another_kind_is_told_so(tmp_path, data, words):
    with pytest.raises(BadFileError) as caught:
        read(tmp_path, data)
    assert words in caught.value.entry["message"]


def test_a_line_in_another_encoding_or_too_long_is_one_bad_row(tmp_path):
    lines = read(
        tmp_path, b"\n".join([row(0, "é").encode("cp1252"), b"{" * (17 << 20), row(1).encode()])
    )
    assert [(line["line"], line["outcome"]) for line in lines] == [
        (1, "failed"),
        (2, "failed"),
        (3, ""),
    ]
    assert b"UTF-8" in lines[0]["data"] and b"longer than" in lines[1]["data"]


def test_rows_with_a_common_prefix_sort_together(tmp_path):
    rng = random.Random(0)
    prefixes = ["A shared preamble. " * 50 + rng.randbytes(1000).hex() for _ in range(5)]
    rows = [row(i, prefixes[i % 5] + rng.randbytes(rng.randrange(900)).hex()) for i in range(100)]
    lines = sorted(read(tmp_path, "\n".join(rows).encode()), key=lambda line: line["turn"])
    groups = [(line["line"] - 1) % 5 for line in lines]
    assert groups == sorted(groups, key=groups.index)


@pytest.mark.parametrize("first", ['"custom_id": "a", "body": {}}', "[1]", "{"])
def test_a_bad_first_line_or_a_torn_last_one_costs_no_other_row(tmp_path, first):
    lines = read(tmp_path, "\n".join([first, row(0), row(1)]).encode("utf-16")[:-1])
    assert [line["outcome"] for line in lines] == ["failed", "", "failed"]


def test_a_body_reaches_its_route_as_it_was_written(tmp_path):
    (line,) = read(tmp_path, b'{"custom_id": "a", "body": {"temperature": 1e999}}')
    assert line["data"] == b'{"temperature": 1e999}'
