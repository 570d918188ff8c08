"""Generated data and tiny untrained backbones, so that the tests need no download."""

import os

import matplotlib
import pandas as pd
import pytest
import torch

import fgvc_fast

matplotlib.use("Agg")

TINY = {"backbone": "test_resnet", "pretrained": False, "size": 96, "batch_size": 8, "device": "cpu"}
TINY_VIT = TINY | {"backbone": "test_vit"}


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["FGVC_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def table(tmp_path_factory, own_cache):
    """The label table of 40 training and 16 test photos in four classes, with boxes."""
    return fgvc_fast.make_demo_data(tmp_path_factory.mktemp("birds"), train=10, test=4, side=128)


@pytest.fixture
def rows(table):
    """That table as a DataFrame with absolute paths, free to change."""
    rows = pd.read_csv(table)
    return rows.assign(path=[str(table.parent / path) for path in rows.path])


@pytest.fixture(scope="session")
def trained(table, tmp_path_factory):
    """A learner after one epoch; its run folder is `trained.run_folder`. Tests must not change either."""
    return fgvc_fast.fine_tune(table, epochs=1, out=tmp_path_factory.mktemp("run"), **TINY)
