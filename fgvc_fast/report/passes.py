"""What a saved model's steps show beyond a prediction."""

import pandas as pd
import torch
from torch import Tensor

from fgvc_fast.data.batches import Batch
from fgvc_fast.data.photo import as_photos
from fgvc_fast.drawing.pictures import Look, looks
from fgvc_fast.inference.model import Model
from fgvc_fast.nn.three_branch import ThreeBranch


def where_it_looks(model: Model, table: pd.DataFrame) -> list[Look]:
    """Each row's map and object box, and its best part boxes if the recipe trains on parts."""
    extractor, network, crops = model.extractor, model.extractor.network, model.predictor.crops

    def step(batch: Batch) -> list[Tensor]:
        views = extractor.steps(batch)
        if isinstance(network, ThreeBranch) and network.parts and crops:
            return [views.saliency(), views.box(), network.propose_parts(views)]
        return [views.saliency(), views.box(), torch.empty(len(batch), 0)]

    maps, boxes, parts = extractor.collect(
        as_photos(table), step, "Drawing", extractor.store(f"looks {model.recipe.parts}", crops=crops)
    )
    return looks(maps, boxes if crops else None, parts if parts.numel() else None)
