"""Multi3DRefer (Zhang, Gong and Chang, 2023), whose descriptions have zero, one or several targets."""

from pathlib import Path

from gevlm.data.example import Example, ExampleRow, parse_text_column, parse_text_list_column, require_unique_keys
from gevlm.io.table_rows import TableRow
from gevlm.io.tabular import read_rows
from gevlm.readers.datasets.spec import DatasetSpec

# Zero, single or multiple targets, without or with distractors.
EVAL_TYPES = ("zt_wo_d", "zt_w_d", "st_wo_d", "st_w_d", "mt")


def read_multi3drefer(path: Path) -> list[ExampleRow]:
    rows = read_rows(path, ("scene_id", "ann_id", "description", "object_ids", "eval_type"))
    return require_unique_keys(ExampleRow(row, _parse_example(row)) for row in rows)


def _parse_example(row: TableRow) -> Example:
    scene_id, eval_type = row.get_text("scene_id"), row.get_text("eval_type")
    target_ids = parse_text_list_column(row, "object_ids")
    if eval_type not in EVAL_TYPES or eval_type.startswith("zt") == bool(target_ids):
        raise row.make_error(f"eval_type {eval_type!r} is not one of {', '.join(EVAL_TYPES)} that fits its object_ids")
    return Example(
        key=f"{scene_id}-{row.get_id('ann_id')}",
        scene_id=scene_id,
        text=parse_text_column(row, "description"),
        subsets=(eval_type,),
        task="find",
        targets=target_ids,
    )


MULTI3DREFER_SPEC = DatasetSpec(name="multi3drefer", read_examples=read_multi3drefer, subset_names=EVAL_TYPES)
