"""Grounding a JSON Lines file of queries. An invalid line becomes an error in the output, and the rest still run."""

import json
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from gevlm.data.queries import Answer, Query
from gevlm.data.scene import Scene
from gevlm.errors import InputError
from gevlm.inference.failure_isolation import run_isolating_failures
from gevlm.io.table_rows import describe_unread_columns, normalize_column_name
from gevlm.io.text_files import read_text

if TYPE_CHECKING:
    from gevlm.inference.grounder import Grounder

type QueryLines = dict[int, Query | InputError]  # by line number, from 1


def read_queries(path: Path) -> tuple[QueryLines, list[str]]:
    """Return the query or the error of each non-blank line, and notes that name any unknown keys."""
    lines: QueryLines = {}
    seen_keys: dict[str, None] = {}  # an ordered set
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            fields = json.loads(line)
            lines[line_number] = Query.parse(fields)
            seen_keys |= dict.fromkeys(fields)
        except InputError as error:
            lines[line_number] = _copy_with_location(error, path, line_number)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "too large")
            lines[line_number] = InputError(f"{path}, row {line_number}: not valid JSON ({cause})")
    if not lines:
        raise InputError(f"{path}: there are no queries")
    unknown_keys = (key for key in seen_keys if normalize_column_name(key) not in Query.model_fields)
    return lines, describe_unread_columns(str(path), unknown_keys, "keys")


def answer_queries(
    grounder: Grounder, lines: QueryLines, get_scene: Callable[[str | None], Scene], top: int, source: Path
) -> list[Answer | InputError]:
    """Ground the queries, batched by scene, and return the results in the order of `lines`.

    Args:
        grounder: The model.
        lines: The result of `read_queries`.
        get_scene: Returns the scene for a query's `scene_id`, or raises `InputError`.
        top: The number of candidates in each answer.
        source: The file that `lines` came from, for error messages.
    """
    results: dict[int, Answer | InputError] = {}
    queries_by_scene: dict[str | None, dict[int, Query]] = defaultdict(dict)
    for line_number, line in lines.items():
        if isinstance(line, InputError):
            results[line_number] = line
        else:
            queries_by_scene[line.scene_id][line_number] = line
    for scene_id, queries in queries_by_scene.items():
        scene_results: list[Answer | InputError]
        try:
            ground_batch = partial(grounder.ground_many, get_scene(scene_id), top=top)
        except InputError as error:
            scene_results = [error] * len(queries)
        else:
            scene_results = run_isolating_failures(ground_batch, list(queries.values()), InputError)
        for line_number, result in zip(queries, scene_results, strict=True):
            results[line_number] = (
                _copy_with_location(result, source, line_number) if isinstance(result, InputError) else result
            )
    return [results[line_number] for line_number in lines]


def serialize_json_lines(results: list[Answer | InputError]) -> bytes:
    """Write one JSON object per result: the answer, or `{"error": message}`."""
    lines = (
        json.dumps({"error": str(result)}) if isinstance(result, InputError) else result.model_dump_json()
        for result in results
    )
    return "".join(f"{line}\n" for line in lines).encode()


def _copy_with_location(error: InputError, path: Path, line_number: int) -> InputError:
    """`add_context` modifies its error, and several lines can share one."""
    located = InputError(error.message, field=error.field, hint=error.hint)
    located.add_context(f"{path}, row {line_number}")
    return located
