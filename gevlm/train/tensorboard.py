"""TensorBoard logs. Each checkpoint adds one complete event file, which suits object storage and repeats no step."""

import tempfile
import time
from pathlib import Path

from tensorboardX import SummaryWriter

from gevlm.io.filesystem import Directory
from gevlm.train.state import TrainState


def write_event_file(directory: Directory, state: TrainState, after_step: int) -> None:
    """Write the metrics of the steps after `after_step`, replacing any earlier file for the same `after_step`."""
    records = state.history[after_step:]
    wall_time = time.time() - sum(record.seconds for record in records)
    with tempfile.TemporaryDirectory() as temporary_directory:
        with SummaryWriter(temporary_directory, max_queue=1000) as writer:
            for record in records:
                wall_time += record.seconds
                writer.add_scalar("train/loss", record.loss, record.step, wall_time)
                writer.add_scalar("train/answer_loss", record.dace_loss, record.step, wall_time)  # as in history.csv
                writer.add_scalar("train/accuracy", record.accuracy, record.step, wall_time)
                writer.add_scalar("train/examples_per_second", record.examples_per_second, record.step, wall_time)
            if state.step in state.validation_accuracies:
                writer.add_scalar("validation/accuracy", state.validation_accuracies[state.step], state.step, wall_time)
        (event_file,) = Path(temporary_directory).iterdir()
        directory.write(f"events.out.tfevents.{after_step:010d}.gevlm", event_file.read_bytes())
