"""The entry point of `gevlm train` and `jobs/train.py`.

This module imports torch only after the data and the run's directory are validated, so invalid input fails quickly.
A new local run on `VICUNA_BACKBONE` imports it earlier, for its memory check.
"""

import contextlib
import time

from gevlm.distributed.session import is_on_cluster, open_ray_session, validate_persistent_path
from gevlm.errors import Option
from gevlm.io.filesystem import Directory
from gevlm.store import Store
from gevlm.train.config import TrainConfig
from gevlm.train.recipes import VICUNA_BACKBONE
from gevlm.train.run_lock import lock_run
from gevlm.train.run_record import RUN_FILE, read_resumable_record, serialize_config
from gevlm.training_data.corpus import NO_FEATURES, Corpus, get_default_object_set, load_corpus


def train(config: TrainConfig) -> str:
    """Start or resume the run in `config.out`, and return the location of the trained model."""
    start_time = time.time()
    corpus = load_run_corpus(config)  # before the lock, so that invalid data creates no directory
    run_directory = Directory.from_location(config.out)
    validate_persistent_path(run_directory, Option("out", config.out))

    with lock_run(run_directory, config.out), open_ray_session() if is_on_cluster() else contextlib.nullcontext():
        previous_record = read_resumable_record(run_directory, config.out, serialize_config(config, corpus))

        from gevlm.train.export import export_model
        from gevlm.train.launcher import launch_training
        from gevlm.train.run_plan import resolve_run

        plan = resolve_run(config, corpus, previous_record, start_time)
        launch_training(plan)
        export_model(plan)
    return f"{config.out.rstrip('/')}/model"


def load_run_corpus(config: TrainConfig) -> Corpus:
    """Load and validate the training data of `config`."""
    store, recipe = Store(config.store), config.resolve_recipe()
    is_local_7b_run = recipe.model.backbone == VICUNA_BACKBONE and not is_on_cluster()
    if is_local_7b_run and not Directory.from_location(config.out).contains(RUN_FILE):
        from gevlm.train.memory import plan_workers

        # This raises `InputError` if the model does not fit in memory. Do so before `load_corpus` asks the user to
        # run `gevlm import` for missing datasets.
        plan_workers(config, recipe, config.precision)

    feature_kind = config.features
    if recipe.is_fine_tuning:
        object_set = config.objects or get_default_object_set(store, recipe.get_corpus_options())
        has_features = recipe.model.feature_kind in store.list_feature_kinds(object_set)
        feature_kind = recipe.model.feature_kind if has_features else NO_FEATURES
    return load_corpus(store, config.datasets, recipe.get_corpus_options(), config.objects, feature_kind)
