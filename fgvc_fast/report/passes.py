"""A saved model's passes over a verified table, for what a prediction does not hold."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fgvc_fast.data.cache import ViewCache
from fgvc_fast.data.prefetch import prefetched
from fgvc_fast.inference.model import Model
from fgvc_fast.nn.backbone import Backbone
from fgvc_fast.nn.boxes import crop, resize, scale_boxes, to_source
from fgvc_fast.nn.three_branch import FUSION_SHARES
from fgvc_fast.progress import progress
from fgvc_fast.report.pictures import Look, looks
from fgvc_fast.runtime.execution import Execution, executing


def _sources(model: Model, table: pd.DataFrame, title: str) -> Iterator[Tensor]:
    """Batches of source views on the model's device."""
    cache, size = ViewCache(model.saved.source_side), model.batch_size

    def read(start: int) -> np.ndarray:
        return np.stack([cache.read(row.path, row.trim).pixels for row in table[start : start + size].itertuples()])

    with progress(title, len(table)) as bar:
        for pixels in prefetched(read, range(0, len(table), size), ahead=4, threads=4):
            with executing(Execution(model.execution.half)):
                yield to_source(torch.from_numpy(pixels).to(model.device))
            bar.update(len(pixels))


@torch.no_grad()
def where_it_looks(model: Model, table: pd.DataFrame) -> list[Look]:
    """Each row's map and object box, and its part boxes if the recipe trains on parts."""
    network, crops, seen = model.predictor.network, model.predictor.crops, []
    for source in _sources(model, table, "Drawing"):
        views = network.infer(source, crops)
        has_parts = "parts" in network.branch_weights
        seen += looks(views, network.propose_parts(views) if has_parts else None)  # type: ignore[operator]
    return seen


@torch.no_grad()
def pooled_features(model: Model, backbone: Backbone, table: pd.DataFrame) -> Tensor:
    """`backbone`'s features (N, D) of each whole photo, blended with those of the model's object crop if it has one."""
    network, recipe, batches = model.predictor.network, model.recipe, []
    own = backbone is network.backbone
    for source in _sources(model, table, "Checking the labels"):
        views = network(source) if own or model.predictor.crops else None
        features = (views.raw if views and own else backbone(resize(source, network.raw_side))).pooled
        if views and model.predictor.crops:
            boxes = scale_boxes(network.find_object(views), recipe.margin)
            close = backbone(crop(source, boxes[:, None], backbone.fit_side(recipe.size)), "object").pooled
            features = features.lerp(close, FUSION_SHARES[1] / sum(FUSION_SHARES))
        batches.append(features)
    return torch.cat(batches)
