"""Two CPU processes under torchrun."""

import os
import socket
import sys
from pathlib import Path

import pytest
import torch
from helpers import differing, python, same_model

from fgvc_fast import load


@pytest.fixture(scope="module")
def folder(table, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    tests = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])}
    python(*launch.split(), Path(__file__).with_name("ddp_script.py"), table, cwd=folder, env=tests)
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [torch.load(folder / f"rank{rank}.pt") for rank in (0, 1)]


@pytest.mark.parametrize("branch", ["raw", "object", "parts"])
def test_each_branchs_gradient_is_the_mean_over_the_processes(ranks, branch):
    first, second = (rank["gradients"][branch] for rank in ranks)
    assert any(name.startswith("backbone") for name in differing(first["own"], second["own"]))
    assert differing(first["used"], second["used"]) == []
    torch.testing.assert_close(
        first["used"], {name: (own + second["own"][name]) / 2 for name, own in first["own"].items()}
    )


@pytest.mark.parametrize("run", ["best", "resumed", "paper", "dmcfn", "without ObjectCrop"])
def test_the_processes_end_with_the_same_weights(ranks, run):
    assert differing(*(rank["weights"][run] for rank in ranks)) == []


def test_one_process_writes_the_run_folder(ranks, folder):
    first, second = (set(rank["written"]) for rank in ranks)
    assert first >= {"README.md", "checkpoint.pt", "model.json", "model.safetensors"} and not second
    assert differing(load(folder / "run").predictor.network.state_dict(), ranks[1]["weights"]["best"]) == []


def test_a_resumed_run_ends_as_an_unbroken_one(folder):
    assert same_model(folder / "run", folder / "resumed")
