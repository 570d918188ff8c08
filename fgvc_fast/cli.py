"""The `fgvc` command. Heavy imports wait until a command runs, so that `--help` is immediate."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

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
from fgvc_fast.progress import say
from fgvc_fast.recipes import DEFAULT_PRESET, PRESETS, Recipe

_DATA = "a folder, a label table, a benchmark's folder, or a name from `fgvc datasets`"


def _print_figures(figures: dict[str, Any]) -> None:
    for name, value in figures.items():
        print(f"{name:18}{f'{value:.4f}' if isinstance(value, float) else '-' if value is None else value}")


def demo(out: str = "runs/demo", **options: Any) -> None:
    """Run the whole job on a generated data set."""
    from fgvc_fast.report.pictures import draw_results
    from fgvc_fast.training.passes import sample

    say("Drawing four kinds of bird that differ only in a badge on the wing.")
    table = fgvc_fast.make_demo_data(Path(out) / "data")
    learn = fgvc_fast.fine_tune(table, preset="fast", size=112, epochs=2, batch_size=8, out=out, **options)
    _print_figures(fgvc_fast.evaluate(out, table, **options))
    draw_results(learn, sample(learn.dls.valid.items, 8)).savefig(Path(out) / "crops.png")
    print(f"The model is in {out}, and {Path(out) / 'crops.png'} shows where it looks.")


def check(data: str, as_json: bool, **options: Any) -> None:
    """Read and verify a data source: classes, counts, split, and each problem by file or row."""
    from fgvc_fast.data.prepare import prepare

    photos = prepare(data, DataOptions(**options), strict=False)
    counts = {label: int(count) for label, count in photos.table.label.value_counts().sort_index().items()}
    if as_json:
        print(json.dumps({"images": len(photos.table), "classes": counts, "problems": [*map(asdict, photos.problems)]}))
        return
    if counts:
        print(
            photos.table.groupby(["label", "split"])
            .size()
            .unstack(fill_value=0)
            .rename_axis(index=None, columns=None)
            .to_string()
        )
    print(f"{photos.summary()}. Problems: {len(photos.problems) or 'none'}.", *photos.problems, sep="\n")


def train(data: str, **options: Any) -> None:
    """Fine-tune a model. The same command again resumes it."""
    if fgvc_fast.fine_tune(data, **options).interrupted:
        raise KeyboardInterrupt


def evaluate(run: str, data: str, as_json: bool, **options: Any) -> None:
    """Score the test split, else the validation split, else every photo the run was not fitted on."""
    figures = fgvc_fast.evaluate(run, data, **options)
    print(json.dumps(figures)) if as_json else _print_figures(figures)


def predict(run: str, inputs: list[str], **options: Any) -> None:
    """Label photos, folders or tables of paths, and write a table or sort copies into folders."""
    from fgvc_fast.data.folders import is_photo

    places = [options[name] for name in ("out", "sort_into") if name in options]
    if not places:
        raise InputError("Say where the answers go: --out TABLE, --sort-into FOLDER or both.")
    for given in inputs:  # a missing photo gets a row with its error, but a mistyped folder is no result
        if not (Path(given).expanduser().exists() or is_photo(Path(given).name)):
            raise InputError(f"{given} does not exist. Give photos, folders or tables of paths.")
    compute, wanted, reading = sort_options(options, ComputeOptions, PredictOptions, PathOptions)
    rows, unread, first = 0, 0, ""
    for frame in fgvc_fast.load(run, **compute).stream(inputs, **wanted, **reading):
        rows, unread = rows + len(frame), unread + frame.error.count()
        first = first or f"{frame.path.iloc[0]}: {frame.error.iloc[0]}"
    if unread == rows:
        raise InputError(f"No photo could be read. The first of {rows:,} is {first}.")
    failed = f" {unread:,} more could not be read." if unread else ""
    say(f"Labelled {rows - unread:,} photo{'s' * (rows - unread != 1)}, in {' and '.join(places)}.{failed}")


def report(run: str, data: str, out: str, **options: Any) -> None:
    """Write one self-contained page: what the model gets wrong, and where it looks."""
    fgvc_fast.Report(run, data, **options).save(out)
    say(f"Wrote {out}.")


def export(run: str, onnx: str) -> None:
    """Write both passes and the crop as one ONNX graph."""
    fgvc_fast.export_onnx(run, onnx)
    say(f"Wrote {onnx}.")


def datasets() -> None:
    """List the public data sets that can be named as DATA."""
    from fgvc_fast.data.catalog import read_catalog

    columns = ["name", "title", "classes", "train", "valid", "test", "boxes", "terms"]
    print(read_catalog()[columns].to_string(index=False))


def build_parser() -> argparse.ArgumentParser:
    """Every command. A flag that is left out is absent from the result, so the library's default applies."""
    parser = argparse.ArgumentParser(prog="fgvc", description=(fgvc_fast.__doc__ or "").splitlines()[0])
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        function: Callable, name: str, *groups: type, run: bool = False, data: bool = False, as_json: bool = False
    ) -> argparse.ArgumentParser:
        about = function.__doc__
        sub = commands.add_parser(
            name, help=about, description=about, argument_default=argparse.SUPPRESS, allow_abbrev=False
        )
        sub.set_defaults(function=function)
        if run:
            sub.add_argument("run", metavar="RUN", help="a run folder")
        if data:
            sub.add_argument("data", metavar="DATA", help=_DATA)
        if as_json:
            sub.add_argument("--json", dest="as_json", action="store_true", default=False, help="print JSON alone")
        for group in groups:
            section = sub.add_argument_group((group.__doc__ or "").split(".")[0])
            for spec in fields(group):
                kind, choices = value_type(spec), spec.metadata["choices"] or None
                how = {"action": argparse.BooleanOptionalAction} if kind is bool else {"type": kind, "choices": choices}
                section.add_argument(flag(spec.name), help=spec.metadata["about"].replace("%", "%%"), **how)
        return sub

    command(demo, "demo", ComputeOptions).add_argument(
        "--out", metavar="RUN", help="the run folder; runs/demo by default"
    )
    command(check, "check", DataOptions, data=True, as_json=True)
    training = command(train, "train", RunOptions, Recipe, StartOptions, DataOptions, ComputeOptions, data=True)
    training.add_argument(
        "--preset", choices=list(PRESETS), help=f"the recipe to start from; {DEFAULT_PRESET} by default"
    )
    command(evaluate, "eval", DataOptions, ComputeOptions, run=True, data=True, as_json=True)
    predicting = command(predict, "predict", PredictOptions, PathOptions, ComputeOptions, run=True)
    predicting.add_argument("inputs", metavar="INPUT", nargs="+", help="photos, folders or tables of paths")
    reporting = command(report, "report", DataOptions, ComputeOptions, run=True, data=True)
    reporting.add_argument("--out", metavar="HTML", required=True, help="the page to write")
    command(export, "export", run=True).add_argument("--onnx", metavar="FILE", required=True, help="the file to write")
    command(datasets, "datasets")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    options = vars(build_parser().parse_args(arguments))
    getattr(sys.stdout, "reconfigure", dict)(errors="backslashreplace")  # a label the terminal cannot show is no fault
    try:
        options.pop("function")(**options)
    except (InputError, OSError) as error:
        print(f"fgvc: {error.strerror if isinstance(error, WriteError) else error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
