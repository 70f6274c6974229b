"""Build the Ray Serve application: ingress replicas, autoscaled model replicas and a scene registry actor."""

import logging
import math
from dataclasses import dataclass, fields
from typing import Any

import ray
from pydantic import TypeAdapter, ValidationError
from ray import serve
from ray.serve.config import BackpressureConfig, DeploymentActorConfig, RequestRouterConfig
from ray.serve.schema import LoggingConfig

from gevlm.distributed.resources import (
    SERVING_RESOURCE,
    NodePool,
    acquire_node_pool,
    can_autoscale,
    count_slots,
    request_slots,
)
from gevlm.distributed.session import count_physical_cores, get_jemalloc_environment, is_local_session
from gevlm.distributed.shared_storage import validate_shared_directory, validate_shared_model
from gevlm.errors import InputError, Option, format_validation_error
from gevlm.io.filesystem import Directory, resolve_location
from gevlm.models.builtin_assembly import fetch_model_location
from gevlm.models.builtin_location import resolve_model_location
from serve_app.clients import SCENE_REGISTRY_ACTOR_NAME
from serve_app.config import LOW_OVERHEAD_ENVIRONMENT, ServeConfig, validate_model_and_store
from serve_app.ingress import ApiIngress
from serve_app.limits import (
    MAX_BATCH_SIZE,
    MAX_INGRESS_ONLY_REQUESTS,
    MAX_LARGE_SCENE_QUERIES,
    MAX_QUEUED_REQUESTS,
    RETRY_AFTER_SECONDS,
)
from serve_app.middleware import AuthenticationConfig
from serve_app.network import Address
from serve_app.replica import ModelReplica
from serve_app.router import SceneRouter
from serve_app.scene_registry import SceneRegistry
from serve_app.sizing import count_ingress_replicas, count_replicas_per_gpu

QUIET_LOGGING_CONFIG = LoggingConfig(enable_access_log=False, log_level=logging.WARNING)
_DEFAULT_MAX_AUTOSCALED_REPLICAS = 64  # the autoscaler's node limit is usually lower
_MAX_REQUESTS_PER_REPLICA = MAX_BATCH_SIZE + MAX_LARGE_SCENE_QUERIES  # so that large scenes never fill every slot


@dataclass(frozen=True, kw_only=True)
class ReplicaPlan:
    node_pool: NodePool
    gpus_per_replica: float
    max_replicas: int
    ingress_replicas: int


def build(args: dict[str, Any]) -> serve.Application:
    """The entry point for `serve run` and Serve config files. `args` are the fields of `ServeConfig`."""
    if unknown_names := args.keys() - {field.name for field in fields(ServeConfig)}:
        raise InputError(f"unknown argument {min(unknown_names)}", hint="see `gevlm serve --help`")
    try:
        config = TypeAdapter(ServeConfig).validate_python(args)
    except ValidationError as error:
        raise InputError(format_validation_error(error)) from None
    return build_application(config)


def build_application(config: ServeConfig, direct_address: Address | None = None) -> serve.Application:
    """Acquire nodes, and bind the deployments.

    With `direct_address`, the ingress replicas listen there and bypass Serve's proxy. That requires a cluster that
    was started with `DIRECT_INGRESS_ENVIRONMENT`.
    """
    metadata = validate_model_and_store(config)
    model_location = resolve_model_location(config.model)
    store_location = config.store and resolve_location(config.store)
    plan = plan_replicas(config)
    validate_shared_model(model_location, config.model)
    if store_location:
        validate_shared_directory(Directory.from_location(store_location), Option("store", config.store))
    scene_registry = DeploymentActorConfig(
        name=SCENE_REGISTRY_ACTOR_NAME,
        actor_class=ray.remote(SceneRegistry),
        init_args=(metadata, store_location, config.objects),
        actor_options={"num_cpus": 0},
    )
    return serve.deployment(
        ApiIngress,
        name="api",
        num_replicas=plan.ingress_replicas,
        max_ongoing_requests=plan.max_replicas * _MAX_REQUESTS_PER_REPLICA + MAX_INGRESS_ONLY_REQUESTS,
        max_queued_requests=MAX_QUEUED_REQUESTS,
        backpressure_config=BackpressureConfig(retry_after_s=RETRY_AFTER_SECONDS),
        ray_actor_options={"num_cpus": 0, "runtime_env": {"env_vars": LOW_OVERHEAD_ENVIRONMENT}},
        deployment_actors=[scene_registry],
        health_check_period_s=2,
        logging_config=QUIET_LOGGING_CONFIG,
    ).bind(
        model_handle=_bind_model_deployment(config, model_location, plan),
        metadata=metadata,
        store_location=store_location,
        authentication=AuthenticationConfig(api_key_hash=config.read_api_key_hash(), is_disabled=config.no_key),
        direct_address=direct_address,
        ingress_count=plan.ingress_replicas,
    )


