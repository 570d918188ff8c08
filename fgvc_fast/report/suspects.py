"""Likely wrong labels, from out-of-fold predictions on frozen features."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fgvc_fast.heads.discriminant import out_of_fold
from fgvc_fast.inference.model import Model
from fgvc_fast.inference.pretrained import cached_weights, load_pretrained
from fgvc_fast.nn.backbone import Backbone
from fgvc_fast.report.passes import pooled_features

COLUMNS = ["path", "label", "suggested", "label_probability", "split", "trim"]


def rank_labels(features: Tensor, labels: Sequence[str]) -> pd.DataFrame:
    """Every row, indexed by its position, with the least believable label first.

    `suggested` and `label_probability` come from a classifier on `features` (N, D) that did not see the row.
    """
    codes, classes = pd.factorize(np.array(labels, object), sort=True)
    units = torch.arange(len(codes), device=features.device)
    likeliest, _, own, _ = out_of_fold(features, torch.from_numpy(codes).to(features.device), len(classes), units)
    own = own.double().cpu()
    table = pd.DataFrame({"suggested": classes[likeliest.cpu().numpy()], "label_probability": own.exp().numpy()})
    return table.iloc[own.argsort(stable=True).numpy()]


def untuned_backbone(model: Model) -> Backbone | None:
    """The model's backbone as it was before any step, or None if its weights are not on this machine.

    A tuned backbone has learned the wrong labels too, so its features agree with them.
    """
    own = model.predictor.network.backbone
    if not model.saved.tuned:
        return own
    if not (file := cached_weights(own)):
        return None
    with torch.random.fork_rng(devices=[]):
        backbone = Backbone(own.name)
    load_pretrained(backbone, file)
    return backbone.to(model.device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]


def find_suspects(model: Model, backbone: Backbone, table: pd.DataFrame) -> pd.DataFrame:
    """The rows whose label is not the likeliest class on `backbone`'s features, the least believable first."""
    if table.label.nunique() < 2:
        return pd.DataFrame(columns=COLUMNS)
    ranked = rank_labels(pooled_features(model, backbone, table), table.label.tolist())
    ranked = ranked.join(table.reset_index(drop=True))
    return ranked.loc[ranked.suggested != ranked.label, COLUMNS].reset_index(drop=True)
