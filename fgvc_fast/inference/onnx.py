"""A saved model as one ONNX file: both passes, the localiser and the crop, with its classes and preprocessing."""

import copy
import importlib.util
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from fgvc_fast.errors import InputError
from fgvc_fast.files import claim, replacing
from fgvc_fast.inference.format import Saved
from fgvc_fast.inference.model import Run, as_model
from fgvc_fast.inference.predictor import Prediction, Predictor
from fgvc_fast.inference.runs import maker_of
from fgvc_fast.progress import say

OPSET = 18
MOST_BYTES = 2**31 - 2**24  # of weights: protobuf's limit, less room for the graph

OUTPUTS = {
    "probabilities": "float32, batch x classes: calibrated, in the order of `classes`",
    "box": "float32, batch x 4: the object's x0, y0, x1, y1 in fractions of the upright photo's width and height",
    "unknown": "bool, batch: whether the photo is unlike every class",
    "familiarity": "float32, batch: the score that `unknown` thresholds; higher is more like a known class",
    "embedding": "float32, batch x features: what the classifier reads",
    "found": "bool, batch: false where no object was cut out, and the whole photo was used",
    "several": "bool, batch: whether a second object of comparable size stands apart from the first",
}


def _about(saved: Saved) -> dict[str, Any]:
    """All that a program needs beside the graph."""
    side = saved.source_side
    preprocessing = {
        "input": "pixels",
        "dtype": "uint8",
        "layout": "batch, height, width, RGB",
        "side": side,
        "steps": "Turn the photo upright by its EXIF, convert it to RGB (transparency over white), and squash all of "
        "it to side x side. Do not crop, pad or normalise.",
        "pillow": [  # of Pillow's filters, these come closest to `read_view`: under one grey level apart on average
            "photo = Image.open(path)",
            f"photo.draft(None, ({side}, {side}))",
            "photo = ImageOps.exif_transpose(photo).convert('RGB')",
            f"resample = Image.Resampling.HAMMING if min(photo.size) >= {side} else Image.Resampling.BICUBIC",
            f"pixels = np.asarray(photo.resize(({side}, {side}), resample))[None]",
        ],
    }
    return {
        "classes": saved.classes,
        "input_size": side,
        "preprocessing": preprocessing,
        "outputs": OUTPUTS,
        "recipe": asdict(saved.recipe),
    }


def _antialiased_resize(mode: str) -> Callable:
    """A translation of torch's antialiased resize into two matrix products, since ONNX's Resize gives other numbers.

    The resize is linear and separable, so resizing an identity matrix along one axis gives that axis's weights.
    """
    from onnxscript import ir
    from onnxscript import opset18 as op

    def weights(before: int, after: int) -> Any:
        matrix = F.interpolate(torch.eye(before)[None, None], (after, before), mode=mode, antialias=True)[0, 0]
        return op.Constant(value=ir.tensor(matrix.numpy()))  # type: ignore[arg-type]

    def resize(images: Any, output_size: Any, align_corners: bool, scale_factors: Any = None) -> Any:
        rows, columns = (weights(images.shape[axis], output_size[axis]) for axis in (-2, -1))
        return op.MatMul(rows, op.MatMul(images, op.Transpose(columns, perm=[1, 0])))

    return resize


def _roi_pool(maps: Any, boxes: Any, scale: float, height: int, width: int) -> tuple[Any, Any]:
    """A translation of torchvision's RoI pooling, whose second output, for the gradient, is never read."""
    from onnxscript import opset18 as op

    pooled = op.MaxRoiPool(maps, boxes, pooled_shape=[height, width], spatial_scale=scale)
    return pooled, op.Identity(pooled)


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporter's notes on its own internals. Its failures are exceptions."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _portable(predictor: Predictor) -> Predictor:
    """A copy in fp32 on the CPU, whatever the original's compute options."""
    return copy.deepcopy(predictor).to("cpu", torch.float32).eval().requires_grad_(False)


