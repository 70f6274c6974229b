"""Uni3D's point cloud encoder (Zhou et al., 2024), for inference in plain PyTorch.

Module attribute names must match the official checkpoint's state dict.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

from gevlm.errors import InputError, Option
from gevlm.io.torch_files import load_weights_only
from gevlm.models.layers import build_mlp
from gevlm.perception.uni3d.point_groups import group_points

FEATURE_SIZE = 1024
HUB_REPOSITORY, HUB_REVISION = "BAAI/Uni3D", "3d8233b76aa350d72f6213ecd2123c2026b42355"
_CHECKPOINT_PREFIX = "point_encoder."
# The checkpoint has these from the pretrained image model, and Uni3D does not use them.
_UNUSED_PREFIXES = ("visual.cls_token", "visual.pos_embed", "visual.patch_embed.", "visual.head.")
_LAYER_NORM_EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class Uni3DConfig:
    hidden_size: int
    layer_count: int
    head_count: int
    intermediate_size: int
    use_swiglu: bool  # otherwise GELU


UNI3D_CONFIGS = {
    "ti": Uni3DConfig(hidden_size=192, layer_count=12, head_count=3, intermediate_size=512, use_swiglu=True),
    "s": Uni3DConfig(hidden_size=384, layer_count=12, head_count=6, intermediate_size=1024, use_swiglu=True),
    "g": Uni3DConfig(hidden_size=1408, layer_count=40, head_count=16, intermediate_size=6144, use_swiglu=False),
}


class EvaAttention(nn.Module):
    def __init__(self, config: Uni3DConfig) -> None:
        super().__init__()
        hidden_size, self._head_count = config.hidden_size, config.head_count
        self.qkv = nn.Linear(hidden_size, 3 * hidden_size, bias=False)
        self.q_bias, self.v_bias = nn.Parameter(torch.zeros(hidden_size)), nn.Parameter(torch.zeros(hidden_size))
        self.proj = nn.Linear(hidden_size, hidden_size)

    def forward(self, hidden_states: Float[Tensor, "batch tokens hidden"]) -> Float[Tensor, "batch tokens hidden"]:
        bias = torch.cat([self.q_bias, torch.zeros_like(self.q_bias), self.v_bias])
        qkv = functional.linear(hidden_states, self.qkv.weight, bias).unflatten(-1, (3, self._head_count, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        return self.proj(functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))


class EvaBlock(nn.Module):
    """An EVA transformer block without rotary embeddings or layer scale."""

    def __init__(self, config: Uni3DConfig) -> None:
        super().__init__()
        hidden_size, intermediate_size = config.hidden_size, config.intermediate_size
        self._use_swiglu = config.use_swiglu
        self.norm1, self.norm2 = nn.LayerNorm(hidden_size, _LAYER_NORM_EPS), nn.LayerNorm(hidden_size, _LAYER_NORM_EPS)
        self.attn = EvaAttention(config)
        self.mlp = nn.ModuleDict(
            {
                "fc1": nn.Linear(hidden_size, 2 * intermediate_size if config.use_swiglu else intermediate_size),
                "fc2": nn.Linear(intermediate_size, hidden_size),
            }
        )

    def forward(self, hidden_states: Float[Tensor, "batch tokens hidden"]) -> Float[Tensor, "batch tokens hidden"]:
        hidden_states = hidden_states + self.attn(self.norm1(hidden_states))
        projected = self.mlp["fc1"](self.norm2(hidden_states))
        if not self._use_swiglu:
            return hidden_states + self.mlp["fc2"](functional.gelu(projected))
        gate, value = projected.chunk(2, -1)
        return hidden_states + self.mlp["fc2"](functional.silu(gate) * value)


class GroupEncoder(nn.Module):
    """A two-stage PointNet that embeds each point group."""

    def __init__(self) -> None:
        super().__init__()
        self.first_conv = _build_pointwise_mlp(6, 128, 256)
        self.second_conv = _build_pointwise_mlp(512, 512, 512)

    def forward(self, groups: Float[Tensor, "groups points 6"]) -> Float[Tensor, "groups 512"]:
        point_features = self.first_conv(groups.mT)
        group_features = point_features.amax(-1, keepdim=True).expand_as(point_features)
        return self.second_conv(torch.cat([group_features, point_features], 1)).amax(-1)


class Uni3D(nn.Module):
    def __init__(self, config: Uni3DConfig) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        self.encoder, self.encoder2trans = GroupEncoder(), nn.Linear(512, hidden_size)
        self.cls_token, self.cls_pos = (nn.Parameter(torch.randn(1, 1, hidden_size)) for _ in range(2))
        self.pos_embed = build_mlp(3, 128, hidden_size)
        blocks = nn.Sequential(*(EvaBlock(config) for _ in range(config.layer_count)))
        self.visual = nn.ModuleDict({"blocks": blocks, "fc_norm": nn.LayerNorm(hidden_size, _LAYER_NORM_EPS)})
        self.trans2embed = nn.Linear(hidden_size, FEATURE_SIZE)

    def forward(self, clouds: list[Float[Tensor, "_points 6"]]) -> Float[Tensor, "clouds features"]:
        """Encode each cloud. A point is XYZ followed by RGB in [0, 1]."""
        grouped = group_points(clouds)
        group_embeddings = torch.stack([self.encoder(cloud_groups) for cloud_groups in grouped.groups])
        group_tokens = self.encoder2trans(group_embeddings) + self.pos_embed(grouped.centers)
        class_tokens = (self.cls_token + self.cls_pos).expand(len(clouds), -1, -1)
        hidden_states = self.visual["blocks"](torch.cat([class_tokens, group_tokens], 1))
        return self.trans2embed(self.visual["fc_norm"](hidden_states[:, 0]))


def load_uni3d(path: Path | None, size: str) -> Uni3D:
    """Load an official `model.pt` as a frozen float32 model. If `path` is None, download it from the Hub.

    Raises:
        InputError: If the checkpoint has a missing, unexpected or mismatched tensor.
    """
    path = path or _download_checkpoint(size)
    state_dict = _extract_state_dict(load_weights_only(path))
    with torch.device("meta"):
        model = Uni3D(UNI3D_CONFIGS[size])
    for name, expected in model.state_dict().items():
        if not isinstance(tensor := state_dict.get(name), Tensor):
            raise InputError(f"{path}: the checkpoint is missing {_CHECKPOINT_PREFIX}{name}")
        if tensor.shape != expected.shape:
            shapes = f"shape {tuple(tensor.shape)}, but uni3d-{size} expects {tuple(expected.shape)}"
            raise InputError(f"{path}: {_CHECKPOINT_PREFIX}{name} has {shapes}", hint=["check ", Option("size")])
    if unexpected_names := state_dict.keys() - model.state_dict().keys():
        raise InputError(f"{path}: the checkpoint has {min(unexpected_names)}, which uni3d-{size} does not have")
    model.load_state_dict(state_dict, assign=True)
    return model.float().requires_grad_(False).eval()


def _extract_state_dict(checkpoint: object) -> dict[str, object]:
    """Return the point encoder's entries, without the DeepSpeed or DDP `module` wrapper."""
    entries = checkpoint.get("module", checkpoint) if isinstance(checkpoint, Mapping) else {}
    key_by_name = {key.removeprefix("module."): key for key in map(str, entries)}
    return {
        name.removeprefix(_CHECKPOINT_PREFIX): entries[key]
        for name, key in key_by_name.items()
        if name != "logit_scale" and not name.removeprefix(_CHECKPOINT_PREFIX).startswith(_UNUSED_PREFIXES)
    }


def _build_pointwise_mlp(input_channels: int, hidden_channels: int, output_channels: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv1d(input_channels, hidden_channels, 1),
        nn.BatchNorm1d(hidden_channels),
        nn.ReLU(),
        nn.Conv1d(hidden_channels, output_channels, 1),
    )


def _download_checkpoint(size: str) -> Path:
    try:
        return Path(hf_hub_download(HUB_REPOSITORY, f"modelzoo/uni3d-{size}/model.pt", revision=HUB_REVISION))
    except OSError as error:
        raise InputError(
            f"could not download {HUB_REPOSITORY} ({type(error).__name__})", hint=["pass ", Option("checkpoint")]
        ) from None
