"""Small transformers that need no download."""

from magellax.models.builtin.backbone import SIZES, BuiltinSettings, load_builtin
from magellax.models.builtin.decoder import DECODERS, DecoderSettings, load_decoder

__all__ = ["DECODERS", "SIZES", "BuiltinSettings", "DecoderSettings", "load_builtin", "load_decoder"]
