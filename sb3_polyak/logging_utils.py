"""TensorBoard's HParams and Custom Scalars tabs."""

from collections.abc import Mapping
from typing import Any

from stable_baselines3.common.logger import HParam, Logger, TensorBoardOutputFormat
from torch.utils.tensorboard.summary import hparams


def write_run_description(
    logger: Logger, algorithm: str, hyperparameters: Mapping[str, Any], charts: Mapping[str, list[str]]
) -> None:
    """
    Fill both tabs, if the logger writes to TensorBoard.

    TensorBoard shows only the first hyperparameters of a run. So call this after the callbacks' ``on_training_start``:
    it defers to an ``HParam`` that they have recorded.

    :param charts: By title, the tags to draw together
    """
    writers = [output.writer for output in logger.output_formats if isinstance(output, TensorBoardOutputFormat)]
    values = {name: value if isinstance(value, (int, float)) else str(value) for name, value in hyperparameters.items()}
    layout = {title: ["Multiline", [f"^{tag}$" for tag in tags]] for title, tags in charts.items()}
    has_user_hparams = any(isinstance(value, HParam) for value in logger.name_to_value.values())
    for writer in writers:
        writer.add_custom_scalars({algorithm: layout})
        if writer.file_writer is not None and not has_user_hparams:
            # The first summary is left out: it would fix the columns for all runs in the directory
            for summary in hparams({"algorithm": algorithm, **values}, {})[1:]:
                writer.file_writer.add_summary(summary)
        writer.flush()
