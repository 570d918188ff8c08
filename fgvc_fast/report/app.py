"""A local page for people who do not code: drop in photos, see the answers, download the table."""

import base64
import importlib.util
import io
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import jinja2
import pandas as pd
from PIL import Image

from fgvc_fast.data.folders import is_photo
from fgvc_fast.data.images import read_view
from fgvc_fast.data.limits import MAX_PHOTO_BYTES
from fgvc_fast.data.rows import BOX
from fgvc_fast.errors import InputError
from fgvc_fast.inference.model import Model, load
from fgvc_fast.inference.sheets import write_sheet
from fgvc_fast.options import ComputeKeywords, ComputeOptions, takes
from fgvc_fast.progress import say

if TYPE_CHECKING:
    import gradio

SHOWN_PHOTOS, SHOWN_SIDE = 100, 360


class Results:
    """What one visitor has dropped in so far: every row for the table, and a card for each of the latest photos."""

    def __init__(self) -> None:
        self.frames: list[pd.DataFrame] = []
        self.cards: list[dict[str, Any]] = []

    def add(self, model: Model, files: list[str], track: Callable[[list[str]], Iterable[str]] = iter) -> None:
        """Label uploaded files. Their rows go by the files' own names."""
        frame = model.predict(map(_photo, track(files)))
        rows = frame.tail(SHOWN_PHOTOS).to_dict("records")
        self.cards = [*map(_card, rows, files[-SHOWN_PHOTOS:]), *self.cards][:SHOWN_PHOTOS]
        self.frames.append(frame.assign(path=[Path(file).name for file in files]))

    def html(self) -> str:
        """The cards, newest first."""
        templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
        return templates.get_template("app.html").render(cards=self.cards, total=sum(map(len, self.frames)))


def _photo(file: str) -> str | bytes:
    """An upload is one photo whatever its name: a table or an archive must not lead to other files on this computer."""
    return file if is_photo(file) else Path(file).read_bytes()


def _card(row: dict, file: str) -> dict[str, Any]:
    """A row with its photo as a data URI, and its box as left, top, width and height in percent."""
    if pd.notna(row["error"]):
        return {"name": Path(file).name, "error": row["error"]}
    view, jpeg = read_view(file, SHOWN_SIDE), io.BytesIO()
    size = view.width, view.height
    shape = [max(1, round(side * SHOWN_SIDE / max(size))) for side in size]
    Image.fromarray(view.pixels).resize((shape[0], shape[1])).save(jpeg, "JPEG", quality=85)
    x0, y0, x1, y1 = (100 * row[edge] / side for edge, side in zip(BOX, size * 2, strict=True))
    uri = f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
    return row | {"name": Path(file).name, "error": None, "uri": uri, "box": (x0, y0, x1 - x0, y1 - y0)}


def _build(model: Model) -> "gradio.Blocks":
    import gradio as gr

    scratch = tempfile.TemporaryDirectory()  # lasts as long as the page

    def label(files: list[str], results: Results, progress: gr.Progress = gr.Progress()) -> tuple:  # noqa: B008
        results.add(model, files, lambda files: progress.tqdm(files, "Labelling", unit="photos"))
        table = Path(tempfile.mkdtemp(dir=scratch.name), "predictions.csv")
        write_sheet(results.frames, table)
        return None, results, results.html(), gr.DownloadButton(value=table, interactive=True)

    def clear() -> tuple:
        return None, Results(), "", gr.DownloadButton(value=None, interactive=False)

    with gr.Blocks(title="Label photos", analytics_enabled=False, delete_cache=(3600, 86400)) as page:
        gr.Markdown(f"# Label photos\nThis model tells {len(model.classes):,} classes apart.")
        drop = gr.File(label="Photos", file_count="multiple", height=170)
        with gr.Row():
            download = gr.DownloadButton("Download the table", variant="primary", interactive=False)
            again = gr.Button("Start again")
        results, cards = gr.State(Results()), gr.HTML(min_height=80)
        outputs = [drop, results, cards, download]
        drop.upload(label, [drop, results], outputs, show_progress_on=cards, api_visibility="private")
        again.click(clear, None, outputs, api_visibility="private")
    return page


@takes(ComputeOptions)
def app(run: str | Path | Model, *, port: int | None = None, **options: Unpack[ComputeKeywords]) -> "gradio.Blocks":
    """Serve a page on 127.0.0.1 that labels the photos dropped on it. It sends no analytics, and is never shared.

    A notebook shows the page inline and goes on; `.close()` on the result stops it. A script waits until Ctrl-C.

    Args:
        run: a run folder, hf://user/name, or a loaded model
        port: the port to listen on; the first free one from 7860 by default

    Example:
        page = app("runs/birds")
    """
    if not importlib.util.find_spec("gradio"):
        raise InputError("The app needs the app extra. In the package's clone, run `pip install '.[app]'`.")
    if port is not None and not 0 < port < 2**16:
        raise InputError(f"--port (port=) is {port}. Set it to a whole number from 1 to 65535.")
    if options and isinstance(run, Model):
        raise InputError(f"{next(iter(options))}= has no effect on a model that is already loaded. Give it to `load`.")
    page = _build(run if isinstance(run, Model) else load(run, **options))
    try:
        page.launch(
            server_name="127.0.0.1",
            server_port=port,
            share=False,  # in Colab, Gradio would otherwise open a public address
            quiet=True,
            prevent_thread_lock=True,
            height=800,
            max_file_size=MAX_PHOTO_BYTES,
            footer_links=[],
            run_history=False,
            enable_monitoring=False,
            mcp_server=False,
            ssr_mode=False,
        )
    except OSError:
        raise InputError(f"Port {port or 7860} is taken or forbidden. Choose another --port (port=).") from None
    say(f"The page is at {page.local_url}")
    if not hasattr(sys, "ps1"):  # neither a notebook nor a prompt keeps the process alive
        page.block_thread()
    return page
