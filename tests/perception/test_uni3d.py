"""Uni3D's encoder, its checkpoint loader and `gevlm features`."""

from argparse import Namespace
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from gevlm import InputError, Store, ingest
from gevlm.perception.uni3d.model import UNI3D_CONFIGS, Uni3D, load_uni3d
from gevlm.perception.uni3d.point_groups import group_points, sample_farthest_points

TIMM_MODEL_NAMES = {"ti": "eva02_tiny_patch14_224", "s": "eva02_small_patch14_224", "g": "eva_giant_patch14_560"}


class ReferenceEncoder(nn.Module):
    """Uni3D's architecture around a timm EVA model, with the official attribute names. It takes grouped points."""

    def __init__(self, eva):
        super().__init__()
        self.visual, hidden_size = eva, eva.embed_dim
        self.encoder = nn.Module()
        for name, (inputs, hidden, outputs) in {"first_conv": (6, 128, 256), "second_conv": (512, 512, 512)}.items():
            layers = [nn.Conv1d(inputs, hidden, 1), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Conv1d(hidden, outputs, 1)]
            self.encoder.add_module(name, nn.Sequential(*layers))
        self.encoder2trans, self.trans2embed = nn.Linear(512, hidden_size), nn.Linear(hidden_size, 1024)
        self.cls_token, self.cls_pos = (nn.Parameter(torch.randn(1, 1, hidden_size)) for _ in range(2))
        self.pos_embed = nn.Sequential(nn.Linear(3, 128), nn.GELU(), nn.Linear(128, hidden_size))

    def forward(self, centers, groups):
        """Encode one cloud from its `centers` [groups, 3] and `groups` [groups, points, 6]."""
        point_features = self.encoder.first_conv(groups.transpose(1, 2))
        pooled_features = point_features.max(2).values[..., None].repeat(1, 1, groups.shape[1])
        group_features = self.encoder.second_conv(torch.cat([pooled_features, point_features], 1)).max(2).values
        tokens = torch.cat([self.cls_token, self.encoder2trans(group_features)[None]], 1)
        tokens = tokens + torch.cat([self.cls_pos, self.pos_embed(centers)[None]], 1)
        for block in self.visual.blocks:  # Uni3D passes no rotary embedding
            tokens = block(tokens)
        return self.trans2embed(self.visual.fc_norm(self.visual.norm(tokens[0, 0])))


def create_reference_encoder(size, **overrides):
    timm = pytest.importorskip("timm", reason="the rgbd extra is not installed")
    return ReferenceEncoder(timm.create_model(TIMM_MODEL_NAMES[size], pretrained=False, **overrides)).eval()


def create_checkpoint_entries(encoder):
    entries = {f"point_encoder.{name}": tensor for name, tensor in encoder.state_dict().items()}
    return entries | {"logit_scale": torch.zeros(1)}


@pytest.fixture(scope="module")
def random_checkpoint_entries():
    torch.manual_seed(0)
    return create_checkpoint_entries(Uni3D(UNI3D_CONFIGS["ti"]))


@pytest.mark.parametrize("size", ["ti", "s", "g"])
def test_features_equal_those_of_timm_eva(tmp_path, monkeypatch, size):
    torch.manual_seed(0)
    layer_count = 1 if size == "g" else 2  # the full depth is covered by the next test
    monkeypatch.setitem(UNI3D_CONFIGS, size, replace(UNI3D_CONFIGS[size], layer_count=layer_count))
    reference = create_reference_encoder(size, depth=layer_count).requires_grad_(False)
    # timm's initial biases are zero and its attention is nearly uniform, which would conceal errors.
    for name, tensor in reference.state_dict().items():
        if tensor.is_floating_point() and tensor.ndim == 1:
            tensor.add_(0.3 * torch.rand_like(tensor))
        elif name.startswith("visual.blocks."):
            tensor.normal_(std=tensor.shape[1] ** -0.5)
    torch.save({"module": create_checkpoint_entries(reference)}, tmp_path / "model.pt")

    cloud = torch.rand(600, 6)
    grouped = group_points([cloud])
    (features,) = load_uni3d(tmp_path / "model.pt", size)([cloud])
    assert_close(features, reference(grouped.centers[0], grouped.groups[0]), atol=2e-5, rtol=0)


