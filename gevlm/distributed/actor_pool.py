"""Map Python objects over Ray Data tasks or actor pools. Requires a Ray session.

Each item is pickled in memory into a one-row table. A `GevlmError` or `OSError` is returned as a row and re-raised on
the driver, so that it is reported in one line and not as a failed Ray Data job.
"""

import inspect
import logging
import pickle
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import pyarrow as pa

from gevlm.distributed.ray_compat import count_actor_restarts
from gevlm.distributed.resources import acquire_node_pool, can_autoscale, count_slots, request_slots
from gevlm.distributed.session import count_physical_cores, is_local_session
from gevlm.errors import GevlmError, InputError, Option

type PoolOptions = dict[str, Any]  # keyword arguments of `Dataset.map_batches`

_BATCH_OPTIONS: dict[str, Any] = {"batch_size": 1, "batch_format": "pyarrow"}
_MAX_ACTOR_RESTARTS = 4  # Ray Data has no limit, so an actor that lacks memory would restart forever


def get_model_pool_options(worker_count: int | None, item_count: int) -> PoolOptions:
    """Acquire nodes for actors that each load a model, and return their options. An actor takes one GPU or one core.

    Args:
        worker_count: The number of actors. None uses all GPUs or cores, including those that the autoscaler adds.
        item_count: The number of items, which is an upper bound on the number of actors.
    """
    import ray.data

    if worker_count is not None and worker_count < 1:
        raise InputError([Option("workers"), f" must be at least 1, not {worker_count}"])
    node_pool = acquire_node_pool()
    resource = "GPU" if node_pool.has_gpus else "CPU"
    bundle = {resource: 1.0}
    if worker_count and (slot_count := request_slots(bundle, worker_count)) < worker_count:
        raise InputError([Option("workers", worker_count), f": the cluster can provide only {slot_count} {resource}s"])
    max_size = item_count
    if is_local_session():
        worker_count = worker_count or (sum(count_slots(bundle)) if node_pool.has_gpus else count_physical_cores())
    elif not (worker_count or can_autoscale()):
        max_size = min(max_size, sum(count_slots(bundle)))
    max_size = min(worker_count or max_size, max_size)
    return {
        # With min_size=1, the job starts even while other jobs use part of the cluster.
        "compute": ray.data.ActorPoolStrategy(min_size=max_size if worker_count else 1, max_size=max_size),
        "num_gpus" if node_pool.has_gpus else "num_cpus": 1,
        "runtime_env": {"env_vars": node_pool.get_environment()},
    }


def get_async_pool_options(actor_count: int, max_concurrency: int) -> PoolOptions:
    """Return the options of I/O-bound actors that reserve no CPU and each process `max_concurrency` items at a time."""
    import ray.data

    strategy = ray.data.ActorPoolStrategy(
        size=actor_count, max_concurrent_calls_per_actor=max_concurrency, max_tasks_in_flight_per_actor=max_concurrency
    )
    return {"compute": strategy, "num_cpus": 0}


def map_with_tasks[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], *, name: str
) -> Iterator[Result]:
    """Return a lazy iterator over `function(item)` for all `items`, in completion order.

    `name` identifies the dataset in Ray's dashboard.
    """
    return _iterate_results(_add_task_stage(_create_dataset(items, name), function, len(items)))


