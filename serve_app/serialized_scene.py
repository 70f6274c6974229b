"""The form in which scenes travel between the server's processes.

It must not be defined in `scene_registry`. Serve pickles that module's classes by value, so each request about a stored
scene would carry a copy of the class.
"""

import pickle
from dataclasses import dataclass
from typing import Self

from gevlm.data.scene import Scene
from gevlm.data.subscenes import MAX_OBJECTS_PER_PASS


@dataclass(frozen=True, kw_only=True)
class SerializedScene:
    """A scene that is pickled once, in memory, so that the ingress can forward it without deserializing it."""

    key: str  # the hash of its content
    object_count: int
    content: bytes

    @classmethod
    def from_scene(cls, scene: Scene) -> Self:
        return cls(key=scene.compute_cache_key().hex(), object_count=len(scene), content=pickle.dumps(scene))

    @property
    def is_large(self) -> bool:
        """Whether queries on this scene are slow enough to be scheduled as preemptible."""
        return self.object_count > MAX_OBJECTS_PER_PASS

    def deserialize(self) -> Scene:
        return pickle.loads(self.content)
