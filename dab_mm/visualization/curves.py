"""The plot of a training run."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

Curve = Sequence[tuple[int, float]]


def plot_training(losses: Curve, scores: Curve, score_name: str, path: Path) -> None:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    left.plot([step for step, _ in losses], [loss for _, loss in losses])
    right.plot([step for step, _ in scores], [100 * score for _, score in scores], "o-")
    for axes, title in ((left, "Training loss"), (right, f"Validation {score_name}, in %")):
        axes.set(title=title, xlabel="Step")
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=120)
