"""Language models that score candidate actions or write text, their adapters and their heads."""

from magellax.models.backbone import Backbone, BackboneLoader, Cost, Scored
from magellax.models.cuda import avoid_triton_matmuls
from magellax.models.lexicon import PAD, Lexicon, Tokenizer
from magellax.models.writing import Completions, Converses, Sampling, Writes

__all__ = [
    "PAD",
    "Backbone",
    "BackboneLoader",
    "Completions",
    "Converses",
    "Cost",
    "Lexicon",
    "Sampling",
    "Scored",
    "Tokenizer",
    "Writes",
]

avoid_triton_matmuls()
