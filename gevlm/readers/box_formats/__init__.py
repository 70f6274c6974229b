"""Other tools' JSON files of oriented boxes. Each module defines one `SceneFormat`."""
