"""Parquet, as pandas and Hugging Face's `datasets` write it."""

import json
from pathlib import Path

import pandas as pd

from fgvc_fast.data.cells import check_shape
from fgvc_fast.data.limits import MAX_UNPACKED_BYTES
from fgvc_fast.data.readers.frame import as_path
from fgvc_fast.errors import InputError


def read_parquet(path: Path) -> pd.DataFrame:
    """The rows, with class numbers as their names. Embedded photos go to the cache a few at a time."""
    import pyarrow.parquet  # slow to import, and rarely needed

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            about = file.metadata
            check_shape(about.num_rows, about.num_columns)
            if sum(about.row_group(n).total_byte_size for n in range(about.num_row_groups)) > MAX_UNPACKED_BYTES:
                raise InputError(f"is over the limit of {MAX_UNPACKED_BYTES / 1e9:g} GB unpacked. Use a part of it.")
            rows = [list(map(as_path, row.values())) for part in file.iter_batches(256) for row in part.to_pylist()]
            frame = pd.DataFrame(rows, columns=file.schema_arrow.names, dtype=object)
    except pyarrow.ArrowException as error:
        raise InputError("is damaged, or is not parquet. Download or save it again.") from error
    described = json.loads((about.metadata or {}).get(b"huggingface", "{}"))
    for column, feature in described.get("info", {}).get("features", {}).items():
        if column in frame and "names" in feature:
            frame[column] = frame[column].map(dict(enumerate(feature["names"])))  # -1 stands for no label
    return frame.rename(columns={"__index_level_0__": "index"})
