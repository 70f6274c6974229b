"""The training corpus and its augmentations, shared by all architectures."""