def map_with_actors(
    worker_class: type,
    constructor_args: tuple[Any, ...],
    items: Sequence[Any],
    *,
    name: str,
    pool_options: PoolOptions,
    preprocess: Callable[[Any], Any] | None = None,
) -> Iterator[Any]:
    """Return a lazy iterator over `worker(item)` for all `items`, in completion order.

    Args:
        worker_class: A callable class, instantiated once per actor. If `__call__` is a coroutine function, calls run
            concurrently, and any exception that they raise fails the Ray Data job.
        constructor_args: The positional arguments of `worker_class`.
        items: Picklable inputs.
        name: The name of the dataset in Ray's dashboard.
        pool_options: The result of `get_model_pool_options` or `get_async_pool_options`.
        preprocess: A function that is applied to each item first, in Ray tasks.
    """
    dataset = _create_dataset(items, name)
    if preprocess:
        dataset = _add_task_stage(dataset, preprocess, len(items))
    base_class = _AsyncActor if inspect.iscoroutinefunction(worker_class.__call__) else _ModelActor
    actor_class = type(worker_class.__name__, (base_class,), {})  # Ray names the stage and its processes after it
    dataset = dataset.map_batches(
        actor_class, fn_constructor_args=(worker_class, constructor_args), **_BATCH_OPTIONS, **pool_options
    )
    return _iterate_results(dataset)


class _ModelActor:
    """Constructs its worker at the first item, so that a constructor error can be returned as a row."""

    def __init__(self, worker_class: type, constructor_args: tuple[Any, ...]) -> None:
        self._create_worker = partial(worker_class, *constructor_args)

    @cached_property
    def _worker(self) -> Callable[[Any], Any]:
        if count_actor_restarts() > _MAX_ACTOR_RESTARTS:
            raise GevlmError(
                f"a worker process crashed or was killed {_MAX_ACTOR_RESTARTS + 1} times, usually for lack of memory",
                hint=["run the command again with a lower ", Option("workers")],
            )
        from gevlm.distributed.devices import require_assigned_gpu  # imports torch

        require_assigned_gpu()
        return self._create_worker()

    def __call__(self, batch: pa.Table) -> pa.Table:
        return _apply_to_row(lambda item: self._worker(item), batch)


class _AsyncActor:
    def __init__(self, worker_class: type, constructor_args: tuple[Any, ...]) -> None:
        self._worker = worker_class(*constructor_args)

    async def __call__(self, batch: pa.Table) -> pa.Table:
        item = _deserialize_row(batch)
        return batch if isinstance(item, GevlmError) else _serialize_row(await self._worker(item))


def _create_dataset(items: Sequence[object], name: str) -> Any:
    import ray.data

    ray.data.DataContext.get_current().enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    dataset = ray.data.from_arrow([_serialize_row(item) for item in items])
    dataset.set_name(name)
    return dataset


def _add_task_stage(dataset: Any, function: Callable[[Any], Any], item_count: int) -> Any:
    import ray.data

    def run_task(batch: pa.Table) -> pa.Table:
        return _apply_to_row(function, batch)

    run_task.__name__ = (function.func if isinstance(function, partial) else function).__name__  # the stage's name
    # A local session declares more CPUs than the machine has.
    max_tasks = min(count_physical_cores(), item_count) if is_local_session() else None
    return dataset.map_batches(run_task, compute=ray.data.TaskPoolStrategy(size=max_tasks), **_BATCH_OPTIONS)


def _apply_to_row(function: Callable[[Any], Any], batch: pa.Table) -> pa.Table:
    item = _deserialize_row(batch)
    if isinstance(item, GevlmError):  # from the previous stage
        return batch
    try:
        return _serialize_row(function(item))
    except GevlmError as error:  # a subclass may not be picklable
        return _serialize_row(GevlmError(error.message, field=error.field, hint=error.hint))
    except OSError as error:
        return _serialize_row(GevlmError(str(error)))


def _iterate_results(dataset: Any) -> Iterator[Any]:
    for batch in dataset.iter_batches(**_BATCH_OPTIONS, prefetch_batches=0):
        result = _deserialize_row(batch)
        if isinstance(result, GevlmError):
            raise result
        yield result


def _serialize_row(item: object) -> pa.Table:
    return pa.table({"item": pa.array([pickle.dumps(item)], pa.large_binary())})


def _deserialize_row(batch: pa.Table) -> Any:
    return pickle.loads(batch["item"][0].as_buffer())