def _bind_model_deployment(config: ServeConfig, model_location: str, plan: ReplicaPlan) -> serve.Application:
    environment = LOW_OVERHEAD_ENVIRONMENT | get_jemalloc_environment() | plan.node_pool.get_environment()
    return serve.deployment(
        ModelReplica,
        name="model",
        max_ongoing_requests=_MAX_REQUESTS_PER_REPLICA,
        max_queued_requests=MAX_QUEUED_REQUESTS,
        ray_actor_options={
            "num_cpus": config.cpus,
            "num_gpus": plan.gpus_per_replica,
            "resources": plan.node_pool.custom_resources,
            "runtime_env": {"env_vars": environment},
        },
        autoscaling_config={
            "min_replicas": config.min_replicas,
            "max_replicas": plan.max_replicas,
            "target_ongoing_requests": 4,
            "look_back_period_s": 3,
            "metrics_interval_s": 1,
            "upscale_delay_s": 2,
            "downscale_delay_s": config.idle_seconds,
        },
        request_router_config=RequestRouterConfig(
            request_router_class=SceneRouter,  # type: ignore[arg-type]
            request_router_kwargs={"ingress_count": plan.ingress_replicas},
        ),
        health_check_period_s=2,
        logging_config=QUIET_LOGGING_CONFIG,
    ).bind(model_location=model_location, cache_mb=config.cache_mb, thread_count=config.cpus)


def plan_replicas(config: ServeConfig) -> ReplicaPlan:
    """Acquire nodes for `config.min_replicas`, and resolve the defaults of `gpus` and the replica counts."""
    node_pool = acquire_node_pool(SERVING_RESOURCE, allow_gpus=config.gpus != 0)
    if config.gpus and not node_pool.has_gpus:
        raise InputError("Ray has no usable GPU, and no autoscaler that adds one", field="gpus")
    gpu_count = (config.gpus or _choose_gpu_fraction(config)) if node_pool.has_gpus else 0
    bundle = node_pool.get_bundle(config.cpus, gpu_count)
    if (slot_count := request_slots(bundle, config.min_replicas)) < config.min_replicas:
        capacity = f"{slot_count} replicas with {config.cpus} CPUs and {gpu_count:g} GPUs"
        raise InputError([Option("min_replicas", config.min_replicas), f": the cluster can provide only {capacity}"])
    if is_local_session() and not gpu_count:
        default_max = count_physical_cores() // config.cpus  # a local session declares two CPUs per core
    else:
        default_max = _DEFAULT_MAX_AUTOSCALED_REPLICAS if can_autoscale() else sum(count_slots(bundle))
    max_replicas = config.max_replicas or max(default_max, config.min_replicas)
    # On a cluster, every request passes through Serve's proxy, which is no faster than one ingress replica.
    default_ingress_count = (
        count_ingress_replicas(count_physical_cores(), max_replicas, node_pool.has_gpus) if is_local_session() else 1
    )
    return ReplicaPlan(
        node_pool=node_pool,
        gpus_per_replica=gpu_count,
        max_replicas=max_replicas,
        ingress_replicas=config.ingress_replicas or default_ingress_count,
    )


def _choose_gpu_fraction(config: ServeConfig) -> float:
    """Return the default of `config.gpus`. It is 1 on a cluster, where the GPUs' memory is unknown."""
    if not is_local_session():
        return 1
    from gevlm.distributed.devices import inspect_local_gpus  # imports torch

    model_directory = Directory.from_location(fetch_model_location(config.model))
    replica_count = count_replicas_per_gpu(
        cpu_slot_count=count_physical_cores() // config.cpus,
        free_gpu_bytes=[gpu.memory_bytes for gpu in inspect_local_gpus()],
        model_bytes=sum(file.size for file in model_directory.list_files()),
        cache_bytes=1e6 * config.cache_mb,
    )
    return math.floor(1000 / replica_count) / 1000  # rounded down, so that the fractions sum to at most 1
