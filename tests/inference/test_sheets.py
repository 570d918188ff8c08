"""Tables that are written: nothing in them runs, and they read back as they were."""

import csv
import random

import openpyxl
import pandas as pd
import pytest
from PIL import Image

from fgvc_fast import InputError
from fgvc_fast.data.sources import read_source
from fgvc_fast.inference.sheets import write_sheet
from fgvc_fast.options import DataOptions

RUNNABLE = ["=1+1", "+cmd", "-2+3", "@SUM(A1)", "\t=1", "\r=1", "=a\nb", "'=1", "-"]
HARMLESS = ["007", "1.10", "1e5", "1-2", "SEPT2", "-33.9", "'tis", "NA", "Mésange, bleue", "海鸥", "a\r=b", "#N/A"]


def cells(path, **how):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, **how))


@pytest.mark.parametrize(("name", "separator"), [("out.csv", ","), ("out.TSV", "\t")])
def test_only_what_would_run_is_guarded(name, separator, tmp_path):
    frames = [pd.DataFrame({"=head": texts, "x": -51.123456789}) for texts in (RUNNABLE, HARMLESS, [None])]
    assert write_sheet(frames, tmp_path / name) == 22
    texts = [*(f"'{text}" for text in RUNNABLE), *HARMLESS, ""]
    assert cells(tmp_path / name, delimiter=separator) == [["'=head", "x"], *([t, "-51.123456789"] for t in texts)]


def test_a_workbook_holds_text_as_text_and_numbers_as_numbers(tmp_path):
    texts = [text for text in RUNNABLE + HARMLESS if "\r" not in text]
    when = pd.Timestamp("2020-05-01 12:00")
    frame = pd.DataFrame({"=head": [*texts, "a\x07"], "x": -1.5, "when": when, "zoned": when.tz_localize("UTC")})
    write_sheet([frame[:3], frame[3:]], tmp_path / "out.xlsx")
    text, number, date, zoned = openpyxl.load_workbook(tmp_path / "out.xlsx").active.columns
    assert [cell.value for cell in text] == ["=head", *texts, r"a\x07"] and {cell.data_type for cell in text} == {"s"}
    assert (number[1].value, date[1].value, zoned[1].value) == (-1.5, when, "2020-05-01 12:00:00+00:00")


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.xlsx"])
def test_what_is_written_reads_back_the_same(name, tmp_path):
    rng = random.Random(0)
    labels = ["007", "7", "'007", *("".join(rng.choices("'=+-@07a,\"é", k=rng.randint(1, 4))) for _ in range(300))]
    Image.new("RGB", (4, 4)).save(tmp_path / "=a.jpg")
    write_sheet([pd.DataFrame({"path": "=a.jpg", "label": labels})], tmp_path / name)
    table = read_source(tmp_path / name, DataOptions()).table
    assert table.label.tolist() == labels and set(table.path) == {str(tmp_path / "=a.jpg")}


@pytest.mark.parametrize(("name", "message"), [("out.xls", "End it in .csv"), ("out.xlsx", "cannot hold a cell")])
def test_what_cannot_be_written_is_refused(name, message, tmp_path):
    with pytest.raises(InputError, match=message):
        write_sheet([pd.DataFrame({"note": ["a" * 40_000]})], tmp_path / name)
    assert not list(tmp_path.iterdir())
