"""Imports into a store. Each function reads and validates all of its input, then commits one transaction."""

from gevlm.ingest.phrase_links import import_phraserefer
from gevlm.ingest.proposals import import_chat_scene, import_detailed_scanrefer, import_mask3d
from gevlm.ingest.public_datasets import import_dataset, import_scannet
from gevlm.ingest.removal import remove_imports
from gevlm.ingest.result import ImportResult
from gevlm.ingest.synthetic import generate_rooms
from gevlm.ingest.user_data import import_labels, import_objects, import_ply, import_sentences

__all__ = [
    "ImportResult",
    "generate_rooms",
    "import_chat_scene",
    "import_dataset",
    "import_detailed_scanrefer",
    "import_labels",
    "import_mask3d",
    "import_objects",
    "import_phraserefer",
    "import_ply",
    "import_scannet",
    "import_sentences",
    "remove_imports",
]
