import pytest
import torch
from safetensors.torch import load_file, save_file

from gevlm import InputError
from gevlm.io.filesystem import Directory
from gevlm.train.checkpoint import Checkpoint, load_latest_checkpoint, write_checkpoint, write_run_checkpoints
from gevlm.train.history import serialize_history_csv
from gevlm.train.state import StepRecord, TrainState


def build_checkpoint(step):
    history = [
        StepRecord(step=index + 1, loss=2.0, dace_loss=1.0, accuracy=0.25, query_count=90, seconds=0.5)
        for index in range(step)
    ]
    return Checkpoint(
        state=TrainState(planned_steps=9, history=history, validation_accuracies={step: 0.75}),
        weights={"a.b": torch.tensor([float(step)])},
        optimizer_state={"muon": {"a.b": torch.ones(1)}},
    )


def test_old_checkpoints_are_pruned_and_a_corrupt_one_is_skipped(tmp_path):
    directory = Directory.from_location(tmp_path)
    for step in (1, 2, 3):
        write_checkpoint(directory, build_checkpoint(step))
    older_file, newer_file = sorted(tmp_path.iterdir())
    newer_file.write_bytes(newer_file.read_bytes()[:-3])
    assert older_file.name == "step-00000002.safetensors"
    assert load_latest_checkpoint(directory) == build_checkpoint(2)


def test_corrupt_later_checkpoints_do_not_displace_a_new_one(tmp_path, capsys):
    directory = Directory.from_location(tmp_path)
    for step in (7, 8):
        (tmp_path / f"step-{step:08d}.safetensors").write_bytes(b"truncated")
    assert load_latest_checkpoint(directory) is None
    assert capsys.readouterr().err.count("corrupt checkpoint") == 2
    write_checkpoint(directory, build_checkpoint(1))
    assert load_latest_checkpoint(directory) == build_checkpoint(1)


def test_previous_best_checkpoint_is_kept_until_the_regular_one_is_written(tmp_path):
    def list_best_steps():
        return sorted(int(path.stem[-8:]) for path in (tmp_path / "best-checkpoint").iterdir())

    directory, blocked_path = Directory.from_location(tmp_path), tmp_path / "checkpoints/step-00000002.safetensors"
    write_run_checkpoints(directory, build_checkpoint(1))
    blocked_path.mkdir()
    with pytest.raises(IsADirectoryError):
        write_run_checkpoints(directory, build_checkpoint(2))
    assert list_best_steps() == [1, 2]

    blocked_path.rmdir()
    worse_checkpoint = build_checkpoint(2)
    worse_checkpoint.state.validation_accuracies = {1: 0.75, 2: 0.5}
    write_run_checkpoints(directory, worse_checkpoint)
    assert list_best_steps() == [1]


def test_stored_names_and_column_order(tmp_path):
    checkpoint = build_checkpoint(1)
    write_checkpoint(Directory.from_location(tmp_path), checkpoint)
    assert {key: tensor.tolist() for key, tensor in load_file(tmp_path / "step-00000001.safetensors").items()} == {
        "format_version": 7,
        "planned_steps": 9,
        "history": [[1, 2, 1, 0.25, 90, 0.5]],
        "validations": [[1, 0.75]],
        "weights/a.b": [1],
        "muon/a.b": [1],
    }
    assert serialize_history_csv(checkpoint.state.history).split() == [
        b"step,loss,answer_loss,accuracy,questions,seconds",
        b"1,2.0,1.0,0.25,90,0.5",
    ]


@pytest.mark.parametrize(("key", "message"), [("sgd/a.b", "unknown tensor sgd/a.b"), ("format_version", "format 99")])
def test_unknown_tensor_or_version_is_rejected(tmp_path, key, message):
    directory, path = Directory.from_location(tmp_path), tmp_path / "step-00000001.safetensors"
    write_checkpoint(directory, build_checkpoint(1))
    save_file({name: tensor.clone() for name, tensor in load_file(path).items()} | {key: torch.tensor(99)}, path)
    with pytest.raises(InputError, match=message):
        load_latest_checkpoint(directory)
