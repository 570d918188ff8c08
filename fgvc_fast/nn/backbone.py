"""One adapter for timm's networks: any view size in; a pooled vector, a feature map and a saliency map out."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import timm
import torch
from timm.models import SwinTransformer, VisionTransformer, group_parameters
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fgvc_fast.errors import InputError
from fgvc_fast.runtime.execution import Execution, current_execution, executing
from fgvc_fast.runtime.onednn import onednn_products
from fgvc_fast.runtime.precision import autocast_type

DEPTH_GROUPS = 6
_FAMILY_OPTIONS: dict[str, dict[str, Any]] = {
    "vision_transformer": {"dynamic_img_size": True},  # any view size
    "swin_transformer": {"strict_img_size": False},
    "resnet": {"zero_init_last": False},  # untrained and frozen, such a BatchNorm would cut off its block
}


class Features(NamedTuple):
    """What one pass gives. Maps are detached, except a tapped layer that a classifier reads."""

    pooled: Tensor  # B, D
    grid: Tensor  # B, C, H, W: the last feature map
    saliency: Tensor  # B, H, W: high where the network looks
    tapped: Tensor  # B, C', H', W': an earlier layer, or empty


class _Tap:
    """A forward hook that holds a layer's output until it is taken."""

    output: Tensor | None = None

    def __call__(self, _module: nn.Module, _inputs: tuple, output: Tensor) -> None:
        self.output = output

    def take(self) -> Tensor:
        output, self.output = self.output, None
        assert output is not None
        return output


class _Statistics(nn.Module):
    """One view's own running statistics for one BatchNorm layer."""

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.register_buffer("running_mean", norm.running_mean.clone())
        self.register_buffer("running_var", norm.running_var.clone())


def _create(name: str) -> Any:
    architecture = name.split(".")[0]
    if not timm.is_model(architecture):
        raise InputError(
            f"timm has no backbone {name!r}. Give a name from timm.list_models(), such as resnet50.tv_in1k."
        )
    family = timm.models.model_entrypoint(architecture).__module__.rsplit(".", 1)[-1]
    try:
        net: Any = timm.create_model(name, num_classes=0, **_FAMILY_OPTIONS.get(family, {}))
    except RuntimeError as error:
        raise InputError(f"timm cannot build the backbone {name!r}: {error}") from None
    if family == "vgg":
        net.pre_logits = nn.Identity()  # fc6 and fc7 fix the view's size, and hide where the object is
    return net


def _trunk(net: Any, images: Tensor) -> Tensor:
    return net.forward_features(images)


@cache
def _compiled_trunk() -> Callable[[Any, Tensor], Tensor]:
    return torch.compile(_trunk, dynamic=False)


