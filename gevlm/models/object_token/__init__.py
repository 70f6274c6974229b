"""The GeVLM paper's object-token architecture."""
