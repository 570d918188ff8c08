"""What importing costs, which way imports point, what is declared, and the package outside its checkout."""

import ast
import configparser
import json
import subprocess
import sys

import pytest
from helpers import python
from packaged import ROOT, copy_of_checkout, environment_over_this_one
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import fgvc_fast

LAYERS = [
    *("manual", "__main__", "cli", "demo", "learner", "report", "training", "callbacks", "inference", "features"),
    "drawing",
    *("data", "heads", "nn", "runtime", "recipes", "options", "progress", "files", "errors"),
]
# Libraries whose name on import is not their name to pip.
DISTRIBUTIONS = {"cv2": "opencv-python-headless", "PIL": "pillow", "skimage": "scikit-image", "yaml": "pyyaml"}
SETUP = configparser.ConfigParser()
SETUP.read(ROOT / "setup.cfg")


def imports_of(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


IMPORTS = [
    (file.relative_to(ROOT / "fgvc_fast").with_suffix("").parts, name)
    for file in (ROOT / "fgvc_fast").rglob("*.py")
    for name in imports_of(file.read_text(encoding="utf-8"))
]


def users_of(library):
    return {"/".join(module) for module, name in IMPORTS if name[0] == library}


def libraries(imports):
    """What pip must install for these imports. google.colab is Colab's own."""
    names = {name[0] for name in imports} - sys.stdlib_module_names - {"fgvc_fast", "google"}
    return {canonicalize_name(DISTRIBUTIONS.get(name, name)) for name in names}


def requirements(text):
    lines = [Requirement(line) for line in text.splitlines() if line and not line.startswith("#")]
    return {canonicalize_name(line.name): line.specifier for line in lines}


REQUIRED = requirements(SETUP["options"]["install_requires"])
EXTRAS = {name: requirements(text) for name, text in SETUP["options.extras_require"].items() if name != "dev"}


def test_the_package_requires_what_it_imports_and_nothing_else():
    optional = {name for extra in ("app", "heic", "onnx") for name in EXTRAS[extra]}
    assert libraries(name for module, name in IMPORTS if module[0] != "manual") - optional == set(REQUIRED)


def test_the_notebooks_extra_is_what_the_notebooks_import_besides():
    cells = [cell for file in (ROOT / "nbs").glob("*.ipynb") for cell in json.loads(file.read_bytes())["cells"]]
    imports = [name for cell in cells if cell["cell_type"] == "code" for name in imports_of("".join(cell["source"]))]
    imports += [name for module, name in IMPORTS if module[0] == "manual"]
    assert libraries(imports) - set(REQUIRED) - set(EXTRAS["onnx"]) == set(EXTRAS["notebooks"])


def test_every_requirement_admits_colabs_version():
    pins = requirements((ROOT / ".ci/colab.txt").read_text())
    assert set(REQUIRED) <= set(pins)
    for group in (REQUIRED, *EXTRAS.values()):
        assert [name for name in group if name in pins and str(pins[name]).removeprefix("==") not in group[name]] == []


def test_imports_point_down_the_layers():
    inner = [(module, name) for module, name in IMPORTS if name[0] == "fgvc_fast" and len(name) > 1]
    assert len(inner) > 100
    assert [(module, name) for module, name in inner if LAYERS.index(name[1]) < LAYERS.index(module[0])] == []


def test_libraries_stay_in_their_layers():
    assert users_of("albumentations") == {"data/augment"}
    assert {user for user in users_of("fastai") if user.startswith(("data", "inference", "nn"))} == {
        "data/loaders",
        "data/foreign",
    }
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
        package = f"git+{ROOT.as_uri()}"
    else:
        python("-m", "build", "--outdir", tmp_path, copy_of_checkout(tmp_path / "copy"))  # by way of the source archive
        (package,) = tmp_path.glob("*.whl")
    home = tmp_path / "env"
    interpreter = environment_over_this_one(home)
    python("-m", "pip", "install", "--no-deps", "--ignore-installed", package, executable=interpreter)

    def run(program, *arguments):
        return subprocess.run(
            [interpreter.parent / program, *arguments], cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True
        ).stdout

    assert run("python", "-c", "import fgvc_fast; print(fgvc_fast.__file__)").startswith(str(home))
    assert "cub" in run("fgvc", "datasets")
    figures = dict(line.split()[:2] for line in run("fgvc", "demo", "--out", "run").splitlines())
    assert float(figures["accuracy"]) > 0.8 and (tmp_path / "run" / "crops.png").stat().st_size > 10_000
    run("fgvc", "report", "run", "run/data/labels.csv", "--out", "page.html")
    assert "ruby" in (tmp_path / "page.html").read_text(encoding="utf-8")
