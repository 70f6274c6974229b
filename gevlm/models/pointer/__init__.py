"""The pointer architecture, which scores a scene's objects directly instead of generating an object id.

docs/model.md describes the model. `spec.PointerSpec` is its interface to training and inference.
"""
