"""Each component that can run on a GPU gives the same result there as on a CPU. These tests do not need Ray."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

from benchmarks.baseline import accumulate_gradients
from gevlm import Grounder, Store
from gevlm.io.filesystem import Directory
from gevlm.models.lora import merge_lora_weights
from gevlm.models.metadata import ModelMetadata
from gevlm.models.object_token import prompts
from gevlm.models.object_token.inputs import PromptSample, build_object_token_pack
from gevlm.models.pointer.dataset import PointerDataset
from gevlm.models.serialization import ModelBundle
from gevlm.perception.uni3d.model import UNI3D_CONFIGS, Uni3D
from gevlm.train.checkpoint import CHECKPOINT_DIRECTORY, load_latest_checkpoint
from gevlm.train.optimizer import ReadoutOptimizer
from gevlm.train.recipes import RECIPES
from gevlm.train.trainer_config import Sharding, TrainerConfig
from gevlm.training_data.corpus import load_corpus
from tests.support.helpers import get_probabilities, run_ranks

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU is available")


@pytest.fixture(params=["small", "paper"])
def recipe_name(request):
    return request.param


@pytest.fixture
def model(recipe_name, create_model):
    if recipe_name == "small":
        return create_model(dropout=0)
    return create_model(**RECIPES["paper"].model.model_dump(exclude={"backbone"}) | {"lora_dropout": 0})


@pytest.fixture
def packs(recipe_name, model, store_directory, office_scene, tokenizer):
    if recipe_name == "small":
        dataset = PointerDataset(load_corpus(Store(store_directory)), tokenizer, pack_tokens=256, seed=0)
        return [dataset[index] for index in range(6)]
    samples = [
        PromptSample(prompt=prompts.build_grounding_prompt("the chair on the left"), answer=(4, ".")),
        PromptSample(prompt=prompts.build_caption_prompt(4), answer=("a red chair.",)),
    ]
    return [build_object_token_pack(office_scene, samples, model.config, tokenizer)]


def compute_flat_gradient(model, recipe_name, packs):
    accumulate_gradients(model, RECIPES[recipe_name], packs)
    return torch.cat([parameter.grad.flatten().cpu() for parameter in model.parameters() if parameter.grad is not None])


@pytest.mark.parametrize(
    ("dtype", "activation_checkpointing", "tolerance"),
    [(torch.float32, False, 1e-3), (torch.float32, True, 1e-3), (torch.bfloat16, False, 0.2)],
)
def test_gradients_match_cpu(model, recipe_name, packs, dtype, activation_checkpointing, tolerance):
    gpu_model = deepcopy(model).cuda()
    for parameter in gpu_model.parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)
    if activation_checkpointing:
        gpu_model.backbone.train().activation_checkpointing_enable()
    expected = compute_flat_gradient(model, recipe_name, packs)
    assert (compute_flat_gradient(gpu_model, recipe_name, packs) - expected).norm() < tolerance * expected.norm()


def test_readout_optimizer_step_matches_cpu(model, recipe_name, tmp_path):
    def compute_update(readout):
        initial_parameters = parameters_to_vector(readout.parameters()).cpu()
        optimizer = ReadoutOptimizer(readout, RECIPES[recipe_name], torch.float32)
        torch.manual_seed(0)  # identical gradients, because the first step amplifies any difference
        for parameter in readout.parameters():
            parameter.grad += torch.randn(parameter.shape).to(parameter.device)
        optimizer.average_gradients()
        optimizer.step(1e-3)
        return parameters_to_vector(readout.parameters()).cpu() - initial_parameters

    dist.init_process_group("cpu:gloo,cuda:nccl", (tmp_path / "rendezvous").as_uri(), rank=0, world_size=1)
    actual, expected = compute_update(deepcopy(model.readout).cuda()), compute_update(model.readout)
    dist.destroy_process_group()
    assert (actual - expected).norm() < 0.01 * expected.norm()


def test_deepspeed_losses_match_cpu_for_every_sharding(store_directory, backbone_directory, tokenizer, tmp_path):
    pytest.importorskip("deepspeed")
    recipe = replace(RECIPES["large"].with_model(backbone=str(backbone_directory), dropout=0), packs_per_step=2)
    dataset = PointerDataset(load_corpus(Store(store_directory)), tokenizer, pack_tokens=160, seed=0)
    shardings = [
        Sharding(zero_stage=1),
        Sharding(zero_stage=1, activation_checkpointing=True),
        Sharding(zero_stage=2, offload=True),
        Sharding(zero_stage=3),
        Sharding(zero_stage=1, packs_per_micro_batch=2),
        Sharding(zero_stage=3, activation_checkpointing=True, packs_per_micro_batch=2),
        Sharding(zero_stage=3, activation_checkpointing=True, offload=True),
    ]

    def compute_losses(device, shardings, compile_backend=None):
        configs = [
            TrainerConfig(
                recipe=recipe,
                run_directory=Directory.from_location(tmp_path / f"{device}-{compile_backend}-{index}"),
                steps=6,
                checkpoint_interval=3,
                sharding=sharding,
                compile_backend=compile_backend,
            )
            for index, sharding in enumerate(shardings)
        ]
        run_ranks(tmp_path, 1, [(config, dataset, [dataset[99]]) for config in configs], device)
        checkpoints = [load_latest_checkpoint(config.run_directory / CHECKPOINT_DIRECTORY) for config in configs]
        return [[record.loss for record in checkpoint.state.history] for checkpoint in checkpoints]

    (expected,) = compute_losses("cpu", shardings[:1])
    assert compute_losses("cuda", shardings) == [pytest.approx(expected, rel=0.01)] * len(shardings)
    compiled_shardings = [Sharding(activation_checkpointing=True), Sharding(packs_per_micro_batch=2)]
    assert compute_losses("cuda", compiled_shardings, "inductor") == [pytest.approx(expected, rel=0.01)] * 2


def test_answers_match_cpu(model, recipe_name, tokenizer, office_scene, monkeypatch):
    metadata = ModelMetadata(recipe=recipe_name, model=model.config, training={"tasks": ["find"]})
    bundle = ModelBundle(merge_lora_weights(model), tokenizer, metadata)
    position = (1, 2) if recipe_name == "small" else None

    def run_all_tasks(device):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
        grounder = Grounder(bundle)
        assert model.device.type == device
        answer = grounder.ground(office_scene, "the chair on the left", 90, len(office_scene), position)
        texts = grounder.ask(office_scene, "what is on the desk?"), grounder.caption(office_scene, office_scene.ids[4])
        return answer, texts

    (answer, texts), (expected_answer, expected_texts) = run_all_tasks("cuda"), run_all_tasks("cpu")
    assert get_probabilities(answer) == pytest.approx(get_probabilities(expected_answer), abs=1e-3)
    assert (answer.matches, texts) == (expected_answer.matches, expected_texts)


@torch.inference_mode()
def test_uni3d_features_match_cpu():
    torch.manual_seed(0)
    encoder = Uni3D(UNI3D_CONFIGS["ti"]).eval()
    point_clouds = [torch.rand(point_count, 6) for point_count in (40, 900)]
    expected = encoder(point_clouds)
    actual = encoder.cuda()([point_cloud.cuda() for point_cloud in point_clouds]).cpu()
    assert_close(actual, expected, atol=0.01, rtol=0.01)
