"""Language models that score candidate actions, their adapters and their heads."""

from magellax.models.backbone import Backbone, Cost, Scored
from magellax.models.lexicon import PAD, Lexicon, Tokenizer

__all__ = ["PAD", "Backbone", "Cost", "Lexicon", "Scored", "Tokenizer"]
