"""What the notebooks share: a working folder with data in it, and ways to show options, commands and pictures."""

import argparse
import inspect
import os
import re
import shlex
import tempfile
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from pathlib import Path

import torch
from IPython.display import Markdown
from matplotlib import pyplot
from matplotlib_inline.backend_inline import set_matplotlib_formats

import fgvc_fast
from fgvc_fast import cli
from fgvc_fast.options import flag

# Settings that a CPU gets through in seconds. TINY is untrained, and serves only to show the machinery.
SMALL = {"preset": "fast", "size": 112, "epochs": 0, "precision": "fp32"}
TINY = {"backbone": "test_resnet", "pretrained": False, "size": 96, "batch_size": 8, "precision": "fp32"}

_HOME, _SCRATCH = Path.cwd(), tempfile.TemporaryDirectory()


def begin(data, **demo):
    """Move to a working folder, and give the source to train on: `data`, or generated birds if that is None.

    Generated data gets a temporary folder and cache. Real data gets `runs/manual`, which outlasts the notebook.
    """
    pyplot.switch_backend("inline")
    set_matplotlib_formats("jpeg", pil_kwargs={"quality": 85})
    torch.manual_seed(0)
    if data is None:
        os.chdir(_SCRATCH.name)
        os.environ["FGVC_CACHE"] = str(Path("cache").resolve())
        return fgvc_fast.make_demo_data("birds", **demo)
    path, folder = _HOME / Path(data).expanduser(), _HOME / "runs" / "manual"
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    return path if path.exists() else data


def fgvc(arguments):
    """Run the `fgvc` command in this process."""
    assert cli.main(shlex.split(arguments)) == 0


@contextmanager
def refused(pattern):
    """Expect an `InputError` whose message matches `pattern`, and print it."""
    try:
        yield
    except fgvc_fast.InputError as error:
        assert re.search(pattern, str(error)), error
        print(f"InputError: {error}".replace(f"{Path.cwd()}{os.sep}", ""))
    else:
        raise AssertionError("nothing was refused")


def panels(columns, rows=1, side=2.4):
    """The axes of a new figure, in reading order."""
    size = (side * columns, side * rows + 0.3)
    return list(pyplot.subplots(rows, columns, figsize=size, layout="constrained", squeeze=False)[1].flat)


def show_table(header, rows):
    """A Markdown table."""
    lines = [header, [":--"] * len(header), *rows]
    return Markdown("\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines))


def show_options(group):
    """The options that a dataclass defines, from the same text as `--help`."""

    def row(spec):
        name, choices = flag(spec.name), ", ".join(f"`{choice}`" for choice in spec.metadata["choices"])
        spelled = f"`{name}`, `--no-{name[2:]}`" if spec.type is bool else f"`{name}`"
        default = "" if spec.default is None else f"`{spec.default}`"
        return spelled, default, spec.metadata["about"] + (f" ({choices})" if choices else "")

    return show_table([group.__name__, "Default", "Meaning"], map(row, fields(group)))


def show_command(name):
    """A command, its own arguments, and the groups of options that it shares with others."""
    (commands,) = (action for action in cli.build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    parser = commands.choices[name]
    positional, optional, *shared = parser._action_groups
    lines = [f"---\n\n### fgvc {name}\n\n*{parser.description}*\n"]
    for action in positional._group_actions + optional._group_actions[1:]:  # all but --help
        lines.append(f"- `{' '.join([*action.option_strings, action.metavar or '']).strip()}`: {action.help}")
    if shared:
        named = {group.__doc__.split(".")[0]: key for key, group in vars(cli).items() if is_dataclass(group)}
        lines.append(f"- the options of {', '.join(f'`{named[group.title]}`' for group in shared)}")
    return Markdown("\n".join(lines))


def show_source(thing):
    """A short class or function in full."""
    return Markdown(f"---\n\n### {thing.__name__}\n\n```python\n{inspect.getsource(thing)}```")
