"""What the package tells a waiting user. All of it goes to stderr, so stdout holds results alone."""

import os
import sys

from tqdm import tqdm


def is_first_process() -> bool:
    """False in every process but one under torchrun or accelerate."""
    return os.environ.get("RANK", "0") == "0"


def is_watched() -> bool:
    """Whether output goes to a terminal or a notebook, as opposed to a log."""
    ipython = sys.modules.get("IPython")
    return sys.stderr.isatty() or (ipython is not None and hasattr(ipython.get_ipython(), "kernel"))


def say_row(cells: list) -> None:
    """Print one row of the table of epochs."""
    say("".join(f"{cell:<12.4f}" if isinstance(cell, float) else f"{cell!s:<12}" for cell in cells).rstrip())


def say(message: str) -> None:
    """Print one line."""
    if is_first_process():
        print(message, file=sys.stderr, flush=True)


def progress(title: str, total: int | None) -> tqdm:
    """A bar of photos that appears only if the work takes over two seconds, and rarely redraws into a log file."""
    interval = 0.2 if is_watched() else 15
    return tqdm(
        desc=title,
        total=total,
        unit=" photos",
        delay=2,
        leave=False,
        mininterval=interval,
        disable=not is_first_process(),
    )
