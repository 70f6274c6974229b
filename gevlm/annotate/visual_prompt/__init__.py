"""Set-of-mark visual prompts: object tags drawn on a video frame."""
