"""The `fgvc` command. Heavy imports wait until a command runs, so that `--help` is immediate."""

import argparse
import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, fields
from typing import TYPE_CHECKING, Any

import fgvc_fast
from fgvc_fast.errors import InputError
from fgvc_fast.files import WriteError
from fgvc_fast.options import (
    ComputeOptions,
    DataOptions,
    PathOptions,
    PredictOptions,
    RunOptions,
    StartOptions,
    flag,
    sort_options,
    value_type,
)
from fgvc_fast.options.fields import Function
from fgvc_fast.options.scoring import LabelOptions
from fgvc_fast.progress import say
from fgvc_fast.recipes import PRESETS, Recipe

if TYPE_CHECKING:
    from pandas import DataFrame

Argument = tuple[str, dict[str, Any]]
_COMMANDS: dict[str, tuple[Callable[..., int | None], tuple[Argument | type, ...]]] = {}


def argument(name: str, about: str, **how: Any) -> Argument:
    """A command's own argument, in the terms of argparse."""
    return name, {"help": about, **how}


def command(name: str, *arguments: Argument | type) -> Callable[[Function], Function]:
    """Make a function a command. It gets `arguments`, and the fields of any option groups among them, as keywords.

    Its docstring is the help, and it may return an exit status.
    """

    def register(function: Function) -> Function:
        _COMMANDS[name] = function, arguments
        return function

    return register


_SOURCE = "a folder, a label table, a zip or tar, a benchmark's folder, or a name from `fgvc datasets`"
RUN = argument("run", "a run folder, or hf://user/name", metavar="RUN")
DATA = argument("data", _SOURCE, metavar="DATA")
SOURCES = argument("data", f"{_SOURCE}; several are read as one", metavar="DATA", nargs="+")
INPUTS = argument("inputs", "photos, folders or tables of paths", metavar="INPUT", nargs="+")
JSON = argument("--json", "print JSON alone", dest="as_json", action="store_true", default=False)
OVERWRITE = argument("--overwrite", "replace what this run did not write", action="store_true", default=False)
SHEET = argument("--out", "the .csv, .tsv or .xlsx to write; never one that is filled in", metavar="CSV", required=True)


def _print_figures(figures: dict[str, Any]) -> None:
    """One line a figure, with its interval if it has one."""
    for name, value in figures.items():
        if not name.endswith(("_low", "_high")):
            low, high = figures.get(f"{name}_low"), figures.get(f"{name}_high")
            interval = "" if low is None else f" (95% interval {low:.4f} to {high:.4f})"
            print(
                f"{name:17} {f'{value:.4f}' if isinstance(value, float) else '-' if value is None else value}{interval}"
            )


def _one_or_several(data: list[str]) -> str | list[str]:
    return data[0] if len(data) == 1 else data


def _refuse_mistyped(inputs: list[str]) -> None:
    """A missing photo is one that cannot be read, but a mistyped folder is no result."""
    from fgvc_fast.data.folders import is_photo

    for given in inputs:
        if not (os.path.exists(os.path.expanduser(given)) or is_photo(given)):
            raise InputError(f"{given} does not exist. Give photos, folders or tables of paths.")


@command("demo", argument("--out", "the run folder", metavar="RUN", default="runs/demo"), OVERWRITE, ComputeOptions)
def demo(out: str, **options: Any) -> None:
    """Train on generated photos of small objects, and print the accuracy with and without the crops."""
    from fgvc_fast.demo import run_demo

    _print_figures(run_demo(out, **options))


@command("check", SOURCES, JSON, DataOptions)
def check(data: list[str], as_json: bool, **options: Any) -> int:
    """Read and verify a data source: classes, counts, split, and each problem by file or row."""
    found = fgvc_fast.check(_one_or_several(data), **options)
    print(json.dumps({key: value for key, value in asdict(found).items() if key != "text"}) if as_json else found)
    return 0 if found.trainable else 1


@command(
    "train",
    SOURCES,
    argument(
        "--preset", "the recipe to start from; by default what suits the device and the photos", choices=list(PRESETS)
    ),
    *(RunOptions, Recipe, StartOptions, DataOptions, ComputeOptions),
)
def train(data: list[str], **options: Any) -> None:
    """Fine-tune a model. The same command again resumes it."""
    if fgvc_fast.fine_tune(_one_or_several(data), **options).interrupted:
        raise KeyboardInterrupt


@command("eval", RUN, DATA, JSON, LabelOptions, ComputeOptions)
def evaluate(run: str, data: str, as_json: bool, **options: Any) -> None:
    """Score the test split, else the validation split, else every photo the run was not fitted on."""
    figures = fgvc_fast.evaluate(run, data, **options)
    print(json.dumps(figures)) if as_json else _print_figures(figures)


@command("predict", RUN, INPUTS, PredictOptions, PathOptions, ComputeOptions)
def predict(run: str, inputs: list[str], **options: Any) -> None:
    """Label photos, folders or tables of paths, and print the answers, write a table or sort copies into folders."""
    places = [options[name] for name in ("out", "sort_into") if name in options]
    _refuse_mistyped(inputs)
    compute, wanted, reading = sort_options(options, ComputeOptions, PredictOptions, PathOptions)
    rows, unread, first = 0, 0, ""
    for frame in fgvc_fast.load(run, **compute).stream(inputs, **wanted, **reading):
        if not places:
            _print_answers(frame)
        rows, unread = rows + len(frame), unread + int(frame.error.count())
        first = first or f"{frame.path.iloc[0]}: {frame.error.iloc[0]}"
    if unread == rows:
        raise InputError(f"No photo could be read. The first of {rows:,} is {first}.")
    failed = f" {unread:,} more could not be read." if unread else ""
    where = f", in {' and '.join(places)}." if places else ". --out TABLE keeps every column."
    say(f"Labelled {rows - unread:,} photo{'s' * (rows - unread != 1)}{where}{failed}")


