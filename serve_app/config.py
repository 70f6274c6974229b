"""Server configuration."""

import hashlib
import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveInt

from gevlm.config_validation import PositiveFiniteFloat, validate_fields
from gevlm.errors import InputError, Option
from gevlm.io.text_files import read_text
from gevlm.models.metadata import ModelMetadata, read_metadata
from gevlm.store import GROUND_TRUTH_OBJECT_SET, Store
from serve_app.limits import MAX_INGRESS_REPLICAS

API_KEY_VARIABLE = "GEVLM_API_KEY"
# These reduce Ray Serve's overhead per request. It reads them at import.
LOW_OVERHEAD_ENVIRONMENT = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",  # no handler blocks the event loop
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",  # requests are small, so they bypass the object store
    "grpc_proxy": "",  # otherwise gRPC uses http_proxy
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "1000",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
}
# These bypass Serve's proxy. On one machine, the kernel balances connections across the ingress replicas.
DIRECT_INGRESS_ENVIRONMENT = {
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "1",
    "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "0",
}
# These reduce the background load of a local session.
LOW_IDLE_ENVIRONMENT = {
    "RAY_enable_worker_prestart": "0",  # no actor would use those workers, because each has a runtime environment
    "RAY_prestart_worker_first_driver": "0",
}


@dataclass(frozen=True, kw_only=True)
class ServeConfig:
    model: str
    """A model directory such as RUN/model, or `builtin`."""
    store: str | None = None
    """The store whose scenes are served, and in which uploads are saved."""
    create_store: bool = False
    """Create the store if it does not exist."""
    objects: str = GROUND_TRUTH_OBJECT_SET
    """The store's object set to serve."""
    min_replicas: PositiveInt = 1
    """The number of model replicas when there is no load."""
    max_replicas: PositiveInt | None = None
    """The maximum number of model replicas. By default, as many as fit on the cores or GPUs."""
    ingress_replicas: Annotated[int, Field(ge=1, le=MAX_INGRESS_REPLICAS)] | None = None
    """The number of processes that handle HTTP. By default it depends on the cores and GPUs, and is 1 on a cluster."""
    cpus: PositiveInt = 1
    """CPU cores per replica."""
    gpus: Annotated[float, Field(ge=0, le=1)] | None = None
    """GPUs per replica, from 0 to 1, such as 0.25. By default a small model shares a local GPU; otherwise 1."""
    cache_mb: PositiveInt = 512
    """The size of each replica's scene cache, in MB."""
    idle_seconds: PositiveFiniteFloat = 60
    """The delay before an idle replica is stopped."""
    key_file: Path | None = None
    """A file that contains the API key. By default the key is read from GEVLM_API_KEY."""
    no_key: bool = False
    """Disable authentication, even on a non-loopback address."""

    def __post_init__(self) -> None:
        validate_fields(self)
        if self.max_replicas and self.max_replicas < self.min_replicas:
            raise InputError(
                [Option("max_replicas", self.max_replicas), " is less than ", Option("min_replicas", self.min_replicas)]
            )
        if self.objects != GROUND_TRUTH_OBJECT_SET and not self.store:
            raise InputError([Option("objects"), " requires ", Option("store")])
        if self.create_store and not self.store:
            raise InputError([Option("create_store"), " requires ", Option("store")])
        if self.key_file and self.no_key:
            raise InputError([Option("key_file"), " and ", Option("no_key"), " are mutually exclusive"])

    def read_api_key_hash(self) -> bytes | None:
        """Return the API key's hash, or None if there is no key. Ray's dashboard would expose the key itself."""
        if self.no_key:
            return None
        key = (read_text(self.key_file) if self.key_file else os.environ.get(API_KEY_VARIABLE, "")).strip()
        if self.key_file and not key:
            raise InputError(f"{self.key_file} is empty", field="key_file")
        return hash_api_key(key.encode()) if key else None


def hash_api_key(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def validate_model_and_store(config: ServeConfig) -> ModelMetadata:
    """Return the model's metadata, or raise the `InputError` that would otherwise occur inside an actor."""
    metadata = read_metadata(config.model)
    if not config.store:
        return metadata
    store = Store(config.store, create=True)  # raises if the store is corrupt, and writes nothing
    try:
        Store(config.store, create=config.create_store)
    except InputError as error:
        hint: list[str | Option] = ["to create an empty store for uploads, pass ", Option("create_store", True)]
        raise InputError(error.message, field="store", hint=hint) from None
    if config.objects != GROUND_TRUTH_OBJECT_SET:
        store.read_scenes(config.objects, [])  # raises if the object set does not exist
    for scene_id, source in store.find_upload_conflicts(config.objects).items():
        raise InputError(
            f"the upload {scene_id!r} has the same id as a scene from {source}",
            hint=f"delete it with `gevlm remove {shlex.quote(f'upload:{scene_id}')} --store {config.store}`",
        )
    metadata.attach_features(store, config.objects, {})  # raises if the store has another kind of features
    return metadata
