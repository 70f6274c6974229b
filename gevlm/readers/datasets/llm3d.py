"""3D-LLM's model-written questions (Hong et al., 2023), as published by LL3DA: with chat role markers and no ids."""

import re
from pathlib import Path

from gevlm.data.example import Example, ExampleRow, parse_text_column, parse_text_list_column
from gevlm.data.situation import split_situation
from gevlm.io.table_rows import TableRow
from gevlm.io.tabular import read_rows
from gevlm.readers.datasets.spec import DatasetSpec

_ROLE_MARKER = re.compile(r"### (human|assistant):")


def read_3dllm(path: Path) -> list[ExampleRow]:
    rows = read_rows(path, ("scene_id", "question", "answers"))
    return [ExampleRow(row, _parse_example(row, key=f"{path.stem}-{row.row_number}")) for row in rows]


def _parse_example(row: TableRow, key: str) -> Example:
    situation, question = split_situation(_ROLE_MARKER.sub("", parse_text_column(row, "question")).strip())
    return Example(
        key=key,
        scene_id=row.get_text("scene_id"),
        text=question,
        task="answer",
        answers=tuple(answer.rstrip(",") for answer in parse_text_list_column(row, "answers")),
        situations=(situation,) if situation else (),
    )


LLM3D_SPEC = DatasetSpec(name="3dllm", read_examples=read_3dllm)
