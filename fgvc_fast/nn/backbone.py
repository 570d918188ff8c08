"""One adapter for timm's networks: any view size in; a pooled vector, a feature map and a saliency map out."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import torch
from timm.models import VGG, Eva, VisionTransformer, group_parameters
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fgvc_fast.errors import InputError
from fgvc_fast.nn.trunk import as_grid, compiled_trunk, layout_of, trunk
from fgvc_fast.runtime.execution import Execution, current_execution, executing
from fgvc_fast.runtime.onednn import onednn_products
from fgvc_fast.runtime.precision import autocast_type
from fgvc_fast.runtime.timm_models import Config, create, local_folder, reason, resolve

DEPTH_GROUPS = 6
_WRONG_SIZE = (RuntimeError, AssertionError, ValueError, IndexError)  # the ways in which timm's networks refuse one
_one_pass = threading.RLock()  # a pass swaps its view's statistics in and fills the tap, so threads take turns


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

    def __getstate__(self) -> dict[str, Tensor]:
        return {}  # what an interrupted pass left behind cannot be copied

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


def _pattern(side: int) -> Tensor:
    return torch.arange(3 * side * side).remainder(7).view(1, 3, side, side) / 6


class Backbone(nn.Module):
    """A timm network behind one contract. It takes RGB views in 0..1 and normalises them as its weights expect.

    `kind` says which saliency map suits it: "attention" (a ViT's class token, last block), "sum" (the channel sum of
    a ReLU network) or "norm" (the features' length). `batch_norm` is "frozen", "per_view" or "shared".
    `config` is an earlier backbone's, and rebuilds a `hf-hub:` or `local-dir:` one without its source.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, name: str, batch_norm: str = "frozen", config: Config | None = None) -> None:
        super().__init__()
        self.name, self.batch_norm, self.config = name, batch_norm, config or resolve(name)
        try:
            self.net = create(name, self.config)
        except Exception as error:  # a config's arguments go to a constructor, which may raise anything
            raise InputError(
                f"timm cannot build the backbone {name!r}: {reason(error).rstrip('.')}. --backbone (backbone=) takes a "
                "name from timm.list_models(), hf-hub:OWNER/REPO or local-dir:FOLDER."
            ) from None
        if isinstance(self.net, VGG):  # fc6 and fc7 fix the view's size, and hide where the object is
            self.net.pre_logits = nn.Identity()  # type: ignore[assignment]
        self.register_buffer("mean", torch.tensor(self.net.pretrained_cfg["mean"]).view(1, -1, 1, 1))
        self.register_buffer("deviation", torch.tensor(self.net.pretrained_cfg["std"]).view(1, -1, 1, 1))
        self.kind, self._tap_learns = "norm", False
        self._tap: _Tap | None = None
        self.statistics = nn.ModuleDict()
        self.learning_norms = batch_norm != "frozen" and bool(self._norms())
        for norm in self._norms():
            norm.requires_grad_(self.learning_norms)
            if norm.affine and not norm.weight.any():  # untrained and frozen, it would cut off its block
                nn.init.ones_(norm.weight)
        try:
            self.eval()._measure()
        except (*_WRONG_SIZE, AttributeError, TypeError) as error:
            raise InputError(f"The backbone {name!r} gives no feature map of an RGB view: {reason(error)}") from None
        self.train()
        self.copy_statistics()

    @property
    def public_name(self) -> str:
        """The name, with the architecture in place of a folder's path."""
        return f"local-dir:{self.config['architecture']}" if self.config and local_folder(self.name) else self.name

    @property
    def licence(self) -> str | None:
        """The licence of the published weights, where timm's config gives it."""
        return self.net.pretrained_cfg.get("license")

    def _probe(self, side: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """The pooled vector, map and class token's attention of a fixed pattern. Sets `layout`."""
        images, has_token = self.normalise(_pattern(side)), getattr(self.net, "cls_token", None) is not None
        last, grid, attention = trunk(self.net, images, False, has_token)
        self.layout = layout_of(self.net, last)
        if self.layout == "other":
            last, grid, attention = trunk(self.net, images, True, has_token)
        return self.net.forward_head(last, pre_logits=True), as_grid(self.net, grid, self.layout), attention

    @torch.no_grad()
    @executing(Execution())
    def _measure(self) -> None:
        """Find by trial which sizes the network takes, its widths, and which saliency map it can give."""
        cfg, is_vit = self.net.pretrained_cfg, isinstance(self.net, VisionTransformer | Eva)
        self.stride: int = self.net.feature_info[-1]["reduction"] if is_vit else 32
        self.fixed_side: int | None = None
        for cells in (2,) if cfg.get("fixed_input_size") else (2, 4):  # Inception's unpadded layers need a larger view
            with suppress(*_WRONG_SIZE):
                self.least_side = cells * self.stride
                _, small, _ = self._probe(self.least_side)
                pooled, grid, attention = self._probe(self.least_side + self.stride)
                if small.shape[1] == grid.shape[1] and small.shape[2] < grid.shape[2]:
                    break
        else:
            self.fixed_side = self.least_side = cfg["input_size"][-1]
            pooled, grid, attention = self._probe(self.least_side)
            self.stride = self.least_side // grid.shape[2]
        (_, self.num_features), (_, self.num_channels, rows, columns) = pooled.shape, grid.shape
        prefix_tokens = 0 if attention is None else attention.shape[1] - rows * columns
        if 0 < prefix_tokens <= getattr(self.net, "num_prefix_tokens", 2):
            self.kind = "attention"
        elif grid.min() >= 0:
            self.kind = "sum"

    @torch.no_grad()
    @executing(Execution())
    def trial(self, cells: int) -> Features:
        """The features of a fixed pattern, as near to `cells` strides a side as the network allows."""
        training = self.training
        try:
            return self.eval()(_pattern(self.fit_side(cells * self.stride)))
        finally:
            self.train(training)

    def tap(self, layer: str | int | None, *, learns: bool) -> int:
        """Return an earlier layer's output from now on, with its gradient if `learns`. Gives its channel count.

        `layer` is a module's name, the stride whose last stage is meant, or None for the second-last block.
        """
        if self.layout != "NCHW":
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
        """The nearest side that the network takes: a multiple of the stride, or the only one."""
        return self.fixed_side or max(self.least_side, int(side / self.stride + 0.5) * self.stride)

    def depth_groups(self) -> list[list[nn.Parameter]]:
        """The trainable parameters in `DEPTH_GROUPS` runs of layers, from the input up. Some may be empty."""
        if hasattr(self.net, "group_matcher"):
            layers = list(group_parameters(self.net, self.net.group_matcher()).values())
        else:
            layers = [[name] for name, _ in self.net.named_parameters()]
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
        with _one_pass, torch.autocast(device.type, half, enabled=half is not None, cache_enabled=False), products:
            yield

    @torch.no_grad()
    def by_cell(self, grid: Tensor) -> Tensor:
        """Each cell of a feature map as a pooled vector (B, D, H, W), also where the head widens it, as MobileNet's."""
        if self.num_features == self.num_channels:
            return grid
        cells = grid.movedim(1, -1).flatten(0, 2)[..., None, None]
        with self.computing(grid.device):
            cells = self.net.forward_head(cells.movedim(1, -1) if self.layout == "NHWC" else cells, pre_logits=True)
        return cells.float().unflatten(0, (-1, *grid.shape[2:])).movedim(-1, 1)

    def forward(self, images: Tensor, view: str = "raw") -> Features:
        execution = current_execution()
        if execution.replay and (replayed := execution.replay(self, images, view)) is not None:
            return Features(*replayed)
        images, run = self.normalise(images), compiled_trunk() if execution.compiled else trunk
        with self.computing(images.device), self._statistics_of(view):
            last, grid, attention = run(self.net, images, self.layout == "other", self.kind == "attention")
            pooled = self.net.forward_head(last, pre_logits=True).float()
            grid = as_grid(self.net, grid.detach(), self.layout).float()
            tapped = self._tap.take() if self._tap else grid.new_empty(0)
        if attention is not None:
            saliency = attention[:, -grid.shape[2] * grid.shape[3] :].unflatten(1, grid.shape[2:])
        else:
            saliency = grid.sum(1) if self.kind == "sum" else grid.norm(dim=1)
        return Features(pooled, grid, saliency, tapped if self._tap_learns else tapped.detach())
