"""Going on from an earlier run, without forgetting what it knew."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import torch

from fgvc_fast.errors import InputError
from fgvc_fast.features.extractor import features_key
from fgvc_fast.heads.bank import Bank
from fgvc_fast.inference.format import Saved
from fgvc_fast.nn.network import Network

ENOUGH = 0.9  # of the earlier run's photos, for the new data to stand in for them


@dataclass(frozen=True)
class Start:
    """What a learner took over from an earlier run."""

    folder: Path
    bank: Bank | None  # the earlier photos' embeddings, by the new run's classes
    features_key: str  # names the network for which the bank holds
    absent: list[str]  # classes that the new data has no training photo of
    complete: bool  # whether the new data stands in for the earlier run's, or is to replace it

    def usable_bank(self, network: Network, crops: bool, side: int) -> Bank | None:
        """The bank, as long as the network gives the features that it holds."""
        return self.bank if self.bank and features_key(network, crops, side) == self.features_key else None

    def check(self, steps: bool, has_bank: bool) -> None:
        """Refuse a fit that would forget."""
        if self.complete or (steps and not self.absent) or (has_bank and not steps):
            return
        lacking = (
            f"no photo of {len(self.absent)} of its classes, such as {self.absent[0]!r}"
            if self.absent
            else "few of its photos"
        )
        if has_bank:
            cause, mend = "Tuning the backbone", "set --epochs 0 (epochs=0), which needs none of them"
        elif self.bank:
            cause, mend = "A changed network", "leave out --preset and the options that change the network"
        else:
            cause, mend = "It keeps no features of its photos, so fitting it again", "train afresh on both"
        raise InputError(
            f"The new data has {lacking}: --start {self.folder} knows more. {cause} would forget the rest. Give the "
            f"earlier photos too, or {mend}. --replace-classes (replace_classes=True) keeps only the new data."
        )


def start_from(folder: Path, saved: Saved, table: pd.DataFrame, classes: list[str], replace_classes: bool) -> Start:
    """`table` holds the new photos, and `classes` are those of the new run."""
    train = table[table.split == "train"]
    absent = [] if replace_classes else sorted(set(saved.classes) - set(train.label))
    covered = len(saved.fitted.digests & set(train.digest)) >= ENOUGH * len(saved.fitted)
    bank = None if replace_classes or not saved.bank else saved.bank.renamed(saved.classes, classes)
    key = features_key(saved.predictor.network, saved.predictor.crops, saved.source_side)
    return Start(folder, bank, key, absent, replace_classes or (covered and not absent))


@torch.no_grad()
def adopt(network: Network, classes: list[str], saved: Saved) -> None:
    """Give a network a saved model's weights. Classes that both know keep their rows; new ones stay random."""
    old = saved.predictor.network
    network.backbone.net.load_state_dict(old.backbone.net.state_dict())
    network.backbone.copy_statistics()
    network.backbone_loaded()
    state, index = network.state_dict(), {label: row for row, label in enumerate(saved.classes)}
    new_rows = [row for row, label in enumerate(classes) if label in index]
    old_rows = [index[classes[row]] for row in new_rows]
    by_class = {name for name, layer in old.named_modules() if layer in old.classifiers()}
    for name, value in old.state_dict().items():
        if name not in state:
            continue
        if (name == "log_prior" or name.rpartition(".")[0] in by_class) and state[name].shape[1:] == value.shape[1:]:
            state[name][new_rows] = value[old_rows]
        elif state[name].shape == value.shape:
            state[name].copy_(value)
