"""One call of `predict`: inputs, answers, frames, and the table and folders that it writes."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch

from fgvc_fast.errors import InputError
from fgvc_fast.files import claim_folder, expanded
from fgvc_fast.inference.answers import Answer, answer, observations, pooled
from fgvc_fast.inference.frames import Framer, with_named_index
from fgvc_fast.inference.inputs import Inputs, Photo
from fgvc_fast.inference.journal import keeping
from fgvc_fast.inference.sheets import claim_sheet, open_sheet
from fgvc_fast.inference.sorting import Sorter
from fgvc_fast.options import PathOptions, PredictOptions, sort_options
from fgvc_fast.progress import progress

if TYPE_CHECKING:
    from fgvc_fast.inference.model import Model

ROWS_A_FRAME = 256


def fingerprint(model: "Model") -> str:
    """A digest of all that decides a model's answers."""
    digest = hashlib.sha256(ascii((model.classes, model.recipe, model.saved.source_side)).encode())
    for tensor in model.predictor.state_dict().values():
        digest.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def stream_frames(model: "Model", given: Any, options: Mapping[str, Any]) -> Iterator[pd.DataFrame]:
    """The frames of `Model.stream`. Every place to be written is claimed before the first photo is read."""
    asked, reading = sort_options(options, PredictOptions, PathOptions)
    wanted = PredictOptions(**asked)
    sort_into = None if wanted.sort_into is None else expanded(wanted.sort_into)
    inputs = Inputs(given, reading, skip=sort_into)
    groups = None if wanted.pool_by is None else observations(inputs, wanted.pool_by)

    def run(photos: Iterable[Photo]) -> Iterator[Answer]:
        return answer(model, photos, wanted.batch_size, wanted.embeddings)

    with ExitStack() as stack:
        answers, outputs = run(inputs), list[Callable[[pd.DataFrame], None]]()
        if sort_into is not None:
            outputs.append(Sorter(stack.enter_context(claim_folder(sort_into, writes=())), model.classes))
        if wanted.out is not None:
            identity = fingerprint(model)
            maker = f"predict {identity}"
            claimed = claim_sheet(wanted.out, inputs=inputs.files(), overwrite=wanted.overwrite, maker=maker)
            out = stack.enter_context(claimed)
            identity += " with embeddings" if wanted.embeddings else ""
            journal = stack.enter_context(keeping(out, identity, model.classes, inputs.files(), wanted.overwrite))
            answers = journal.resume(inputs, run)
            add = stack.enter_context(open_sheet(out))
            outputs.append(lambda frame: add(with_named_index(frame)))
        answers = _counted(answers, len(inputs.index) if inputs.index is not None else None)
        answers = answers if groups is None else pooled(answers, groups)
        frame_of, any_read = Framer(model, inputs, wanted), False
        while some := list(itertools.islice(answers, ROWS_A_FRAME)):
            frame = frame_of(some)
            for output in outputs:
                output(frame)
            any_read = any_read or bool(frame.error.isna().any())
            yield frame
        if not any_read and wanted.out is not None and out.exists():
            raise InputError(f"No photo could be read, so {out} is left as it was. Check that they are still in place.")


def _counted(answers: Iterable[Answer], total: int | None) -> Iterator[Answer]:
    with progress("Predicting", total) as bar:
        for one in answers:
            bar.update()
            yield one
