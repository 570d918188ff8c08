"""Build the manual's site in _site/: `python tests/build_site.py`. Needs `quarto` on the PATH.

Results come from the notebooks' stored outputs and the reference from the live code, so nothing is trained.
"""

import ast
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml
from fastcore.nbio import mk_cell, read_nb, write_nb
from nbdev.frontmatter import FrontmatterProc
from nbdev.process import NBProcessor

NBS = Path(__file__).resolve().parent.parent / "nbs"
NOTEBOOKS = sorted(NBS.glob("*.ipynb"), key=lambda file: (file.stem != "index", file.name))
REFERENCE = ("show_command(", "show_doc(", "show_options(", "show_source(")


def with_live_reference(file):
    """A notebook without its set-up form, and with each cell's closing `show_doc` or the like turned into prose.

    Of the other code, only the imports at the top level of a cell are run.
    """
    notebook, names, cells = read_nb(file), {}, []
    for cell in notebook.cells:
        if cell.source.startswith("# @title"):
            continue
        statements = ast.parse(cell.source).body if cell.cell_type == "code" else []
        for statement in statements:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                exec(ast.unparse(statement), names)
        if statements and (call := ast.unparse(statements[-1])).startswith(REFERENCE):
            if len(statements) > 1:
                cell.set_source("\n".join(cell.source.splitlines()[: statements[-1].lineno - 1]))
                cell.outputs = [output for output in cell.outputs if output["output_type"] != "execute_result"]
                cells.append(cell)
            cell = mk_cell(eval(call, names).data.removeprefix("---\n\n"), "markdown")
        cells.append(cell)
    notebook["cells"] = cells
    return notebook


def leave_out_hidden(cell):
    """`#| hide` and `#| hide_line`. nbdev.processors, which has them, fails to import on the newest fastcore."""
    if cell.cell_type == "code" and cell.source:
        lines = [line for line in cell.source.splitlines() if not re.search(r"#\| *hide_line$", line)]
        cell.source = None if "hide" in cell.directives_ else "\n".join(lines)


def page(file):
    """A notebook as Quarto gets it. Quarto's own directives, such as `#| echo: false`, are left for it."""
    notebook = with_live_reference(file)
    NBProcessor(nb=notebook, procs=[FrontmatterProc, leave_out_hidden], rm_directives="quarto").process()
    return notebook


def build(out):
    with tempfile.TemporaryDirectory() as folder:
        project = Path(shutil.copytree(NBS, Path(folder, "nbs"), ignore=shutil.ignore_patterns(".*", "runs")))
        for file in NOTEBOOKS:
            write_nb(page(file), project / file.name)
        settings = yaml.safe_load((NBS / "_quarto.yml").read_text())
        settings["website"]["sidebar"]["contents"] = [file.name for file in NOTEBOOKS]
        (project / "_quarto.yml").write_text(yaml.safe_dump(settings))
        subprocess.run(["quarto", "render", project, "--no-execute"], check=True)
        shutil.rmtree(out, ignore_errors=True)
        shutil.move(project / "_site", out)


if __name__ == "__main__":
    if not shutil.which("quarto"):
        sys.exit("quarto is not on the PATH. Install it from quarto.org or from conda-forge.")
    build(NBS.parent / "_site")
