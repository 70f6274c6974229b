"""The geometric annotator, which uses labels and spatial relations instead of a model."""
