"""Font selection for file and class names in figures, in any writing system."""

import functools
from typing import Any

from .console import print_message, sanitize_text

_DEFAULT_FONT = "DejaVu Sans"


@functools.cache
def _find_font_family(character: str) -> str | None:
    """Return a font family with a glyph for `character`, or None if none is installed."""
    from matplotlib import font_manager
    from matplotlib.ft2font import FT2Font

    default_font_path = font_manager.findfont(_DEFAULT_FONT)
    if FT2Font(default_font_path).get_char_index(ord(character)):
        return _DEFAULT_FONT
    for path in _list_installed_fonts():
        try:
            if (font := FT2Font(path)).get_char_index(ord(character)):
                font_manager.fontManager.addfont(path)  # matplotlib's font cache may be stale.
                return font.family_name
        except (OSError, RuntimeError):  # A corrupt font or a bitmap font.
            continue
    _print_once(
        "No installed font supports some characters in the names, so they are shown as Unicode "
        "escapes. Install a suitable font, such as Debian's fonts-noto-cjk."
    )
    return None


@functools.cache
def _list_installed_fonts() -> list[str]:
    """Return the paths of the system fonts, with regular styles first."""
    from matplotlib import font_manager

    return sorted(font_manager.findSystemFonts(), key=lambda path: ("Regular" not in path, path))


_print_once = functools.cache(print_message)


def select_font(text: str) -> tuple[str, dict[str, Any]]:
    """Select fonts so that matplotlib draws text without missing glyphs or math parsing.

    Args:
        text: Text to draw.

    Returns:
        The sanitized text, with a Unicode escape for each character that no font supports, and
        the keyword arguments for matplotlib's text functions.
    """
    text = sanitize_text(text)
    families = {char: _find_font_family(char) for char in text if char != "\n"}
    families["\n"] = _DEFAULT_FONT
    escaped_text = "".join(char if families[char] else f"\\u{ord(char):04x}" for char in text)
    unique_families = dict.fromkeys([_DEFAULT_FONT, *filter(None, families.values())])
    return escaped_text, {"family": list(unique_families), "parse_math": False}
