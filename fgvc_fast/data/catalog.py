"""`datasets.csv`: the benchmarks that can be asked for by name."""

from importlib.resources import files

import pandas as pd


def read_catalog() -> pd.DataFrame:
    """One row a data set. `url` and `checksum` hold one space-separated entry for each of its files.

    `mirror` and `mirror_checksum` are those of fastai's copy, where there is one.
    """
    with files("fgvc_fast.data").joinpath("datasets.csv").open("rb") as file:
        return pd.read_csv(file, keep_default_na=False)
