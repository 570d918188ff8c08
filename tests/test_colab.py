"""The notebooks' set-up cell, in a live kernel that has imported numpy and PIL, with a stand-in for google.colab.

The kernel has an environment of its own that sees this one's libraries, and pip has no index, so it fails if it
wants to change any of them. The quick tests install a package of one line in the place of this one.
"""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest import mock

import nbformat
import pytest
from helpers import python
from jupyter_client import KernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from packaged import ROOT, copy_of_checkout, environment_over_this_one

from fgvc_fast.manual import run_folder, wait_for_drive

NOTEBOOKS = sorted((ROOT / "nbs").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda notebook: notebook.stem)

# Drive's files are in cloud/, and appear in drive/ while it is mounted. An upload gives the files in desktop/.
STAND_IN = """
import os, pathlib, shutil, sys, types
import numpy, PIL.Image

home, calls = pathlib.Path.cwd(), []

def mount(path):
    calls.append("mount")
    if not os.path.exists(path):
        os.symlink(home / "cloud", path)

def flush_and_unmount():
    calls.append("flush")
    (home / "drive").unlink(missing_ok=True)

def upload():
    calls.append("upload")
    return {os.path.basename(shutil.copy(file, ".")): file.read_bytes() for file in (home / "desktop").iterdir()}

sys.modules["google.colab"] = colab = types.ModuleType("google.colab")
colab.drive = types.SimpleNamespace(mount=mount, flush_and_unmount=flush_and_unmount)
colab.files = types.SimpleNamespace(upload=upload)
"""
INSTALLED = "import fgvc_fast; assert fgvc_fast.__file__.startswith(sys.prefix), fgvc_fast.__file__"
METADATA = "Metadata-Version: 2.1\nName: fgvc_fast\nVersion: 99\n"


def code_of(notebook):
    return [cell.source for cell in nbformat.read(notebook, 4).cells if cell.cell_type == "code"]


SET_UP = code_of(NOTEBOOKS[0])[0]


