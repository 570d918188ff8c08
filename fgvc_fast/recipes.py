"""Everything that decides what is trained and how, as one value, and the presets."""

from dataclasses import dataclass, replace
from typing import Any

from fgvc_fast.errors import InputError
from fgvc_fast.options import check_values, option


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A network and its training. The defaults are the preset `best`."""

    backbone: str = option("vit_base_patch14_reg4_dinov2.lvd142m", "a timm model: a CNN, a ViT or a Swin")
    size: int = option(
        336, "the object view's side (the raw view's for plain and dmcfn); parts are half of it", least=64, most=2048
    )
    raw_size: int | None = option(
        None, "the raw view's side; by default `size`, or at most 224 on a ViT", least=64, most=2048
    )
    network: str = option("branches", "the three-branch network, or the ship paper's", choices=("branches", "dmcfn"))

    localiser: str = option(
        "readout",
        "what finds the object: CAOLM with a fitted readout, CAOLM with the paper's channel sums, AOLM, or nothing",
        choices=("readout", "caolm", "aolm", "none"),
    )
    sb_aspp: bool = option(True, "pass the localiser's features through SB-ASPP")
    coordinate_attention: bool = option(True, "pass the localiser's features through coordinate attention")
    sbblock: bool = option(True, "fuse the raw and object features with SBBlock")
    margin: float = option(1.15, "how much larger than the object's box its crop is", least=1, most=3)
    parts: int = option(2, "how many of APPM's seven parts each step trains on, drawn at random", least=0, most=7)
    raw_weight: float = option(0.75, "the raw branch's loss, beside the object branch's 1", least=0)
    part_weight: float = option(0.75, "the part branch's loss, beside the object branch's 1", least=0)

    layer: str | None = option(None, "dmcfn: the layer that the fine networks pool; the stride-16 stage by default")
    fusion: str = option("regularised", "dmcfn: how the four features are joined", choices=("regularised", "concat"))

    epochs: int = option(6, "passes over the training photos; 0 fits only the classifier, on frozen features", least=0)
    batch_size: int = option(16, "photos in a step; lowered to fit the training set and the GPU's memory", least=1)
    warm_start: bool = option(True, "fit the classifier to frozen features before the first step")
    refit: bool = option(True, "fit the classifier again, to the tuned features, after the last step")
    optimizer: str = option("adamw", "AdamW, or SGD with momentum 0.9", choices=("adamw", "sgd"))
    schedule: str = option(
        "cosine", "warm-up then cosine decay, or one tenfold cut after three quarters", choices=("cosine", "step")
    )
    lr: float = option(1e-3, "the peak learning rate of the new layers", least=1e-12)
    backbone_lr: float | None = option(
        None, "the rate of the backbone's top as a share of `lr`; by default what suits the backbone", least=0
    )
    layer_decay: float = option(
        0.75, "each lower sixth of the backbone learns at this share of the rate above it", least=0, most=1
    )
    frozen_groups: int = option(1, "how many sixths of the backbone, from the input up, stay frozen", least=0, most=6)
    batch_norm: str = option(
        "frozen",
        "BatchNorm: kept as pretrained, with statistics learned for each view, or with shared statistics",
        choices=("frozen", "per_view", "shared"),
    )
    weight_decay: float = option(0.05, "weight decay", least=0)
    label_smoothing: float = option(0.1, "label smoothing", least=0, most=0.9)
    dropout: float = option(0.0, "dropout before the classifiers", least=0, most=0.9)
    mixup: float = option(0.0, "MixUp's alpha; 0 switches it off", least=0)
    min_crop: float = option(
        0.5, "the least share of a photo that the default augmentation keeps; 1 only flips", least=0.05, most=1
    )
    seed: int = option(0, "seeds the split, the new weights, the order and the augmentation", least=0, most=2**32 - 1)

    def __post_init__(self) -> None:
        check_values(self)


_PAPER = Recipe(
    backbone="resnext50_32x4d.a1h_in1k",
    size=448,
    localiser="caolm",
    margin=1,
    parts=7,
    epochs=24,
    batch_size=6,
    warm_start=False,
    refit=False,
    optimizer="sgd",
    schedule="step",
    layer_decay=1,
    frozen_groups=0,
    batch_norm="per_view",
    weight_decay=1e-4,
    label_smoothing=0,
    dropout=0.5,
    mixup=0.1,
    min_crop=1,
)

PRESETS = {
    "best": Recipe(),
    "fast": Recipe(backbone="vit_small_patch14_reg4_dinov2.lvd142m"),
    "paper": _PAPER,
    "mmal": replace(
        _PAPER, backbone="resnet50.tv_in1k", localiser="aolm", sbblock=False, raw_weight=1, part_weight=1, mixup=0
    ),
    "plain": Recipe(localiser="none", parts=0),
    "dmcfn": Recipe(network="dmcfn", backbone="vgg16.tv_in1k", size=224, parts=0, epochs=12, dropout=0.5),
}
DEFAULT_PRESET = "best"


def make_recipe(preset: str | Recipe | None = None, **changes: Any) -> Recipe:
    """A preset, by name or as a value, with some fields changed."""
    preset = preset or DEFAULT_PRESET
    if not isinstance(preset, Recipe) and preset not in PRESETS:
        raise InputError(f"There is no preset {preset!r}. Set --preset to one of: {', '.join(PRESETS)}.")
    return replace(preset if isinstance(preset, Recipe) else PRESETS[preset], **changes)
