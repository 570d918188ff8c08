"""The manual is complete and readable unrun, and the README's examples work."""

import json
import re
import shlex
import shutil
from dataclasses import fields, replace
from functools import cache
from html.parser import HTMLParser
from urllib.parse import unquote, urlsplit

import nbformat
import pandas as pd
import pytest
from build_site import NOTEBOOKS, build, page, with_live_reference
from packaged import ROOT

import fgvc_fast
from fgvc_fast import cli
from fgvc_fast.manual import show_doc
from fgvc_fast.manual.showing import COMMANDS, GROUPS
from fgvc_fast.options import flag

each_notebook = pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda notebook: notebook.stem)


@cache
def cells(notebook):
    return json.loads(notebook.read_bytes())["cells"]


def outputs(notebook):
    return [output for cell in cells(notebook) for output in cell.get("outputs", [])]


def stored(notebook, kind):
    return ["".join(output["data"][kind]) for output in outputs(notebook) if kind in output.get("data", {})]


@cache
def prose(notebook):
    """Each piece of Markdown on a notebook's page: written, or made from the live code."""
    return [cell.source for cell in with_live_reference(notebook).cells if cell.cell_type == "markdown"]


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
    assert listed == [flag(spec.name) for spec in fields(group)]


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
    drawn = stored(notebook, "image/jpeg") or stored(notebook, "image/png")
    assert drawn or notebook.stem.endswith(("index", "reference"))
    assert all(cell["execution_count"] for cell in cells(notebook) if cell["cell_type"] == "code")
    assert not any(output["output_type"] == "error" for output in outputs(notebook))


@each_notebook
def test_a_notebook_holds_no_machine_path_warning_or_progress_bar(notebook):
    printed = ["".join(output.get("text", "")) for output in outputs(notebook)]
    shown = "\n".join(printed + stored(notebook, "text/plain") + stored(notebook, "text/html"))
    sources = ["".join(cell["source"]) for cell in cells(notebook)]
    everything = "\n".join([shown, *stored(notebook, "text/markdown"), *prose(notebook), *sources])
    assert not re.findall(r"(?<![\w.])/(?:tmp|work|root|home|Users|var|usr|opt)/\S*", everything)
    assert not re.findall(r"Warning|\r|photos/s|<progress", shown)


@each_notebook
def test_links_between_notebooks_lead_somewhere(notebook):
    targets = re.findall(r"\]\(([^):#]+)[)#]", "\n".join(prose(notebook)))
    assert [target for target in targets if not (notebook.parent / target).exists()] == []


@each_notebook
def test_a_notebooks_title_has_a_cell_to_itself(notebook):
    """nbdev takes the title and the description from that cell, and leaves the rest of it off the site."""
    assert re.fullmatch(r"# .+(\n\n> .+)?", "".join(cells(notebook)[0]["source"]))


def test_show_doc_lists_the_arguments_and_sets_the_example_as_code():
    def count(photos: str, *, least: int = 2):
        """Count them.

        Args:
            photos: a folder, or
                else: a table
            least: of a class

        Example:
            found = count("photos/")

            print(found)
        """

    shown = show_doc(count).data
    assert re.search(r"photos: ?str", shown)
    assert "\n\n- `photos`: a folder, or\n    else: a table\n- `least`: of a class\n\n" in shown
    assert shown.endswith('```python\nfound = count("photos/")\n\nprint(found)\n```')


def test_show_doc_only_names_a_group_of_options_and_what_a_function_lacks_of_it():
    shown = show_doc(fgvc_fast.evaluate).data.partition("**Args**")[2]
    assert re.findall(r"(?m)^- `(\w+)`", shown) == ["run", "data"]
    assert "- the options of `DataOptions` (except `ranks` and `valid_pct`), `ComputeOptions`\n" in shown


def test_show_doc_names_a_type_without_its_module():
    shown = show_doc(fgvc_fast.Model.predict).data
    assert shown.startswith("---\n\n### Model.predict\n") and re.search(r"-> ?DataFrame", shown)