class Colab:
    """A runtime whose working folder is `home`."""

    def __init__(self, home):
        self.home, self.drive = home, home / "drive"
        (home / "cloud/MyDrive").mkdir(parents=True)
        (home / "desktop").mkdir()
        self.python = environment_over_this_one(home / "env")

    def set_up(self, source="", data=""):
        """The first cell, with its form filled in."""
        filled = SET_UP.replace('SOURCE = ""', f"SOURCE = {str(source)!r}")
        return filled.replace('DATA = ""', f"DATA = {str(data)!r}").replace("/content/drive", str(self.drive))

    def run(self, *cells):
        """Run all, and give the calls that google.colab got."""
        sources = [STAND_IN, *cells, "print(*calls, end='.')"]
        notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, sources)])
        manager = KernelManager()
        manager.kernel_spec.argv = [str(self.python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        pip = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}  # to pip, 0 here means no isolation
        client = NotebookClient(notebook, km=manager, timeout=900, shutdown_kernel="immediate")
        client.execute(cwd=self.home, env=os.environ | pip | {"PYTHONPATH": ""}, cleanup_kc=True)
        return notebook.cells[-1].outputs[0].text.removesuffix(".").split()


@pytest.fixture
def colab(tmp_path):
    return Colab(tmp_path)


def small_clone(folder):
    (folder / "fgvc_fast").mkdir(parents=True)
    (folder / "fgvc_fast/__init__.py").touch()
    (folder / "setup.cfg").write_text("[metadata]\nname = fgvc_fast\nversion = 99\n[options]\npackages = fgvc_fast\n")
    shutil.copy(ROOT / "pyproject.toml", folder)
    return folder


def small_wheel(file, metadata=METADATA):
    with zipfile.ZipFile(file, "w") as wheel:
        wheel.writestr("fgvc_fast/__init__.py", "")
        wheel.writestr("fgvc_fast-99.dist-info/METADATA", metadata)
        wheel.writestr("fgvc_fast-99.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("fgvc_fast-99.dist-info/RECORD", "")
    return file


@each_notebook
def test_a_notebook_asks_for_a_gpu_and_begins_with_the_same_form(notebook):
    assert nbformat.read(notebook, 4).metadata.accelerator == "GPU"
    assert code_of(notebook)[0] == SET_UP
    assert re.findall(r'(?m)^(\w+) = ""  # @param', SET_UP) == ["SOURCE", "DATA"]


@each_notebook
def test_a_notebook_installs_onnx_only_to_use_it_and_waits_for_what_it_wrote_to_drive(notebook):
    cells = code_of(notebook)
    before, installs, after = "\n".join(cells).partition('install_extra("onnx")')
    uses = r"export_onnx\(|--onnx |import onnx"
    assert not re.search(uses, before) and bool(re.search(uses, after)) == bool(installs)
    assert cells[-1].endswith("wait_for_drive()") == ("on_drive=" in before + after)


def test_a_folder_on_drive_is_installed_once_drive_is_mounted(colab):
    small_clone(colab.home / "cloud/MyDrive/my clone")
    assert colab.run(colab.set_up(colab.drive / "MyDrive/my clone"), INSTALLED) == ["mount"]


def test_a_folder_is_installed_and_drive_is_mounted_for_the_data(colab):
    small_clone(colab.home / "fgvc_fast")
    (colab.home / "cloud/MyDrive/photos.zip").touch()
    set_up = colab.set_up("fgvc_fast", colab.drive / "MyDrive/photos.zip")
    assert colab.run(set_up, "assert os.path.exists(DATA)", INSTALLED) == ["mount"]


def test_a_git_address_is_installed(colab):
    clone = small_clone(colab.home / "origin")
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit -m test"):
        subprocess.run(["git", *command.split()], cwd=clone, check=True, capture_output=True)
    assert colab.run(colab.set_up(clone.as_uri()), INSTALLED) == []


def test_an_uploaded_zip_is_installed(colab):
    small_clone(colab.home / "zipped/fgvc_fast-main")
    shutil.make_archive(colab.home / "desktop/fgvc_fast-main", "zip", colab.home / "zipped")
    assert colab.run(colab.set_up(), INSTALLED) == ["upload"]


def test_an_uploaded_wheel_is_installed_and_running_all_again_asks_for_nothing(colab):
    small_wheel(colab.home / "desktop/fgvc_fast-99-py3-none-any (1).whl")
    assert colab.run(colab.set_up(), INSTALLED, colab.set_up()) == ["upload"]


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("", "Set SOURCE, or upload"),
        ("mistyped", "mistyped.* does not exist"),
        ("fgvc_fast-99-py3-none-any.whl", "fastcore.* conflicting dependencies"),
    ],
)
def test_a_failed_install_stops_in_its_cell_with_the_reason(colab, source, reason):
    small_wheel(colab.home / "fgvc_fast-99-py3-none-any.whl", METADATA + "Requires-Dist: fastcore>999\n")
    with pytest.raises(CellExecutionError) as failure:
        colab.run(colab.set_up(source))
    assert failure.value.ename == "AssertionError" and re.search(reason, failure.value.evalue)


def test_a_run_goes_to_drive_only_on_colab_and_when_asked(monkeypatch):
    assert run_folder("birds", on_drive=True) == Path("runs/birds")
    monkeypatch.setitem(sys.modules, "google.colab", stand_in := mock.Mock())
    assert run_folder("birds", on_drive=False) == Path("runs/birds") and not stand_in.mock_calls
    assert run_folder("birds", on_drive=True) == Path("/content/drive/MyDrive/fgvc_runs/birds")
    wait_for_drive()
    assert stand_in.drive.mock_calls == [mock.call.mount("/content/drive"), mock.call.flush_and_unmount()]


@pytest.mark.slow
def test_the_quick_start_runs_alone_from_an_uploaded_wheel(colab):
    """Downloads the quick start's backbone unless it is cached."""
    copy = copy_of_checkout(colab.home / "copy")
    source = copy / "fgvc_fast/__init__.py"  # pip passes over a wheel of the version that this environment has
    source.write_text(re.sub(r'(__version__ = "[^"]+)', r"\1+copy", source.read_text()))
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", colab.home / "desktop", copy)
    (quick_start,) = (ROOT / "nbs").glob("*quick_start.ipynb")
    extra = "from fgvc_fast.manual import install_extra; install_extra('notebooks')"
    assert colab.run(colab.set_up(), INSTALLED, extra, *code_of(quick_start)[1:]) == ["upload", "flush"]
