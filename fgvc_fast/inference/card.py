"""The model card of a run folder, in the form that the Hugging Face Hub shows. It names no path and no photo."""

import html
import json
import re
from pathlib import Path

from fgvc_fast.files import replacing
from fgvc_fast.heads.calibration import with_interval
from fgvc_fast.inference.format import Saved

CARD = "README.md"
MOST_CLASSES = 500  # listed; model.json has all
_OPENING = "---\nlibrary_name: fgvc_fast\n"


def _literal(text: str) -> str:
    """Text that Markdown shows as it is."""
    return re.sub(r"[\\`*_\[\]|$~!:@]", lambda match: f"&#{ord(match[0])};", html.escape(" ".join(text.split())))


def card_text(saved: Saved) -> str:
    """The classes, the figures and the backbone's licence."""
    network = saved.predictor.network
    name, licence = network.backbone.public_name, network.backbone.licence
    scored, bank = saved.validation, saved.bank and saved.bank.training
    counts = bank.labels.bincount(minlength=len(saved.classes)).tolist() if bank else [""] * len(saved.classes)
    rows = [f"| {_literal(label)} | {count} |" for label, count in zip(saved.classes, counts, strict=True)]
    if len(rows) > MOST_CLASSES:
        rows[MOST_CLASSES:] = [f"| and {len(rows) - MOST_CLASSES:,} more, in `model.json` | |"]
    accuracy = "not measured"
    if scored and scored["photos"]:
        accuracy = f"{with_interval(scored['correct'], scored['photos'])} on {scored['photos']:,} photos"
    hinted = network.choice and network.choice.way == "boxes"
    lines = [
        f"{_OPENING}pipeline_tag: image-classification",
        f"tags: {json.dumps(['fine-grained', 'timm'])}",
        "---",
        "",
        f"# A classifier of {len(saved.classes):,} look-alike classes",
        "",
        "```python",
        "from fgvc_fast import load",
        "",
        'load("hf://USER/NAME").predict("photos/")  # or the path of this folder',
        "```",
        "",
        f"- Validation accuracy: {accuracy}",
        f"- Trained on {len(saved.fitted):,} photos, from {'labels and box hints' if hinted else 'labels alone'}",
        f"- Backbone: {_literal(name)}, {'tuned' if saved.tuned else 'frozen'}",
        f"- Licence of the backbone's weights: {_literal(licence) if licence else 'not stated; ask their publisher'}",
        "",
        "| Class | Training photos |",
        "|:--|--:|",
        *rows,
    ]
    return "\n".join(lines) + "\n"


def write_card(saved: Saved, folder: Path) -> None:
    """Write the card, unless the folder has a README of its own."""
    file = folder / CARD
    if not file.exists() or file.read_text("utf-8", "replace").startswith(_OPENING):
        with replacing(file) as partial:
            partial.write_text(card_text(saved), encoding="utf-8", errors="replace")
