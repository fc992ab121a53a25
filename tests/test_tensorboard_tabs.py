"""The HParams tab, as TensorBoard's own backend builds it."""

import inspect
from types import SimpleNamespace

import pytest
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import HParam
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.hparams import backend_context, metadata

from sb3_polyak import TwinPolyakPG

pytestmark = pytest.mark.filterwarnings("ignore:No update took place")


class HParamCallback(BaseCallback):
    """As in SB3's guide to TensorBoard."""

    def _on_training_start(self):
        record = HParam({"custom": 7}, {"my/metric": 0.0})
        self.logger.record("hparams", record, exclude=("stdout", "log", "json", "csv"))

    def _on_step(self):
        return True


def run_training(directory, callback=None):
    TwinPolyakPG("MlpPolicy", "CartPole-v1", c=0.125, seed=0, tensorboard_log=directory).learn(
        60, callback
    ).logger.close()


def read_hparams_tab(directory):
    """Return the columns of hyperparameters, those of metrics, and each run's hyperparameters."""
    events = EventMultiplexer().AddRunsFromDirectory(str(directory))
    events.Reload()
    backend = backend_context.Context(SimpleNamespace(data_provider=MultiplexerDataProvider(events, str(directory))))
    runs = dict(sorted(backend.hparams_metadata(RequestContext(), "").items()))
    # Early releases of TensorBoard take the runs alone
    is_early = "include_metrics" not in inspect.signature(backend.experiment_from_metadata).parameters
    experiment = backend.experiment_from_metadata(RequestContext(), "", *([runs] if is_early else [True, runs, None]))
    starts = [
        metadata.parse_session_start_info_plugin_data(tags[metadata.SESSION_START_INFO_TAG]) for tags in runs.values()
    ]
    columns = {info.name for info in experiment.hparam_infos}
    return columns, {info.name.tag for info in experiment.metric_infos}, [start.hparams for start in starts]


def test_hparams_tab_has_the_model_arguments_by_default(tmp_path):
    run_training(tmp_path)
    columns, metrics, (run,) = read_hparams_tab(tmp_path)
    assert {"algorithm", "n_envs", "c", "max_step_size"} <= columns
    assert "rollout/ep_rew_mean" in metrics
    assert run["c"].number_value == 0.125


@pytest.mark.parametrize("after_a_plain_run", [False, True])
def test_user_hparams_record_takes_precedence(tmp_path, after_a_plain_run):
    if after_a_plain_run:
        run_training(tmp_path)
    run_training(tmp_path, HParamCallback())
    columns, metrics, runs = read_hparams_tab(tmp_path)
    assert (columns, metrics) == ({"custom"}, {"my/metric"})
    assert runs[-1]["custom"].number_value == 7
