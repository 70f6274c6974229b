"""Farthest point sampling and kNN grouping, equivalent to Uni3D's CUDA kernels and Chat-Scene's preprocessing."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn

GROUP_COUNT, POINTS_PER_GROUP = 512, 64
_MIN_SQUARED_NORM = 1e-3  # after the first point, the CUDA kernel never samples a point this close to the origin


@dataclass(frozen=True, kw_only=True)
class PointGroups:
    centers: Float[Tensor, "clouds groups 3"]
    groups: Float[Tensor, "clouds groups points 6"]  # the offset from the group's center, then RGB


def group_points(clouds: list[Float[Tensor, "_points 6"]]) -> PointGroups:
    """Normalize each XYZRGB cloud to the unit ball, and group the nearest neighbors of `GROUP_COUNT` sampled points."""
    with torch.autocast(clouds[0].device.type, enabled=False):
        clouds = [_normalize_cloud(cloud) for cloud in clouds]
        centers = sample_farthest_points([cloud[:, :3] for cloud in clouds], GROUP_COUNT)
        groups = []
        for cloud, cloud_centers in zip(clouds, centers, strict=True):
            distances = torch.cdist(cloud_centers, cloud[:, :3])
            neighbors = cloud[distances.topk(POINTS_PER_GROUP, largest=False, sorted=False).indices]
            groups.append(neighbors - nn.functional.pad(cloud_centers, (0, 3))[:, None])
    return PointGroups(centers=centers, groups=torch.stack(groups))


def sample_farthest_points(
    clouds: list[Float[Tensor, "_points 3"]], sample_count: int
) -> Float[Tensor, "clouds samples 3"]:
    """Sample each cloud, starting at its first point. Padding is at the origin, so it is never sampled."""
    points = nn.utils.rnn.pad_sequence(clouds, batch_first=True).mT.contiguous()
    min_squared_distances = torch.where(points.square().sum(1) > _MIN_SQUARED_NORM, torch.inf, -1.0)
    cloud_indices, samples = torch.arange(len(clouds), device=points.device), [points[..., 0]]
    for _ in range(sample_count - 1):
        squared_distances = (points - samples[-1][..., None]).square_().sum(1)
        min_squared_distances = torch.minimum(min_squared_distances, squared_distances)
        samples.append(points[cloud_indices, :, min_squared_distances.argmax(1)])
    return torch.stack(samples, 1)


def _normalize_cloud(cloud: Float[Tensor, "points 6"]) -> Float[Tensor, "repeated_points 6"]:
    """Repeat `cloud` until it has at least `POINTS_PER_GROUP` points, then center and scale it to the unit ball."""
    while len(cloud) < POINTS_PER_GROUP:
        cloud = cloud.repeat(2, 1)
    positions = cloud[:, :3] - cloud[:, :3].mean(0)
    return torch.cat([positions / positions.norm(dim=1).max().clamp(min=1e-6), cloud[:, 3:]], 1)
