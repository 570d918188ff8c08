"""What a notebook does only on Colab: install an extra, and keep a run on Drive."""

import subprocess
import sys
from pathlib import Path

from fgvc_fast.errors import InputError

DRIVE = "/content/drive"


def _on_colab() -> bool:
    return "google.colab" in sys.modules


def install_extra(name: str) -> None:
    """On Colab, add the libraries of one of the installed package's extras."""
    if _on_colab():
        command = [sys.executable, "-m", "pip", "install", "--quiet", f"fgvc_fast[{name}]"]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise InputError(f"The {name} extra was not installed:\n{done.stderr}")


def run_folder(name: str, *, on_drive: bool) -> Path:
    """The folder for a run: on Colab with `on_drive`, one on Drive, which outlasts the runtime; else `runs/NAME`."""
    if not (on_drive and _on_colab()):
        return Path("runs", name)
    from google.colab import drive

    drive.mount(DRIVE)
    return Path(DRIVE, "MyDrive", "fgvc_runs", name)


def wait_for_drive() -> None:
    """On Colab, wait until all that was written to Drive is uploaded, and unmount it."""
    if _on_colab():
        from google.colab import drive

        drive.flush_and_unmount()
