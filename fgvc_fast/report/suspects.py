"""Likely wrong labels, from out-of-fold predictions on frozen features."""

import numpy as np
import pandas as pd
import torch

from fgvc_fast.data.photo import as_photos
from fgvc_fast.features.extractor import Extractor
from fgvc_fast.heads.suspects import rank_suspects

COLUMNS = ["path", "label", "suggested", "label_probability", "split", "trim"]


def find_suspects(extractor: Extractor, table: pd.DataFrame) -> pd.DataFrame:
    """The rows whose label is not the likeliest class, the least believable first."""
    if table.label.nunique() < 2:
        return pd.DataFrame(columns=COLUMNS)
    features = extractor.embed(extractor.features(as_photos(table), "Checking the labels"))
    codes, classes = pd.factorize(np.array(table.label, object), sort=True)
    labels, units = (torch.tensor(column, device=features.device) for column in (codes, table.unit.to_numpy()))
    order, suggested, _, own = (column.cpu().numpy() for column in rank_suspects(features, labels, len(classes), units))
    ranked = table.assign(suggested=classes[suggested], label_probability=own).iloc[order]
    return ranked.loc[ranked.suggested != ranked.label, COLUMNS].reset_index(drop=True)
