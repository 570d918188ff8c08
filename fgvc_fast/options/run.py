"""Options for computing and for a training run."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from fgvc_fast.errors import InputError
from fgvc_fast.options.fields import check_values, option


@dataclass(frozen=True, kw_only=True)
class ComputeOptions:
    """Where and how a network runs."""

    device: str | None = option(None, "cpu, cuda, cuda:N or mps; a GPU if there is one")
    precision: str = option(
        "auto",
        "number format of the backbone; auto is half precision on a GPU and to train on a CPU with native bf16, and "
        "follows --predict-int8",
        choices=("auto", "fp32", "fp16", "bf16"),
    )
    graphs: bool = option(True, "replay passes as CUDA graphs on a GPU")
    compile: bool = option(False, "compile the backbone with torch.compile, which repays its minutes only in long runs")

    def __post_init__(self) -> None:
        check_values(self)


class ComputeKeywords(TypedDict, total=False):
    """`ComputeOptions` as keywords, for type checkers."""

    device: str | None
    precision: str
    graphs: bool
    compile: bool


@dataclass(frozen=True, kw_only=True)
class StartOptions:
    """The weights that training starts from."""

    weights: str | None = option(None, "a local file of the backbone's weights, in place of the download")
    pretrained: bool = option(True, "start from pretrained weights; switch off only for tests")
    start: str | None = option(None, "a run folder to fine-tune further, on more photos or other classes")
    replace_classes: bool = option(False, "with --start, keep only the new data's classes")

    def __post_init__(self) -> None:
        if self.start and self.weights:
            raise InputError("--weights (weights=) has no effect beside --start, whose run has its own. Leave it out.")
        if self.replace_classes and not self.start:
            raise InputError("--replace-classes (replace_classes=) has no effect without --start. Leave it out.")


class StartKeywords(TypedDict, total=False):
    """`StartOptions` as keywords, for type checkers."""

    weights: str | Path | None
    pretrained: bool
    start: str | Path | None
    replace_classes: bool


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """Where a run is kept, and how long it may take."""

    out: str | None = option(None, "the run folder; runs/<data name> by default")
    overwrite: bool = option(False, "start again, even if the run folder holds a run")
    minutes: float | None = option(None, "a time budget: the schedule is shortened to fit it", least=0.001)
    checkpoint_seconds: float = option(30.0, "the least time between checkpoints; 0 saves at every step", least=0)

    def __post_init__(self) -> None:
        check_values(self)


class RunKeywords(TypedDict, total=False):
    """`RunOptions` as keywords, for type checkers."""

    out: str | Path | None
    overwrite: bool
    minutes: float | None
    checkpoint_seconds: float
