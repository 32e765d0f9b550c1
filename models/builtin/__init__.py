"""A small transformer that needs no download."""

from magellax.models.builtin.backbone import SIZES, BuiltinSettings, load_builtin, load_builtin_for_text

__all__ = ["SIZES", "BuiltinSettings", "load_builtin", "load_builtin_for_text"]
