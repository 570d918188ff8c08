"""The drawing function that the manual uses."""

from fgvc_fast.drawing.pictures import draw_photo

__all__ = ["draw_photo"]
