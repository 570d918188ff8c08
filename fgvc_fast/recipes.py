"""Everything that decides what is trained and how, as one value, and the presets."""

from dataclasses import asdict, dataclass, replace
from typing import Any, TypedDict

from fgvc_fast.errors import InputError
from fgvc_fast.options import check_values, flag, option


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A network and its training. The defaults are the preset `best`."""

    backbone: str = option("vit_base_patch14_reg4_dinov2.lvd142m", "a timm model, or an hf-hub: or local-dir: name")
    size: int = option(
        336, "the object view's side (the raw view's for plain and dmcfn); parts are half of it", least=64, most=2048
    )
    raw_size: int | None = option(
        None,
        "the raw view's side; by default `size`, at most 224 on a ViT, and more where the objects are small",
        least=64,
        most=2048,
    )
    network: str = option("branches", "the three-branch network, or the ship paper's", choices=("branches", "dmcfn"))

    localiser: str = option(
        "readout",
        "what finds the object: CAOLM with a fitted readout, CAOLM with the paper's channel sums, AOLM, or nothing",
        choices=("readout", "caolm", "aolm", "none"),
    )
    find_by: str = option(
        "auto",
        "what teaches the readout; auto takes what classifies best out of fold, the whole photo included",
        choices=("auto", "saliency", "labels"),
    )
    box_hints: bool = option(False, "let the training rows' boxes, however few, teach the readout")
    sb_aspp: bool = option(True, "pass the localiser's features through SB-ASPP")
    coordinate_attention: bool = option(True, "pass the localiser's features through coordinate attention")
    sbblock: bool = option(True, "fuse the raw and object features with SBBlock")
    margin: float = option(1.15, "how much larger than the object's box its crop is", least=1, most=3)
    parts: int = option(2, "how many of APPM's seven parts each step trains on, drawn at random", least=0, most=7)
    raw_weight: float = option(0.75, "the raw branch's loss, beside the object branch's 1", least=0)
    part_weight: float = option(0.75, "the part branch's loss, beside the object branch's 1", least=0)
    object_tokens: float = option(
        1.0, "ViT: the share of the object view's tokens that is kept, the most object-like first", least=0.1, most=1
    )
    tuned_blocks: int = option(
        0, "ViT: tune only the class token's way through this many last blocks, on stored tokens", least=0
    )
    codewords: int = option(
        0, "ViT: the classifier also reads the object's tokens pooled into this many parts (VLAD)", least=0, most=128
    )
    predict_int8: bool = option(False, "ViT: on a CPU, predict in 8 bits and make the close calls again in fp32")

    layer: str | None = option(None, "dmcfn: the layer that the fine networks pool; the stride-16 stage by default")
    pooling: str = option(
        "grid",
        "dmcfn: keep a grid of cells, as the paper does, or average each box over `layer` and the last map",
        choices=("grid", "mean"),
    )
    fusion: str = option("regularised", "dmcfn: how the four features are joined", choices=("regularised", "concat"))

    epochs: int = option(6, "passes over the training photos; 0 fits only the classifier, on frozen features", least=0)
    freeze_epochs: int = option(0, "further epochs, before those, in which only the new layers learn", least=0)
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


class RecipeKeywords(TypedDict, total=False):
    """`Recipe` as keywords, for type checkers. `localiser` takes more than a name, so functions declare it."""

    backbone: str
    size: int
    raw_size: int | None
    network: str
    find_by: str
    box_hints: bool
    sb_aspp: bool
    coordinate_attention: bool
    sbblock: bool
    margin: float
    parts: int
    raw_weight: float
    part_weight: float
    object_tokens: float
    tuned_blocks: int
    codewords: int
    predict_int8: bool
    layer: str | None
    pooling: str
    fusion: str
    epochs: int
    freeze_epochs: int
    batch_size: int
    warm_start: bool
    refit: bool
    optimizer: str
    schedule: str
    lr: float
    backbone_lr: float | None
    layer_decay: float
    frozen_groups: int
    batch_norm: str
    weight_decay: float
    label_smoothing: float
    dropout: float
    mixup: float
    min_crop: float
    seed: int


_VIT_S = "vit_small_patch14_reg4_dinov2.lvd142m"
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
    "fast": Recipe(backbone=_VIT_S),
    "cpu": Recipe(
        backbone=_VIT_S,
        size=252,
        parts=0,
        object_tokens=0.53,
        tuned_blocks=4,
        codewords=64,
        predict_int8=True,
        backbone_lr=0.2,
        frozen_groups=5,
    ),
    "paper": _PAPER,
    "mmal": replace(
        _PAPER, backbone="resnet50.tv_in1k", localiser="aolm", sbblock=False, raw_weight=1, part_weight=1, mixup=0
    ),
    "plain": Recipe(localiser="none", parts=0),
    "dmcfn": Recipe(
        network="dmcfn", backbone="vgg16.tv_in1k", size=224, parts=0, pooling="mean", epochs=12, dropout=0.5
    ),
}


def make_recipe(preset: str | Recipe, **changes: Any) -> Recipe:
    """A preset, by name or as a value, with some fields changed. A change that would have no effect is refused."""
    if not isinstance(preset, Recipe) and preset not in PRESETS:
        raise InputError(f"There is no preset {preset!r}. Set --preset to one of: {', '.join(PRESETS)}.")
    base = preset if isinstance(preset, Recipe) else PRESETS[preset]
    recipe = replace(base, **changes)
    for reason, names in _unused(recipe):
        for name in names:
            if getattr(recipe, name) != getattr(base, name) and not (name == "parts" and not recipe.parts):
                raise InputError(f"{flag(name)} ({name}=) has no effect {reason}. Leave it out.")
    return recipe


def preset_name(recipe: Recipe) -> str:
    """The nearest preset and what differs from it, such as "fast with size=224, epochs=0"."""
    values = asdict(recipe)
    changes = {
        name: [f"{field}={value}" for field, value in values.items() if value != getattr(preset, field)]
        for name, preset in PRESETS.items()
    }
    name = min(changes, key=lambda name: len(changes[name]))
    return f"{name} with {', '.join(changes[name])}" if changes[name] else name


def _unused(recipe: Recipe) -> list[tuple[str, list[str]]]:
    """The fields that this recipe's network does not read, with the reason."""
    readout = ["find_by", "box_hints", "object_tokens", "tuned_blocks", "codewords"]
    caolm = [*readout, "sb_aspp", "coordinate_attention"]
    crops = [*caolm, "sbblock", "margin", "parts", "raw_weight", "part_weight"]
    if recipe.network == "dmcfn":
        return [("on dmcfn", [*crops, "localiser", "raw_size"])]
    unused = [
        ("except on dmcfn", ["layer", "pooling", "fusion"]),
        (
            f"with the localiser {recipe.localiser!r}",
            {"none": crops, "aolm": caolm, "caolm": readout, "readout": []}[recipe.localiser],
        ),
    ]
    if not recipe.parts:
        unused.append(("without parts", ["part_weight"]))
    if recipe.tuned_blocks:
        unused.append(("on stored tokens (--tuned-blocks)", ["parts", "mixup", "min_crop", "raw_weight"]))
    return unused
