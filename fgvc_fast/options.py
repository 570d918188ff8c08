"""Options outside the recipe. Each field is both a keyword argument and a command-line flag."""

import difflib
import math
from dataclasses import Field, dataclass, field, fields
from numbers import Integral, Real
from typing import Any, get_args

from fgvc_fast.errors import InputError


def option(default: Any, about: str, *, choices: tuple = (), least: float = -math.inf, most: float = math.inf) -> Any:
    """A dataclass field that carries its own help text and limits."""
    return field(default=default, metadata={"about": about, "choices": choices, "least": least, "most": most})


def value_type(spec: Field) -> Any:
    """The type of an option when it is not None."""
    return (get_args(spec.type) or (spec.type,))[0]


def flag(name: str) -> str:
    """The command-line spelling of a keyword."""
    return "--" + name.replace("_", "-")


def check_values(options: Any) -> None:
    """Refuse a value outside its field's choices or limits, and turn NumPy's numbers into Python's."""
    for spec in fields(options):
        value, kind = getattr(options, spec.name), value_type(spec)
        choices, least, most = (spec.metadata[key] for key in ("choices", "least", "most"))
        if value is None and spec.default is None:
            continue
        if choices and value not in choices:
            raise InputError(f"{flag(spec.name)} is {value!r}. Set it to one of: {', '.join(choices)}.")
        if kind in (int, float):
            if not isinstance(value, Integral if kind is int else Real) or not least <= kind(value) <= most:
                limits = f"from {least} to {most}" if most < math.inf else f"of at least {least}"
                raise InputError(
                    f"{flag(spec.name)} is {value!r}. Set it to a {'whole ' * (kind is int)}number {limits}."
                )
            object.__setattr__(options, spec.name, kind(value))


def sort_options(given: dict[str, Any], *groups: type) -> list[dict[str, Any]]:
    """Deal keyword arguments out to the dataclasses that define them, and refuse any that none defines."""
    names = [[spec.name for spec in fields(group)] for group in groups]
    known = [name for group in names for name in group]
    for name in given.keys() - known:
        near = difflib.get_close_matches(name, known, 1)
        raise InputError(
            f"{name!r} is not an option here. "
            + (f"Did you mean {near[0]!r}?" if near else f"Choose from: {', '.join(known)}.")
        )
    return [{name: given[name] for name in group if name in given} for group in names]


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """How to read a label table. Each column is found by itself unless it is ambiguous."""

    path_col: str | None = option(None, "the column of photo paths: its header, or its position from 1")
    label_col: str | None = option(None, "the column of labels")
    split_col: str | None = option(None, "the column that says train, valid or test")
    group_col: str | None = option(None, "a column (one animal, one camera) whose rows stay on one side of the split")
    box_cols: str | None = option(
        None, "four comma-separated columns: left, top, right, bottom; used only to score boxes"
    )
    root: str | None = option(None, "the folder that holds the photos, when it is not the table's own")
    sheet: str | None = option(None, "the sheet of a workbook, when several hold tables")


@dataclass(frozen=True, kw_only=True)
class ComputeOptions:
    """Where and how a network runs."""

    device: str | None = option(None, "cpu, cuda or cuda:N; a GPU if there is one")
    precision: str = option(
        "auto",
        "number format of the backbone; auto is half precision on a GPU, and for training on a CPU with native bf16",
        choices=("auto", "fp32", "fp16", "bf16"),
    )
    graphs: bool = option(True, "replay passes as CUDA graphs on a GPU")
    compile: bool = option(False, "compile the backbone with torch.compile, which repays its minutes only in long runs")

    def __post_init__(self) -> None:
        check_values(self)


@dataclass(frozen=True, kw_only=True)
class StartOptions:
    """The weights that training starts from."""

    weights: str | None = option(None, "a local file of the backbone's weights, in place of the download")
    pretrained: bool = option(True, "start from pretrained weights; switch off only for tests")
    start: str | None = option(None, "a run folder to fine-tune further, on more photos or other classes")


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """Where a run is kept, and how long it may take."""

    out: str | None = option(None, "the run folder; runs/<data name> by default")
    overwrite: bool = option(False, "start again, even if the run folder holds a run")
    minutes: float | None = option(None, "a time budget: the schedule is shortened to fit it", least=0.001)
    checkpoint_seconds: float = option(30.0, "the least time between checkpoints; 0 saves at every step", least=0)

    def __post_init__(self) -> None:
        check_values(self)


@dataclass(frozen=True, kw_only=True)
class PredictOptions:
    """What a prediction holds beyond the first label."""

    top_k: int = option(1, "add the next likeliest classes as label_2, confidence_2 and so on", least=1)
    embeddings: bool = option(False, "add each photo's feature vector")
    batch_size: int | None = option(None, "photos in a batch; 32 on a GPU and 4 on a CPU by default", least=1)

    def __post_init__(self) -> None:
        check_values(self)
