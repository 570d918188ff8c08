"""What the notebooks share. It is part of the package so that a notebook runs alone, and needs the notebooks extra."""

from fgvc_fast.manual.colab import install_extra, run_folder, wait_for_drive
from fgvc_fast.manual.running import BIRDS, SMALL, TINY, begin, fgvc, panels, refused
from fgvc_fast.manual.showing import show_command, show_doc, show_options, show_source, show_table

__all__ = [
    "BIRDS",
    "SMALL",
    "TINY",
    "begin",
    "fgvc",
    "install_extra",
    "panels",
    "refused",
    "run_folder",
    "show_command",
    "show_doc",
    "show_options",
    "show_source",
    "show_table",
    "wait_for_drive",
]
