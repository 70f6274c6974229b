"""The file names of a model directory. docs/store.md gives the format. Does not import torch."""

from gevlm.models.tokenizer import TOKENIZER_FILE

METADATA_FILE = "gevlm.json"
BACKBONE_CONFIG_FILE = "config.json"
BACKBONE_WEIGHTS_FILE = "model.safetensors"
READOUT_WEIGHTS_FILE = "readout.safetensors"
# The files of a trained model, whose directory is also a valid backbone.
MODEL_FILES = (BACKBONE_CONFIG_FILE, BACKBONE_WEIGHTS_FILE, READOUT_WEIGHTS_FILE, TOKENIZER_FILE)
