"""`CriticTrainer.update` meets the requirements of a CUDA graph. The checks run on the CPU."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sb3_polyak import TwinPolyakPG
from tests.cases import CASES
from tests.goal_tasks import RandomGoalBits
from tests.tasks import Signs, make_envs, make_pointing_task, make_signs_model

# `lift_fresh` wraps a tensor that is built from host data
HOST_OPERATORS = {"_local_scalar_dense", "lift_fresh", "lift_fresh_copy", "nonzero", "masked_select", "masked_scatter"}
HOST_TAGS = {th.Tag.data_dependent_output, th.Tag.dynamic_output_shape}
INDEXING_OPERATORS = {"index", "index_put", "index_put_", "_index_put_impl_"}


class RejectHostOperators(TorchDispatchMode):
    """Fails on an operator that would synchronize with the host, and records all others with their shapes."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if name in INDEXING_OPERATORS:
            assert all(index is None or index.dtype == th.int64 for index in args[1]), f"{name} with a boolean mask"
        else:
            assert name not in HOST_OPERATORS and HOST_TAGS.isdisjoint(operator.tags), f"{name} synchronizes"
        leaves = tree_leaves((args, kwargs))
        # A graph also fixes the Python scalars of each call
        self.calls.append((name, [leaf.shape if isinstance(leaf, th.Tensor) else leaf for leaf in leaves]))
        return operator(*args, **kwargs or {})


class RejectHostConversions(TorchFunctionMode):
    """On the CPU these methods read a tensor's memory without any operator."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in {"tolist", "numpy", "cpu", "__array__"}, f"{function.__name__} synchronizes"
        return function(*args, **kwargs or {})


class MaskedMultiDiscrete(Signs):
    def __init__(self):
        super().__init__(action_space=spaces.MultiDiscrete([4, 2]), get_reward=lambda action, sign: action[0] == sign)

    def action_masks(self):
        return np.arange(6) != (self.sign + 1) % 3


MODELS = {
    "Box": lambda: make_signs_model(task=make_pointing_task()),
    "Discrete": make_signs_model,
    "masked MultiDiscrete": lambda: TwinPolyakPG("MlpPolicy", make_envs(MaskedMultiDiscrete, 4), seed=0),
    "Dict": lambda: make_signs_model(task=CASES["Dict"][0], **CASES["Dict"][1]),
    "goals": lambda: TwinPolyakPG("MultiInputPolicy", make_envs(RandomGoalBits, 4), seed=0),
}


@pytest.mark.parametrize("name", MODELS)
def test_update_has_fixed_shapes_and_never_synchronizes_with_the_host(name):
    model, traces = MODELS[name](), []
    for _ in range(2):
        # The second call finds more transitions and other statistics, in a buffer of the same capacity
        trainer = model.learn(256, reset_num_timesteps=False)._learner.estimator.trainer
        assert trainer.is_capturable
        before = trainer.critic.online_weights.clone()
        with RejectHostConversions(), RejectHostOperators() as mode:
            trainer.update()
        assert not th.equal(trainer.critic.online_weights, before)
        traces.append(mode.calls)
    assert traces[0] == traces[1]


@pytest.mark.parametrize(
    "operation",
    [
        th.Tensor.item,
        th.Tensor.tolist,
        th.Tensor.nonzero,
        th.unique,
        bool,
        lambda x: x[x > 0],
        lambda x: x + th.tensor([1.0]),
    ],
)
def test_modes_detect_synchronization(operation):
    tensor = th.ones(1)
    with (
        pytest.raises(AssertionError, match=r"synchronizes|boolean mask"),
        RejectHostConversions(),
        RejectHostOperators(),
    ):
        operation(tensor)
