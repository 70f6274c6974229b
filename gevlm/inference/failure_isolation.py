"""Running a batch so that one failing item does not fail the others. Does not import torch."""

from collections.abc import Callable, Sequence


def run_isolating_failures[Item, Result, Error: Exception](
    run_batch: Callable[[list[Item]], Sequence[Result]], items: Sequence[Item], error_type: type[Error]
) -> list[Result | Error]:
    """Return the result of each of `items`, or the error that it raises when run alone.

    A batch that raises `error_type` is bisected and retried. Other exceptions propagate.
    """
    try:
        return list(run_batch(list(items)))
    except error_type as error:
        if len(items) <= 1:
            return [error] * len(items)
    even, odd = (run_isolating_failures(run_batch, items[start::2], error_type) for start in (0, 1))
    return [(odd if index % 2 else even)[index // 2] for index in range(len(items))]
