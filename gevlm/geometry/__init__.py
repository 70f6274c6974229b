"""Boxes, cameras, meshes and the room coordinate frame, in NumPy. See docs/conventions.md."""
