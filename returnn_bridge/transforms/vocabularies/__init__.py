"""From text to label ids and back."""

from returnn_bridge.transforms.vocabularies.base import EncodingError, Vocabulary
from returnn_bridge.transforms.vocabularies.specs import load_vocabulary

__all__ = ["EncodingError", "Vocabulary", "load_vocabulary"]
