"""Functions on values: vocabularies, audio features, images, clips and masks."""
