"""CSV, TSV and lists with spaces, as people and spreadsheets save them."""

import csv
import io
import re
from collections import Counter
from pathlib import Path

import charset_normalizer

from fgvc_fast.data.cells import Rows, check_shape, check_size
from fgvc_fast.data.folders import is_photo
from fgvc_fast.errors import InputError

_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*(?=[\r\n])', re.IGNORECASE)
_FORMULA_GUARD = re.compile(r"\A'(?='*[=+\-@\t\r])")
# Version 0.1 of `predict`, known by its header, also guarded numbers, dates and times.
_OLD_HEADER = re.compile(r"path,label,confidence,unknown,x0,y0,x1,y1,error(,(label|confidence)_\d+|,embedding)*[\r\n]")
_OLD_GUARD = re.compile(
    r"\A'(?='*[\s=+\-@]|(?:[\d.,][\d.,:/e+-]*|"
    r"(?:jan|feb|mar(?:ch)?|apr|may|ju[nl]|aug|sept?|oct|nov|dec)[- ]?\d\d?)\Z)",
    re.IGNORECASE,
)


def decode(path: Path) -> str:
    """The text of a file."""
    check_size(path.stat().st_size)
    content = path.read_bytes()
    match = charset_normalizer.from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best()
    text = "\0" if match is None else str(match).lstrip("\ufeff").rstrip("\x1a")
    if "\0" in text:
        raise InputError("is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV UTF-8 or xlsx.")
    return text


def read_text(path: Path) -> Rows:
    """The rows of a text table, without the apostrophes that keep a spreadsheet from running a cell."""
    text = decode(path)
    check_shape(max(text.count("\n"), text.count("\r")))
    stated = _SEP_LINE.match(text)
    text = text[stated.end() :] if stated else text
    separator = stated[1] if stated else _separator(text[:100_000].splitlines()[:200])
    check_shape(1, text.count(separator or " "))
    rows = _delimited(text, separator) if separator else _spaced(text.splitlines())
    if "'" not in text:
        return rows
    guard = _OLD_GUARD if _OLD_HEADER.match(text) else _FORMULA_GUARD
    return ((number, [guard.sub("", cell) for cell in row]) for number, row in rows)


def _separator(lines: list[str]) -> str | None:
    """The separator that sets photo names apart in most lines, then the one that gives the most even rows."""

    def score(separator: str) -> tuple[int, int]:
        rows = [next(csv.reader([line], delimiter=separator, skipinitialspace=True), []) for line in lines]
        rows = [row for row in rows if len(row) > 1]
        if 2 * len(rows) < len(lines):
            return 0, 0
        named = sum(any(is_photo(cell.strip()) for cell in row) for row in rows)
        return named, max(Counter(map(len, rows)).values(), default=0)

    lines = [line for line in lines if line.strip()]
    lines = [line for line in lines if re.search(r"\.\w{3,4}\b", line)] or lines
    best = max("\t;|,", key=score)
    return best if any(score(best)) else None


def _delimited(text: str, separator: str) -> Rows:
    # Padding after a closing quote is harmless, but the strict reader, which catches unclosed quotes, refuses it.
    text = re.sub(rf'" +(?=[{re.escape(separator)}\r\n]|$)', '"', text)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True)
    number = 0
    try:
        for number, row in enumerate(reader, 1):
            yield number, row
    except csv.Error as error:
        raise InputError(f"row {number + 1} has a stray or unclosed quote ({error}). Mend that row.") from error


def _spaced(lines: list[str]) -> Rows:
    """A list of photo names, or lines such as `photo.jpg label`."""
    filled = [line for line in lines if line.strip('" \t')]
    widths = {len(line.split()) for line in filled}
    if widths == {1} or 2 * sum(is_photo(line.strip('" ')) for line in filled) >= len(filled):
        return enumerate(([line.strip('" ')] if line else [] for line in lines), 1)
    even = len(widths) == 1
    if even and not (filled[-1][0].isalpha() and any(map(is_photo, filled[-1].split()[1:-1]))):
        return enumerate((line.split() for line in lines), 1)
    return enumerate(map(_name_and_label, lines), 1)


def _name_and_label(line: str) -> list[str]:
    """Either may hold spaces, so the name ends at a photo's extension."""
    end = next((word.end() for word in re.finditer(r"\S+(?=\s)", line) if is_photo(word[0])), None)
    return [line[:end], line[end:]] if end else line.split(maxsplit=1)