def test_a_page_honours_the_directives_and_runs_only_the_reference(tmp_path):
    sources = [
        "#| hide\nfrom fgvc_fast import load\nfrom fgvc_fast.manual import show_doc\n1 / 0",
        "#| echo: false\ndraw()",
        "train()\nassert trained  #| hide_line\nshow_doc(load)",
    ]
    written = [nbformat.v4.new_markdown_cell("# Title"), *map(nbformat.v4.new_code_cell, sources)]
    nbformat.write(nbformat.v4.new_notebook(cells=written), tmp_path / "01_topic.ipynb")
    heading, drawing, training, reference = (cell.source for cell in page(tmp_path / "01_topic.ipynb").cells)
    assert "title: Title" in heading and (drawing, training) == (sources[1], "train()")
    assert reference.startswith("### load\n") and fgvc_fast.load.__doc__.strip()[:30] in reference


class Page(HTMLParser):
    """A page's anchors, the addresses that it links to or loads, and its text."""

    def __init__(self, file):
        super().__init__()
        self.anchors, self.links, self.sidebar, self.text = {""}, [], [], ""
        self.feed(file.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        attributes = dict(attrs)
        self.anchors.add(attributes.get("id"))
        self.links += [urlsplit(attributes[key]) for key in ("href", "src") if attributes.get(key)]
        if "sidebar-link" in (attributes.get("class") or ""):
            self.sidebar.append(attributes["href"].removeprefix("./"))

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("quarto"), reason="needs quarto on the PATH")
def test_the_site_builds_with_search_and_sound_links(tmp_path):
    build(site := tmp_path / "site")
    pages = {file: Page(file) for file in site.glob("*.html")}
    names = [re.sub(r"^\d+_", "", notebook.stem) + ".html" for notebook in NOTEBOOKS]
    assert site / "index.html" in pages and pages[site / names[0]].sidebar == names

    searched = json.loads((site / "search.json").read_bytes())
    assert any("fine_tune" in entry["text"] for entry in searched)
    links = [(file, link) for file, html in pages.items() for link in html.links if not (link.scheme or link.netloc)]
    links += [(site, urlsplit(entry["href"])) for entry in searched]
    targets = {((site / unquote(link.path)) if link.path else file, unquote(link.fragment)) for file, link in links}
    assert [file for file, _ in targets if not file.exists() or file.suffix == ".ipynb"] == []
    assert [(file, anchor) for file, anchor in targets if file in pages and anchor not in pages[file].anchors] == []

    anchors = {anchor for html in pages.values() for anchor in html.anchors}
    assert [name for name in public_names() if name.lower() not in anchors] == []
    assert not re.findall(r"#\| ?\w+|@param|show_doc\(", "".join(html.text for html in pages.values()))


def test_the_readme_links_to_every_notebook_and_to_nothing_that_is_missing():
    targets = {ROOT / target for target in re.findall(r"\]\(([^):#]+)\)", (ROOT / "README.md").read_text("utf-8"))}
    assert targets >= set(NOTEBOOKS) and [target for target in targets if not target.exists()] == []


def readme_blocks(language):
    text = (ROOT / "README.md").read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    """The working folder that the README assumes: photos/, labels.csv and new_photos/, with very few photos.

    The CPU's preset keeps its pretrained backbone, which is downloaded unless it is cached, and gets small views.
    """
    table = fgvc_fast.make_demo_data(tmp_path / "drawn", train=4, test=1, side=112)
    shutil.move(table.parent / "photos/train", tmp_path / "photos")
    shutil.move(table.parent / "photos/test", tmp_path / "new_photos")
    rows = pd.read_csv(table).query("split == 'train'")
    rows.assign(path=rows.path.str.replace("/train/", "/"))[["path", "label"]].to_csv(
        tmp_path / "labels.csv", index=False
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(fgvc_fast.PRESETS, "cpu", replace(fgvc_fast.PRESETS["cpu"], size=84, raw_size=84))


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
