"""Finds a font that has the letters of a name."""

import functools
import logging

from PIL import ImageFont

_font = functools.lru_cache(64)(ImageFont.truetype)


@functools.cache
def _letters(file: str) -> frozenset[int]:
    from matplotlib import ft2font

    try:
        font = ft2font.FT2Font(file)
    except (OSError, RuntimeError):
        logging.getLogger("ipukeras").debug("Cannot read the font %s", file, exc_info=True)
        return frozenset()
    return frozenset(font.get_charmap() if font.scalable else ())


@functools.cache
def _installed() -> list[str]:
    from matplotlib import font_manager

    return [str(font_manager.findfont("DejaVu Sans")), *sorted(font_manager.findSystemFonts())]


@functools.cache
def _file_for(text: str) -> str | None:
    wanted = set(map(ord, text))
    return next((file for file in _installed() if wanted <= _letters(file)), None)


def drawable(name: str, number: int, size: int) -> tuple[str, ImageFont.FreeTypeFont]:
    """Returns a class's name and its font. Where no font has its letters, its number stands in."""
    name = " ".join(name.split())
    name = name if _file_for(name) else f"#{number}"
    return name, _font(_file_for(name) or "", size)
