"""Executors that run inference on batches of whole scenes, in this process or on a Ray actor pool.

A batch is never split, so both give the same predictions.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from gevlm.data.scene import Scene
from gevlm.distributed.actor_pool import PoolOptions, get_model_pool_options, map_with_actors
from gevlm.distributed.shared_storage import validate_shared_model

if TYPE_CHECKING:
    from gevlm.inference.grounder import Grounder

type InferenceFunction[Input, Output] = Callable[[Grounder, list[Scene], list[Input]], Sequence[Output]]


@dataclass(frozen=True, kw_only=True)
class InputBatch[Input]:
    index: int
    scenes: list[Scene]  # one per input
    inputs: list[Input]


@dataclass(frozen=True, kw_only=True)
class OutputBatch[Output]:
    batch_index: int
    outputs: Sequence[Output]  # one per input of the batch


class InferenceExecutor(Protocol):
    def run_batches[Input, Output](
        self, infer: InferenceFunction[Input, Output], batches: Sequence[InputBatch[Input]]
    ) -> Iterator[OutputBatch[Output]]:
        """Yield the outputs of `infer` for each of `batches`, in any order."""


class LocalExecutor:
    def __init__(self, grounder: Grounder) -> None:
        self._grounder = grounder

    def run_batches[Input, Output](
        self, infer: InferenceFunction[Input, Output], batches: Sequence[InputBatch[Input]]
    ) -> Iterator[OutputBatch[Output]]:
        return (_run_batch(self._grounder, infer, batch) for batch in batches)


class RayExecutor:
    """Loads the model in `worker_count` actors, or with None in as many as fit. Requires an open Ray session."""

    def __init__(self, model_location: str, worker_count: int | None) -> None:
        self._model_location, self._worker_count = model_location, worker_count
        # Cached, since most conditions have the same scenes and acquiring nodes can take a minute.
        self._pool_options_by_batch_count: dict[int, PoolOptions] = {}

    def run_batches[Input, Output](
        self, infer: InferenceFunction[Input, Output], batches: Sequence[InputBatch[Input]]
    ) -> Iterator[OutputBatch[Output]]:
        if not batches:
            return iter(())
        pool_options = self._get_pool_options(len(batches))
        worker_arguments = (self._model_location, infer)
        return map_with_actors(InferenceWorker, worker_arguments, batches, name="evaluate", pool_options=pool_options)

    def _get_pool_options(self, batch_count: int) -> PoolOptions:
        if batch_count not in self._pool_options_by_batch_count:
            pool_options = get_model_pool_options(self._worker_count, batch_count)
            validate_shared_model(self._model_location, self._model_location)
            self._pool_options_by_batch_count[batch_count] = pool_options
        return self._pool_options_by_batch_count[batch_count]


class InferenceWorker:
    """The actor of `RayExecutor`."""

    def __init__(self, model_location: str, infer: InferenceFunction[Any, Any]) -> None:
        from gevlm.inference.grounder import Grounder  # imports torch

        self._grounder, self._infer = Grounder.load(model_location), infer

    def __call__(self, batch: InputBatch[Any]) -> OutputBatch[Any]:
        return _run_batch(self._grounder, self._infer, batch)


def _run_batch[Input, Output](
    grounder: Grounder, infer: InferenceFunction[Input, Output], batch: InputBatch[Input]
) -> OutputBatch[Output]:
    return OutputBatch(batch_index=batch.index, outputs=infer(grounder, batch.scenes, batch.inputs))
