"""What the tests need to install the package outside its checkout."""

import os
import shutil
import site
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def copy_of_checkout(folder):
    """The sources alone, for a build that leaves nothing in the checkout."""
    ignored = shutil.ignore_patterns(".*", "*.egg-info", "_site", "build", "runs", "*venv")
    return shutil.copytree(ROOT, folder, ignore=ignored)


def environment_over_this_one(home):
    """The Python of a new, empty environment that falls back on the libraries of the running one."""
    venv.create(home, symlinks=os.name != "nt")
    paths = sysconfig.get_paths("venv", {"base": home, "platbase": home})
    Path(paths["purelib"], "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    return Path(paths["scripts"], Path(sys.executable).name)