def _print_answers(frame: "DataFrame") -> None:
    for row, failed in zip(frame.itertuples(), frame.error.notna(), strict=True):
        answer = row.error if failed else f"{row.label} ({row.confidence:.0%}{', unknown' if row.unknown else ''})"
        print(f"{row.path}: {answer}")


@command(
    "report",
    *(RUN, SOURCES, argument("--out", "the page to write", metavar="HTML", required=True), OVERWRITE),
    *(LabelOptions, ComputeOptions),
)
def report(run: str, data: list[str], out: str, **options: Any) -> None:
    """Write one self-contained page: what to do next, what the model gets wrong, and where it looks."""
    fgvc_fast.Report(run, _one_or_several(data), out=out, **options)
    say(f"Wrote {out}.")


@command(
    "review",
    *(RUN, SOURCES, SHEET, OVERWRITE),
    argument("--count", "how many; by default all doubted labels, and at least the top tenth", metavar="N", type=int),
    *(LabelOptions, ComputeOptions),
)
def review(run: str, data: list[str], **options: Any) -> None:
    """List the labels most likely to be wrong, in a sheet to fill in and give to --corrections."""
    fgvc_fast.review(run, _one_or_several(data), **options)


@command(
    "next",
    *(RUN, INPUTS, SHEET, OVERWRITE),
    argument("--count", "how many photos to pick; 100 by default", metavar="N", type=int),
    *(PathOptions, ComputeOptions),
)
def next_photos(run: str, inputs: list[str], **options: Any) -> None:
    """List the unlabelled photos most worth labelling, in a sheet to fill in and train on."""
    _refuse_mistyped(inputs)
    fgvc_fast.next_photos(run, _one_or_several(inputs), **options)


@command(
    "compare",
    *(argument("runs", "two or more run folders", metavar="RUN", nargs="+"), DATA, JSON),
    *(argument("--out", "a .csv, .tsv or .xlsx to write", metavar="CSV"), OVERWRITE, LabelOptions, ComputeOptions),
)
def compare(runs: list[str], data: str, as_json: bool, **options: Any) -> None:
    """Say whether runs differ by more than noise, on photos that none was fitted on, and time each."""
    from fgvc_fast.report.comparison import as_text

    table = fgvc_fast.compare(runs, data, **options)
    rows = table.astype(object).where(table.notna(), None).to_dict("records")
    print(json.dumps(rows) if as_json else as_text(table))


@command("app", RUN, argument("--port", "the port to listen on; a free one by default", type=int), ComputeOptions)
def app(run: str, **options: Any) -> None:
    """Serve a page on this computer alone: drop in photos, see their labels and boxes, and download the table."""
    fgvc_fast.app(run, **options)


@command(
    "export",
    *(RUN, argument("--onnx", "the file to write", metavar="FILE", required=True), OVERWRITE),
    argument("--int8", "quantise the backbone to 8 bits: a smaller, faster graph", action="store_true"),
)
def export(run: str, onnx: str, **options: Any) -> None:
    """Write both passes and the crop as one ONNX graph, with its classes and input size as JSON beside it."""
    fgvc_fast.export_onnx(run, onnx, **options)


@command("datasets")
def datasets() -> None:
    """List the public data sets that can be named as DATA."""
    from fgvc_fast.data.catalog import read_catalog

    columns = ["name", "title", "classes", "train", "valid", "test", "boxes", "terms"]
    print(read_catalog()[columns].to_string(index=False))


def _add_options(parser: argparse.ArgumentParser, group: type) -> None:
    section = parser.add_argument_group((group.__doc__ or "").split(".")[0])
    for spec in fields(group):
        kind, choices = value_type(spec), spec.metadata["choices"] or None
        how = {"action": argparse.BooleanOptionalAction} if kind is bool else {"type": kind, "choices": choices}
        section.add_argument(flag(spec.name), help=spec.metadata["about"].replace("%", "%%"), **how)


def build_parser() -> argparse.ArgumentParser:
    """Every command. A flag that is left out is absent from the result, so the library's default applies."""
    parser = argparse.ArgumentParser(prog="fgvc", description=(fgvc_fast.__doc__ or "").splitlines()[0])
    parser.add_argument("--version", action="version", version=f"fgvc {fgvc_fast.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (function, arguments) in _COMMANDS.items():
        about = function.__doc__
        sub = commands.add_parser(
            name, help=about, description=about, argument_default=argparse.SUPPRESS, allow_abbrev=False
        )
        sub.set_defaults(function=function)
        for given in arguments:
            if isinstance(given, type):
                _add_options(sub, given)
            else:
                sub.add_argument(given[0], **given[1])
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    options = vars(build_parser().parse_args(arguments))
    getattr(sys.stdout, "reconfigure", dict)(errors="backslashreplace")  # a label the terminal cannot show is no fault
    try:
        return options.pop("function")(**options) or 0
    except (InputError, OSError) as error:
        message = str(error.strerror if isinstance(error, WriteError) else error)
        print("fgvc:", re.sub(r"(--[\w-]+) \(\w+=\w*\)", r"\1", message), file=sys.stderr)  # less Python's spelling
        return 1
    except KeyboardInterrupt:
        return 130
