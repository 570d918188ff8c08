"""The sheets that a user fills in: those of `review` and `next`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from numbers import Integral
from pathlib import Path

import pandas as pd

from fgvc_fast.data.corrections import filled_rows
from fgvc_fast.errors import InputError
from fgvc_fast.files import expanded
from fgvc_fast.inference.sheets import claim_sheet, write_sheet


def check_count(count: object) -> None:
    """Refuse what is no number of rows."""
    if not isinstance(count, Integral) or isinstance(count, bool) or int(count) < 1:
        raise InputError(f"--count (count=) is {count!r:.60}. Set it to a whole number of at least 1.")


@contextmanager
def sheet_writer(
    out: str | Path | None, *, inputs: Iterable[object], overwrite: bool, maker: str
) -> Iterator[Callable[[pd.DataFrame], object]]:
    """Claim `out`, if there is one, and give what writes a table there. A filled-in sheet is never replaced."""
    if out is None:
        yield lambda table: None
        return
    _refuse_filled_in(expanded(out))
    with claim_sheet(out, inputs=inputs, overwrite=overwrite, maker=maker) as file:

        def write(table: pd.DataFrame) -> None:
            _refuse_filled_in(file)  # again, since the pass can take long enough for someone to fill it in
            write_sheet([table], file)

        yield write


def _refuse_filled_in(file: Path) -> None:
    filled = 0
    with suppress(InputError):  # it is no sheet
        filled = len(filled_rows(file)) if file.is_file() else 0
    if filled:
        raise InputError(
            f"{file} holds {filled:,} correction{'s' * (filled != 1)}, and is never overwritten. "
            "Choose another --out (out=)."
        )
