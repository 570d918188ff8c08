"""Users' labels as Matplotlib text: literal, and in whichever installed fonts have their characters."""

import textwrap
from contextlib import suppress
from functools import cache
from typing import Any

from matplotlib import font_manager, rcParams

NO_GLYPH = "?"


@cache
def _family_with(character: str) -> str | None:
    """An installed family that has the character: "" for the default one, and None if there is none."""
    regular = {font.name for font in font_manager.fontManager.ttflist if font.weight == 400 and font.style == "normal"}
    for family in ["", *sorted(name for name in regular if not name.startswith("Last Resort"))]:
        with suppress(OSError, RuntimeError, ValueError):  # a font that was removed, or has only bitmaps
            file = font_manager.findfont(font_manager.FontProperties(family=[family] if family else None))
            if font_manager.get_font(file).get_char_index(ord(character)):
                return family
    return None


def literal(lines: list[str], width: int) -> tuple[str, dict[str, Any]]:
    """The lines, each wrapped to two of `width` characters, and the keywords that make Matplotlib draw them as is."""
    text = "\n".join(textwrap.fill(line, width, max_lines=2, placeholder="…") for line in lines)
    families = {character: _family_with(character) for character in set(text) - {"\n"}}
    text = text.translate({ord(character): NO_GLYPH for character, family in families.items() if family is None})
    fallbacks = sorted({family for family in families.values() if family})
    return text, {"parse_math": False, "usetex": False, "fontfamily": [*rcParams["font.family"], *fallbacks]}