@pytest.mark.parametrize("size", ["ti", "s", "g"])
def test_state_dict_matches_timm_eva(size):
    with torch.device("meta"):
        reference, model = create_reference_encoder(size), Uni3D(UNI3D_CONFIGS[size])
    image_prefixes = ("visual.cls_token", "visual.pos_embed", "visual.patch_embed.", "visual.head.")
    expected_shapes = {
        name: tensor.shape for name, tensor in reference.state_dict().items() if not name.startswith(image_prefixes)
    }
    assert {name: tensor.shape for name, tensor in model.state_dict().items()} == expected_shapes


def test_size_g_has_a_billion_parameters():
    with torch.device("meta"):
        assert round(sum(parameter.numel() for parameter in Uni3D(UNI3D_CONFIGS["g"]).parameters()) / 1e6) == 1013


def test_farthest_point_sampling_equals_a_reference_loop():
    torch.manual_seed(0)
    clouds = [torch.randn(point_count, 3) * scale for point_count, scale in ((40, 0.03), (7, 1), (90, 1))]
    for cloud, samples in zip(clouds, sample_farthest_points(clouds, 12), strict=True):
        expected, eligible_points = [cloud[0]], cloud[cloud.square().sum(1) > 1e-3]
        for _ in range(min(11, len(eligible_points) - 1)):
            expected.append(eligible_points[torch.cdist(eligible_points, torch.stack(expected)).amin(1).argmax()])
        assert_close(samples[: len(expected)], torch.stack(expected))
        assert len(samples.unique(dim=0)) <= len(eligible_points) + 1


def test_groups_are_invariant_to_translation_and_scale():
    torch.manual_seed(0)
    cloud = torch.rand(20, 6)
    grouped = group_points([cloud, cloud * torch.tensor([4, 4, 4, 1, 1, 1]) + torch.tensor([8, 0, 0, 0, 0, 0])])
    assert grouped.groups.shape == (2, 512, 64, 6)
    assert_close(grouped.centers[0], grouped.centers[1], atol=1e-5, rtol=0)
    assert_close(grouped.groups[0].mean(1), grouped.groups[1].mean(1), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"point_encoder.cls_pos": None}, "missing point_encoder.cls_pos"),
        ({"point_encoder.cls_pos": torch.zeros(1, 1, 384)}, r"cls_pos has shape \(1, 1, 384\), but uni3d-ti expects"),
        ({"point_encoder.visual.norm.weight": torch.zeros(1)}, "has visual.norm.weight"),
        ({"config": Namespace()}, "more than tensors"),
    ],
)
def test_checkpoint_is_loaded_strictly_and_weights_only(
    tmp_path, random_checkpoint_entries, overrides, expected_message
):
    torch.save({"module": random_checkpoint_entries | overrides}, tmp_path / "model.pt")
    with pytest.raises(InputError, match=expected_message):
        load_uni3d(tmp_path / "model.pt", "ti")


@pytest.mark.cluster
def test_features_command_is_idempotent_and_features_become_stale(run_command, tmp_path, random_checkpoint_entries):
    checkpoint = tmp_path / "model.pt"
    entries = random_checkpoint_entries | {"point_encoder.visual.pos_embed": torch.zeros(1)}  # unused by Uni3D
    torch.save({"module": {f"module.{name}": tensor for name, tensor in entries.items()}}, checkpoint)
    ingest.generate_rooms(tmp_path, rooms=2)
    store = Store(tmp_path)
    store.put_scenes("subset", "test", [scene.select_objects([0, 1, 0]) for scene in store.read_scenes().values()])
    command = ["features", "--store", tmp_path, "--objects", "subset", "--size", "ti", "--checkpoint", checkpoint]
    assert "Stored uni3d-ti features of 2 scenes" in run_command(*command)
    assert "Unchanged" in run_command(*command)
    for scene in store.attach_features("subset", "uni3d-ti", store.read_scenes("subset")).values():
        first, second, first_repeated = scene.features.values
        assert first.shape == (1024,)
        assert np.allclose(first, first_repeated, atol=1e-4) and not np.allclose(first, second, atol=1e-4)

    store.put_scenes("subset", "test", [scene.select_objects([2, 1, 0]) for scene in store.read_scenes().values()])
    with pytest.raises(InputError, match="has changed since its features"):
        store.attach_features("subset", "uni3d-ti", store.read_scenes("subset"))
