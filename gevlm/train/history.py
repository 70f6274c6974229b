"""Serialization of the step history as table rows, CSV and a plot."""

import csv
import io
from collections.abc import Sequence

import numpy as np

from gevlm.train.state import StepRecord, TrainState

# The stored format: the header of history.csv, and the column order of a checkpoint's `history` tensor.
# The columns are `StepRecord`'s fields in order: "answer_loss" is `dace_loss`, and "questions" is `query_count`.
HISTORY_COLUMNS = ("step", "loss", "answer_loss", "accuracy", "questions", "seconds")
_MAX_PLOT_POINTS = 120


def serialize_step_record(record: StepRecord) -> list[float]:
    """Return the values of `HISTORY_COLUMNS`."""
    return [record.step, record.loss, record.dace_loss, record.accuracy, record.query_count, record.seconds]


def deserialize_step_record(row: Sequence[float]) -> StepRecord:
    step, loss, dace_loss, accuracy, query_count, seconds = row
    return StepRecord(
        step=int(step),
        loss=loss,
        dace_loss=dace_loss,
        accuracy=accuracy,
        query_count=int(query_count),
        seconds=seconds,
    )


def serialize_history_csv(history: Sequence[StepRecord]) -> bytes:
    buffer = io.StringIO()
    csv.writer(buffer).writerows([HISTORY_COLUMNS, *map(serialize_step_record, history)])
    return buffer.getvalue().encode()


def render_curves_png(state: TrainState) -> bytes:
    """Plot loss, accuracy and throughput, averaged over at most `_MAX_PLOT_POINTS` intervals of steps."""
    from matplotlib.figure import Figure  # workers import this module, and never plot

    rows = np.array(list(map(serialize_step_record, state.history)))
    means = np.array([interval.mean(0) for interval in np.array_split(rows, min(state.step, _MAX_PLOT_POINTS))])
    steps, losses, dace_losses, accuracies, query_counts, seconds = means.T

    figure = Figure(figsize=(12, 3.6), layout="constrained")
    loss_axes, accuracy_axes, throughput_axes = figure.subplots(1, 3)
    loss_axes.plot(steps, losses, label="total")
    loss_axes.plot(steps, dace_losses, label="DACE")
    loss_axes.legend()
    accuracy_axes.plot(steps, 100 * accuracies, label="training")
    if state.validation_accuracies:
        percentages = [100 * accuracy for accuracy in state.validation_accuracies.values()]
        accuracy_axes.plot(list(state.validation_accuracies), percentages, "o-", label="validation")
    accuracy_axes.legend()
    throughput_axes.plot(steps, query_counts / seconds)
    for axes, title in zip(figure.axes, ("Training loss", "Accuracy (%)", "Examples per second"), strict=True):
        axes.set(title=title, xlabel="step", ylim=(0, 1.05 * axes.get_ylim()[1]))
        axes.grid(alpha=0.3)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()
