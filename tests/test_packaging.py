"""What importing costs, which way imports point, and the package outside its checkout."""

import ast
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from helpers import python

import fgvc_fast

ROOT = Path(__file__).parent.parent
LAYERS = [
    *("__main__", "cli", "learner", "report", "training", "callbacks", "inference", "features", "data", "heads"),
    *("nn", "runtime", "recipes", "options", "progress", "files", "errors"),
]


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


IMPORTS = [
    (file.relative_to(ROOT / "fgvc_fast").with_suffix("").parts, name)
    for file in (ROOT / "fgvc_fast").rglob("*.py")
    for name in imports_of(file)
]


def users_of(library):
    return {"/".join(module) for module, name in IMPORTS if name[0] == library}


def test_imports_point_down_the_layers():
    inner = [(module, name) for module, name in IMPORTS if name[0] == "fgvc_fast" and len(name) > 1]
    assert len(inner) > 100
    assert [(module, name) for module, name in inner if LAYERS.index(name[1]) < LAYERS.index(module[0])] == []


def test_libraries_stay_in_their_layers():
    assert users_of("albumentations") == {"data/augment"}
    assert {user for user in users_of("fastai") if user.startswith(("data", "inference", "nn"))} == {"data/loaders"}
    assert not any(user.startswith("nn") for library in ("pandas", "pathlib", "os") for user in users_of(library))


def test_import_and_help_load_no_heavy_library():
    script = """
import contextlib, sys, fgvc_fast.cli
with contextlib.suppress(SystemExit):
    fgvc_fast.cli.main(["--help"])
print(sorted({"torch", "pandas", "numpy", "fastai", "timm", "PIL"} & set(sys.modules)))
"""
    output = python("-c", script)
    assert output.startswith("usage: fgvc") and output.endswith("[]\n")


def test_every_public_name_resolves():
    assert {"fine_tune", "load", "image_loaders", "fgvc_learner"} <= set(dir(fgvc_fast))
    assert [name for name in fgvc_fast.__all__ if not hasattr(fgvc_fast, name)] == []


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from_an_install_outside_the_checkout(source, tmp_path):
    """Downloads the demo's backbone unless it is cached."""
    if source == "git":
        package = f"git+{ROOT.resolve().as_uri()}"
    else:
        copy = shutil.copytree(
            ROOT, tmp_path / "copy", ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "runs", "*venv")
        )
        python("-m", "build", "--outdir", tmp_path, copy)  # the wheel is built from the source archive
        (package,) = tmp_path.glob("*.whl")
    home = tmp_path / "env"
    venv.create(home)
    paths = sysconfig.get_paths("venv", {"base": home, "platbase": home})
    programs = Path(paths["scripts"])
    python("-m", "pip", "--python", programs / Path(sys.executable).name, "install", "--no-deps", package)
    Path(paths["purelib"], "dependencies.pth").write_text(os.linesep.join(site.getsitepackages()))

    def run(program, *arguments):
        return subprocess.run(
            [programs / program, *arguments], cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True
        ).stdout

    assert run("python", "-c", "import fgvc_fast; print(fgvc_fast.__file__)").startswith(str(home))
    assert "cub" in run("fgvc", "datasets")
    figures = dict(line.split()[:2] for line in run("fgvc", "demo", "--out", "run").splitlines())
    assert float(figures["accuracy"]) > 0.8 and (tmp_path / "run" / "crops.png").stat().st_size > 10_000
    run("fgvc", "report", "run", "run/data/labels.csv", "--out", "page.html")
    assert "ruby" in (tmp_path / "page.html").read_text(encoding="utf-8")
