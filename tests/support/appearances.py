"""Appearances for hand-made scenes."""

import io

import numpy as np
from PIL import Image

from gevlm.data.appearance import LOGIT_SCALE, EncoderId, ObjectAppearances

ENCODER_ID = EncoderId("test/encoder", "abc")


def build_appearances(embeddings, label_logit=14):
    """Each object's crop is a gray square, whose value is ten times its index."""
    buffers = [io.BytesIO() for _ in embeddings]
    for index, buffer in enumerate(buffers):
        Image.new("L", (8, 8), 10 * index).save(buffer, "JPEG")
    return ObjectAppearances(
        encoder=ENCODER_ID,
        embeddings=np.array(embeddings, np.float16),
        label_similarities=np.full(len(embeddings), label_logit / LOGIT_SCALE),
        crops=tuple(buffer.getvalue() for buffer in buffers),
    )