class Backbone(nn.Module):
    """A timm network behind one contract. It takes RGB views in 0..1 and normalises them as its weights expect.

    `kind` says which saliency map suits it: "attention" (a ViT's class token, last block), "sum" (the channel sum of
    a ReLU network) or "norm" (the features' length). `batch_norm` is "frozen", "per_view" or "shared".
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, name: str, batch_norm: str = "frozen") -> None:
        super().__init__()
        self.name, self.batch_norm, self.net = name, batch_norm, _create(name)
        self.register_buffer("mean", torch.tensor(self.net.pretrained_cfg["mean"]).view(1, 3, 1, 1))
        self.register_buffer("deviation", torch.tensor(self.net.pretrained_cfg["std"]).view(1, 3, 1, 1))
        self.kind, self._qkv, self._tap_learns = "norm", _Tap(), False
        self._tap: _Tap | None = None
        if isinstance(self.net, VisionTransformer) and self.net.cls_token is not None:
            self.kind = "attention"
        self.statistics = nn.ModuleDict()
        self.learning_norms = batch_norm != "frozen" and bool(self._norms())
        for norm in [] if self.learning_norms else self._norms():
            norm.requires_grad_(False)
        self._measure()
        self.train()
        self.copy_statistics()

    def _measure(self) -> None:
        """Find the stride and widths by a trial at two sizes, which also exposes a network that cannot serve."""
        try:
            self.stride = self.net.patch_embed.patch_size[0] if isinstance(self.net, VisionTransformer) else 32
            if self.kind == "attention":
                self.net.blocks[-1].attn.qkv.register_forward_hook(self._qkv)
            small, large = self.trial(2), self.trial(3)
            usable = small.grid.shape[1] == large.grid.shape[1] and small.grid.shape[2] < large.grid.shape[2]
        except (RuntimeError, AssertionError, AttributeError, ValueError, IndexError):
            usable = False
        if not usable:
            raise InputError(
                f"The backbone {self.name!r} is not supported: it does not give a feature map at two view sizes. "
                "Use a timm CNN, a ViT (DINOv2 included) or a Swin."
            )
        self.num_features, self.num_channels = large.pooled.shape[1], large.grid.shape[1]
        if self.kind == "norm" and large.grid.min() >= 0:
            self.kind = "sum"

    @torch.no_grad()
    def trial(self, cells: int) -> Features:
        """The features of a fixed pattern, `cells` strides a side."""
        side, training = cells * self.stride, self.training
        with executing(Execution()):
            features = self.eval()(torch.arange(3 * side * side).remainder(7).view(1, 3, side, side) / 6)
        self.train(training)
        return features

    def tap(self, layer: str | int | None, *, learns: bool) -> int:
        """Return an earlier layer's output from now on, with its gradient if `learns`. Gives its channel count.

        `layer` is a module's name, the stride whose last stage is meant, or None for the second-last block.
        """
        if isinstance(self.net, VisionTransformer | SwinTransformer):
            raise InputError(f"AOLM and DMCFN read a CNN's earlier layers, and {self.name!r} is not a CNN.")
        stages = {stage["reduction"]: stage["module"] for stage in self.net.feature_info}
        if layer is None:
            *_, before, last = stages.values()
            blocks = [name for name, _ in self.net.get_submodule(last).named_children() if name.isdigit()]
            layer = f"{last}.{blocks[-2]}" if len(blocks) > 1 else before
        try:
            self._tap, self._tap_learns = _Tap(), learns
            self.net.get_submodule(stages.get(layer, layer)).register_forward_hook(self._tap)
            _, channels, _, _ = self.trial(2).tapped.shape
        except (AttributeError, AssertionError, ValueError):
            names = ", ".join(f"{name} (stride {stride})" for stride, name in stages.items())
            raise InputError(f"{self.name} has no feature map {layer!r}. Set --layer to one of: {names}.") from None
        return channels

    def fit_side(self, side: float) -> int:
        """The nearest side that the stride divides."""
        return max(2, int(side / self.stride + 0.5)) * self.stride

    def depth_groups(self) -> list[list[nn.Parameter]]:
        """The trainable parameters in `DEPTH_GROUPS` runs of layers, from the input up. Some may be empty."""
        layers = list(group_parameters(self.net, self.net.group_matcher()).values())
        groups: list[list[nn.Parameter]] = [[] for _ in range(DEPTH_GROUPS)]
        for depth, layer in enumerate(layers):  # the stem joins the first block
            groups[max(depth - 1, 0) * DEPTH_GROUPS // max(len(layers) - 1, 1)] += map(self.net.get_parameter, layer)
        fixed = set() if self.learning_norms else {weight for norm in self._norms() for weight in norm.parameters()}
        return [[weight for weight in group if weight not in fixed] for group in groups]

    def _norms(self) -> list[Any]:
        return [module for module in self.net.modules() if isinstance(module, _BatchNorm)]

    def copy_statistics(self) -> None:
        """Start each later view's BatchNorm statistics from the raw view's."""
        for view in ("object", "part") if self.batch_norm == "per_view" else ():
            self.statistics[view] = nn.ModuleList(_Statistics(norm) for norm in self._norms())

    @contextmanager
    def _statistics_of(self, view: str) -> Iterator[None]:
        pairs = (
            list(zip(self._norms(), self.statistics[view].children(), strict=True)) if view in self.statistics else []
        )

        def swap() -> None:
            for norm, own in pairs:
                norm.running_mean, own.running_mean = own.running_mean, norm.running_mean
                norm.running_var, own.running_var = own.running_var, norm.running_var

        swap()
        try:
            yield
        finally:
            swap()

    def train(self, mode: bool = True) -> "Backbone":
        super().train(mode)
        for norm in self._norms() if self.batch_norm == "frozen" else ():
            norm.eval()
        return self

    def normalise(self, images: Tensor) -> Tensor:
        """Views in 0..1 as the weights expect them, in the pass's type and layout."""
        images = torch.addcmul(-self.mean / self.deviation, images, 1 / self.deviation)
        return images.to(autocast_type(images.device) or images.dtype, memory_format=torch.channels_last)

    @contextmanager
    def computing(self, device: torch.device) -> Iterator[None]:
        """The context that a pass runs in: autocast, and oneDNN unless the pass is compiled."""
        half = autocast_type(device)
        products = nullcontext() if current_execution().compiled else onednn_products(device)
        with torch.autocast(device.type, half, enabled=half is not None, cache_enabled=False), products:
            yield

    @torch.no_grad()
    def by_cell(self, grid: Tensor) -> Tensor:
        """Each cell of a feature map as a pooled vector (B, D, H, W), also where the head widens it, as MobileNet's."""
        if self.num_features == self.num_channels:
            return grid
        with self.computing(grid.device):
            cells = self.net.forward_head(grid.movedim(1, -1).flatten(0, 2)[..., None, None], pre_logits=True)
        return cells.float().unflatten(0, (-1, *grid.shape[2:])).movedim(-1, 1)

    def forward(self, images: Tensor, view: str = "raw") -> Features:
        execution = current_execution()
        if execution.replay and (replayed := execution.replay(self, images, view)) is not None:
            return Features(*replayed)
        images = self.normalise(images)
        with self.computing(images.device), self._statistics_of(view):
            last = (_compiled_trunk() if execution.compiled else _trunk)(self.net, images)
            pooled = self.net.forward_head(last, pre_logits=True)
        grid = self._as_grid(last.detach(), images.shape[-1]).float()
        tapped = self._tap.take() if self._tap else grid.new_empty(0)
        return Features(pooled.float(), grid, self._saliency(grid), tapped if self._tap_learns else tapped.detach())

    def _as_grid(self, last: Tensor, side: int) -> Tensor:
        if isinstance(self.net, VisionTransformer):
            cells = side // self.stride
            last = last[:, self.net.num_prefix_tokens :].unflatten(1, (cells, cells))
        channels_last = isinstance(self.net, VisionTransformer) or getattr(self.net, "output_fmt", "") == "NHWC"
        return last.permute(0, 3, 1, 2) if channels_last else last

    def _saliency(self, grid: Tensor) -> Tensor:
        if self.kind != "attention":
            return grid.sum(1) if self.kind == "sum" else grid.norm(dim=1)
        attention = self.net.blocks[-1].attn  # only the class token's row is needed, so fused attention stays on
        queries, keys, _ = self._qkv.take().detach().unflatten(2, (3, attention.num_heads, -1)).unbind(2)
        query, keys = attention.q_norm(queries[:, :1].float()), attention.k_norm(keys.float())
        weights = ((query * keys).sum(3) * attention.scale).softmax(1).mean(2).detach()
        return weights[:, self.net.num_prefix_tokens :].unflatten(1, grid.shape[2:])
