"""Distance-aware cross-entropy (DACE): equations 4 and 5 of the GeVLM paper."""

from jaxtyping import Float, Int
from torch import Tensor


def compute_dace_loss(
    log_probabilities: Float[Tensor, "queries objects"],
    distances: Float[Tensor, "targets objects"],
    target_indices: Int[Tensor, " queries"],
    temperature: float,
) -> Float[Tensor, " queries"]:
    """Compute the cross-entropy against soft labels that decay with the distance from each target.

    Args:
        log_probabilities: May be a slice of a softmax over a larger vocabulary.
        distances: The normalized distance from each possible target to each object.
        target_indices: The row of `distances` for each query. With `temperature` 0, it must be the object's index.
        temperature: The distance over which a label decays by a factor of e. 0 gives one-hot labels.
    """
    if temperature == 0:
        return -log_probabilities.gather(1, target_indices[:, None])[:, 0]
    soft_labels = (-distances[target_indices] / temperature).softmax(-1)
    return -(soft_labels * log_probabilities).sum(-1)
