"""The object-token architecture's config. Does not import torch."""

from typing import Literal

from gevlm.models.config import ModelConfig
from gevlm.models.object_token.prompts import CHAT_FRAME, COMPACT_FRAME, PromptFrame

# The frame of VCPE's input: rotated to the camera's orientation, unchanged, or rotated and translated to the camera.
Coordinates = Literal["rotated", "world", "camera"]


class ObjectTokenConfig(ModelConfig):
    architecture: Literal["object_token"] = "object_token"
    object_tokens: int = 100  # the maximum number of objects in a scene; each has an id token and an object token
    coordinates: Coordinates = "rotated"
    # The paper lists each id before its object. A pretrained backbone's induction heads copy the token after a match.
    id_follows_object: bool = False
    compact_prompt: bool = False  # omit the chat template's text, to save tokens
    relative_attributes: bool = False  # without point features, add the inputs of relative_attributes.py

    @property
    def prompt_frame(self) -> PromptFrame:
        return COMPACT_FRAME if self.compact_prompt else CHAT_FRAME

    @property
    def uses_camera_rotation(self) -> bool:
        return self.vcpe and self.coordinates != "world"
