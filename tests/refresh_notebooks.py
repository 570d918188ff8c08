"""Run notebooks and store their outputs: `python tests/refresh_notebooks.py [NOTEBOOK...]`, all of them by default.

Progress bars, the temporary folder's path, outputs that the site hides and what an editor adds are left out, and the
metadata that Colab reads is put in.
"""

import re
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from packaged import ROOT

METADATA = {
    "accelerator": "GPU",
    "colab": {"gpuType": "T4"},
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}
UNSHOWN = re.compile(r"#\| (hide|output: false)\n")
SCRATCH = re.compile(re.escape(str(Path(tempfile.gettempdir()).resolve())) + r"/tmp\w+/")


def tidy(outputs):
    """The outputs that a reader needs, with neighbouring text joined."""
    kept = []
    for output in outputs:
        if output.output_type == "stream":
            text = re.sub(r"[^\n]*\r", "", output.text.replace("\r\n", "\n"))  # a bar redraws its line, then clears it
            text = SCRATCH.sub("", re.sub(r".*( photos/s|s/ photos).*", "", text))
            if not text.strip():
                continue
            if kept and kept[-1].output_type == "stream":
                kept[-1].text += text
            else:
                kept.append(nbformat.v4.new_output("stream", name="stdout", text=text))
            continue
        if "image/jpeg" in output.data:
            output.data.pop("image/png", None)
        for kind in {"text/html", "text/plain"} & set(output.data):
            output.data[kind] = SCRATCH.sub("", output.data[kind])
        if "text/html" in output.data:
            html = re.sub(r"(?s)<style>.*?</style>|<progress.*?</progress>[^<]*", "", output.data["text/html"])
            if not re.sub(r"<[^>]*>", "", html).strip():
                continue
            output.data["text/html"] = html
        if len(output.data) > 1:
            output.data.pop("text/plain", None)
        if output.data.get("text/plain") != "":
            kept.append(output)
    return kept


def refresh(file):
    notebook = nbformat.read(file, 4)
    NotebookClient(notebook, kernel_name="python3", record_timing=False).execute(cwd=file.parent)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [] if UNSHOWN.match(cell.source) else tidy(cell.outputs)
            cell.metadata = {key: value for key, value in cell.metadata.items() if key in ("cellView", "tags")}
    notebook.metadata = nbformat.from_dict(METADATA)
    nbformat.write(notebook, file)


if __name__ == "__main__":
    for name in sys.argv[1:] or sorted((ROOT / "nbs").glob("*.ipynb")):
        refresh(Path(name))
