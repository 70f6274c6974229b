"""ScanQA (Azuma et al., 2022)."""

from pathlib import Path

from gevlm.data.example import Example, ExampleRow, parse_text_column, parse_text_list_column, require_unique_keys
from gevlm.io.table_rows import TableRow
from gevlm.io.tabular import read_rows
from gevlm.readers.datasets.spec import DatasetSpec


def read_scanqa(path: Path) -> list[ExampleRow]:
    rows = read_rows(path, ("scene_id", "question_id", "question"))
    return require_unique_keys(ExampleRow(row, _parse_example(row)) for row in rows)


def _parse_example(row: TableRow) -> Example:
    return Example(
        key=row.get_text("question_id"),
        scene_id=row.get_text("scene_id"),
        text=parse_text_column(row, "question"),
        task="answer",
        targets=parse_text_list_column(row, "object_ids"),
        answers=parse_text_list_column(row, "answers"),
    )


SCANQA_SPEC = DatasetSpec(name="scanqa", read_examples=read_scanqa)
