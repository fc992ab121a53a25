import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_polyak.data.step_table import StepTable, TransitionView
from sb3_polyak.networks.action_heads import CategoricalHead
from sb3_polyak.observations import ObservationFormat


def record_steps(table, n_steps):
    """Each observation is the time. Every step truncates the episode, with the terminal observation `-time`."""
    for _ in range(n_steps):
        table.reserve(1)
        table.present["masks"] = np.arange(2) == table.time % 2
        observation = np.array([table.time + 1], np.float32)
        table.record(1, table.time, np.ones(1, bool), {0: -observation}, observation)


@pytest.fixture
def table():
    table = StepTable(ObservationFormat(spaces.Box(-9, 9, ())), CategoricalHead([2], th.device("cpu")))
    table.restart(np.zeros(1, np.float32), has_masks=True)
    record_steps(table, 4)
    return table


def test_drop_before_keeps_the_later_rows_and_their_terminal_observations(table):
    table.drop_before(2)
    transitions = table.get_transitions()
    assert transitions.observations.tolist() == [2, 3]
    assert transitions.next_observations.tolist() == [-3, -4]
    assert transitions.masks.tolist() == [[True, False], [False, True]]
    assert transitions.next_masks[0].tolist() == [False, True]
    assert len(table.terminal_observations) == 2


def test_state_dict_is_unchanged_by_later_steps(table):
    table.reserve(2)
    state = table.state_dict()
    record_steps(table, 2)
    table.drop_before(5)
    table.load_state_dict(state)
    assert table.get_transitions().next_observations.tolist() == [-1, -2, -3, -4]
    assert table.present["observations"].tolist() == [4]


def test_exploratory_steps_have_an_infinite_log_prob(table):
    table.data["is_exploratory"][1] = True
    assert table.get_transitions(np.full(4, -0.5)).log_probs.tolist() == [-0.5, np.inf, -0.5, -0.5]


def test_transition_view_is_read_only(table):
    with pytest.raises(ValueError, match="read-only"):
        TransitionView(table.data[:4, 0]).rewards[0] = 1
