"""The manual is complete and readable unrun, and the README's examples work."""

import argparse
import json
import re
import shlex
import shutil
from dataclasses import fields, is_dataclass, replace
from functools import cache
from pathlib import Path

import pandas as pd
import pytest

import fgvc_fast
from fgvc_fast import cli
from fgvc_fast.options import flag

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted((ROOT / "nbs").glob("*.ipynb"))
GROUPS = {group.__doc__.split(".")[0]: group for group in vars(cli).values() if is_dataclass(group)}
(COMMANDS,) = (
    action.choices for action in cli.build_parser()._actions if isinstance(action, argparse._SubParsersAction)
)
each_notebook = pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda notebook: notebook.stem)


@cache
def cells(notebook):
    return json.loads(notebook.read_bytes())["cells"]


def outputs(notebook):
    return [output for cell in cells(notebook) for output in cell.get("outputs", [])]


def stored(notebook, kind):
    return ["".join(output["data"][kind]) for output in outputs(notebook) if kind in output.get("data", {})]


def prose(notebook):
    """Each piece of Markdown, written or rendered."""
    written = ["".join(cell["source"]) for cell in cells(notebook) if cell["cell_type"] == "markdown"]
    return written + stored(notebook, "text/markdown")


def the_entry(opening):
    """The one piece of the manual that has a line starting with the pattern `opening`."""
    found = [text for notebook in NOTEBOOKS for text in prose(notebook) if re.search(f"^{opening}", text, re.MULTILINE)]
    assert len(found) == 1, f"the notebooks have {len(found)} entries for {opening!r}"
    return found[0]


def public_names():
    """The package's names, and the methods that its public classes define themselves."""
    classes = (fgvc_fast.Model, fgvc_fast.FgvcLearner, fgvc_fast.Report)
    methods = [f"{kind.__name__}.{name}" for kind in classes for name, value in vars(kind).items() if callable(value)]
    return [*fgvc_fast.__all__, *(name for name in methods if "._" not in name)]


@pytest.mark.parametrize("name", public_names())
def test_every_public_name_is_documented_once(name):
    the_entry(rf"### {re.escape(name)}$")


@pytest.mark.parametrize("group", GROUPS.values(), ids=lambda group: group.__name__)
def test_every_shared_option_is_documented_once(group):
    listed = re.findall(r"^\| `(--[\w-]+)`", the_entry(rf"\| {group.__name__} \|"), re.MULTILINE)
    assert listed == [flag(spec.name) for spec in fields(group)], "run tests/refresh_notebooks.py"


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_is_documented_once_with_all_its_options(command):
    entry = the_entry(f"### fgvc {command}$")
    for section in COMMANDS[command]._action_groups:
        if section.title in GROUPS:
            assert f"`{GROUPS[section.title].__name__}`" in entry
            continue
        for action in section._group_actions:
            assert action.dest == "help" or f"- `{(action.option_strings or [action.metavar])[0]}" in entry


@each_notebook
def test_a_notebook_is_small_and_reads_well_unrun(notebook):
    assert notebook.stat().st_size < 1_000_000
    assert stored(notebook, "image/jpeg") or stored(notebook, "image/png")
    assert all(cell["execution_count"] for cell in cells(notebook) if cell["cell_type"] == "code")
    assert not any(output["output_type"] == "error" for output in outputs(notebook))


@each_notebook
def test_a_notebook_holds_no_machine_path_warning_or_progress_bar(notebook):
    printed = ["".join(output.get("text", "")) for output in outputs(notebook)]
    shown = "\n".join(printed + stored(notebook, "text/plain") + stored(notebook, "text/html"))
    everything = "\n".join([shown, *prose(notebook), *("".join(cell["source"]) for cell in cells(notebook))])
    assert not re.findall(r"(?<![\w.])/(?:tmp|work|root|home|Users|var|usr|opt)/\S*", everything)
    assert not re.findall(r"Warning|\r|photos/s|<progress", shown)


@each_notebook
def test_links_between_notebooks_lead_somewhere(notebook):
    targets = re.findall(r"\]\(([^):#]+)[)#]", "\n".join(prose(notebook)))
    assert [target for target in targets if not (notebook.parent / target).exists()] == []


def readme_blocks(language):
    text = (ROOT / "README.md").read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    """The working folder that the README assumes: photos/, labels.csv and new_photos/, with very few photos.

    The fast preset keeps its pretrained backbone, which is downloaded unless it is cached, and gets small views.
    """
    table = fgvc_fast.make_demo_data(tmp_path / "drawn", train=4, test=1, side=112)
    shutil.move(table.parent / "photos/train", tmp_path / "photos")
    shutil.move(table.parent / "photos/test", tmp_path / "new_photos")
    rows = pd.read_csv(table).query("split == 'train'")
    rows.assign(path=rows.path.str.replace("/train/", "/"))[["path", "label"]].to_csv(
        tmp_path / "labels.csv", index=False
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(fgvc_fast.PRESETS, "fast", replace(fgvc_fast.PRESETS["fast"], size=112))


@pytest.mark.filterwarnings("ignore:FigureCanvasAgg is non-interactive")
def test_the_readmes_python_runs(users_folder):
    blocks, names = readme_blocks("python"), {}
    assert blocks
    for block in blocks:
        exec(block, names)


def test_the_readmes_commands_run(users_folder):
    lines = [line for block in readme_blocks("bash") for line in block.replace("\\\n", " ").splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("fgvc ")]
    assert commands
    for command in commands:
        assert command[0] == "demo" or cli.main(command) == 0, command
