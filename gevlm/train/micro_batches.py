"""Groups a dataset's packs into micro-batches. This module imports no torch, so it can run on the data workers."""

from dataclasses import dataclass

from gevlm.models.packs import PackDataset, TrainingPack
from gevlm.models.registry import get_model_spec
from gevlm.train.trainer_config import TrainerConfig

type IndexedMicroBatch = tuple[int, TrainingPack]  # a micro-batch with its index in a `MicroBatchDataset`


@dataclass(frozen=True)
class MicroBatchDataset:
    """Each item collates consecutive packs, so its content is independent of the worker count."""

    packs: PackDataset
    config: TrainerConfig

    def __getitem__(self, index: int) -> TrainingPack:
        model_config, pack_count = self.config.recipe.model, self.config.sharding.packs_per_micro_batch
        packs = [self.packs[index * pack_count + offset] for offset in range(pack_count)]
        return get_model_spec(model_config).collate_packs(model_config, packs)
