"""A small transformer that needs no download."""

from magellax.models.builtin.backbone import SIZES, BuiltinSettings, load_builtin

__all__ = ["SIZES", "BuiltinSettings", "load_builtin"]