def _trace(predictor: Predictor, side: int) -> Any:
    """The graph as an `onnx.ModelProto`, without the exporter's stack traces and the paths in them."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    aten = torch.ops.aten
    program = torch.onnx.export(
        predictor,
        (torch.zeros(2, side, side, 3, dtype=torch.uint8),),
        input_names=["pixels"],
        output_names=Prediction._fields,
        dynamic_shapes=({0: "batch"},),
        opset_version=OPSET,
        custom_translation_table={
            aten._upsample_bilinear2d_aa.vec: _antialiased_resize("bilinear"),
            aten._upsample_bicubic2d_aa.vec: _antialiased_resize("bicubic"),
            torch.ops.torchvision.roi_pool.default: _roi_pool,
        },
        verbose=False,
    )
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)
    return program.model_proto


def _claim_json(stack: ExitStack, file: Path, overwrite: bool, maker: str) -> Path:
    """Claim birds.json for birds.onnx or, if that name is taken, birds.onnx.json."""

    def is_earlier(path: Path) -> bool:
        with open(path, "rb") as stream:
            return overwrite and stream.read(1000).startswith(_json_text({"onnx": file.name})[:-2].encode())

    short, long = file.with_suffix(".json"), file.with_name(f"{file.name}.json")
    if short != file and not long.exists():
        with suppress(InputError):
            return stack.enter_context(claim(short, own=is_earlier, maker=f"{maker} {file.name}"))
    return stack.enter_context(claim(long, overwrite=overwrite, maker=f"{maker} {file.name}"))


def _json_text(content: dict[str, Any]) -> str:
    return json.dumps(content, indent=1)


def export_onnx(run: Run, file: str | Path, *, int8: bool = False, overwrite: bool = False) -> None:
    """Write a run as one self-contained ONNX graph that takes any batch size, and its description as JSON beside it.

    The input `pixels` is uint8, batch x side x side x RGB. The outputs are `probabilities`, `box`, `unknown`,
    `familiarity`, `embedding`, `found` and `several`. The graph's metadata and the JSON both hold `classes`,
    `input_size`, `preprocessing`, `outputs` and `recipe`. For birds.onnx the JSON is birds.json or, if that name is
    taken, birds.onnx.json.

    Args:
        run: a run folder, a loaded `Model` or a trained Learner
        file: the graph to write
        int8: quantise the backbone to 8 bits; otherwise the graph is fp32
        overwrite: replace a file that this run did not write, or that was edited since

    Example:
        export_onnx("runs/birds", "birds.onnx", int8=True)
    """
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise InputError("ONNX export needs the onnx extra. In the package's clone, run `pip install '.[onnx]'`.")
    model = as_model(run, {"device": "cpu"} if isinstance(run, str | Path) else {})
    saved, maker = model.saved, maker_of("export", run, model)
    if model.extractor.steps.custom:
        raise InputError("The learner has prediction steps of its own, which a graph would lack. Use `learn.export`.")
    size = 4 * sum(tensor.numel() for tensor in saved.predictor.state_dict().values())
    if size > MOST_BYTES:
        raise InputError(f"The model takes {size / 1e9:.1f} GB, and one ONNX file holds 2.1. Use a smaller --backbone.")
    with ExitStack() as stack:
        file = stack.enter_context(claim(file, overwrite=overwrite, maker=maker))
        beside = _claim_json(stack, file, overwrite, maker)
        say("Tracing the network; this can take a minute.")
        with _quiet():
            graph = _trace(predictor := _portable(saved.predictor), saved.source_side)
        if int8:
            from fgvc_fast.inference.quantising import quantise

            quantise(graph.graph, predictor.network)
        for key, value in (about := _about(saved)).items():
            graph.metadata_props.add(key=key, value=json.dumps(value))
        with replacing(beside) as description, replacing(file) as partial:
            description.write_text(_json_text({"onnx": file.name} | about), encoding="utf-8")
            partial.write_bytes(graph.SerializeToString())
    say(f"Wrote {file} and {beside.name}.")
    if int8 and not any(node.op_type == "MatMulInteger" for node in graph.graph.node):
        say("This backbone is all convolutions, which are only stored in 8 bits: the file is smaller, but no faster.")
    if saved.predictor.crops and saved.predictor.network.takes_closeups:
        say(
            f"The graph cuts the object from its {saved.source_side} px input, where `predict` reads a small object "
            "from a large photo's own pixels, so on such photos it can be less accurate."
        )
