"""The files of a model's interpreter, which `gevlm.programs` reads. Does not import torch."""

from pathlib import Path

ENCODER_NAME = "sentence-transformers/all-MiniLM-L6-v2"
ENCODER_REVISION = "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
INTERPRETER_WEIGHTS_DIRECTORY = Path(__file__).parents[1] / "programs/weights"  # the packaged tagger and matcher

INTERPRETER_DIRECTORY = "interpreter"  # in a model directory
ENCODER_FILES = ("config.json", "model.safetensors", "tokenizer.json")  # the pretrained encoder, unchanged
TAGGER_FILE = "tagger.safetensors"
MATCHER_FILE = "matcher.safetensors"
VOCABULARY_FILE = "vocabulary.json"
INTERPRETER_FILES = (*ENCODER_FILES, TAGGER_FILE, MATCHER_FILE, VOCABULARY_FILE)
CAPTION_WEIGHTS_FILE = "caption_weights.json"
OPTIONAL_INTERPRETER_FILES = (CAPTION_WEIGHTS_FILE,)
