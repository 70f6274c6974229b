"""Recall and precision of RGB-D lifting with ground-truth 2D masks."""

from typing import Any

from tests.support.ground_truth_lifting import evaluate_lifting


def benchmark_lifting(rooms: int = 20, seed: int = 0) -> dict[str, Any]:
    """Lift generated rooms from their ground-truth masks, which have labels but no instance ids.

    Args:
        rooms: The number of rooms.
        seed: The seed of the room generator.
    """
    return {"benchmark": "lifting", **evaluate_lifting(rooms, seed)}
