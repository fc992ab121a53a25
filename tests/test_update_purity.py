"""The `compute_*` calls of `train` change no state."""

import pickle
from types import FunctionType, MethodType

import numpy as np
import pytest
import torch as th
from torch import nn

from sb3_polyak import PolicyGradient, TwinPolyakPG
from tests.cases import CASES
from tests.tasks import Game, Signs, make_envs, make_pointing_task, make_signs_model

MODELS = {
    "Discrete": make_signs_model,
    "Box": lambda: make_signs_model(task=make_pointing_task()),
    "gSDE": lambda: make_signs_model(task=make_pointing_task(), use_sde=True),
    "masks": lambda: TwinPolyakPG("MlpPolicy", make_envs(Game, 4), seed=0),
    "extractor": lambda: make_signs_model(**CASES["extractor"][1]),
    "image": lambda: make_signs_model(task=CASES["image"][0], **CASES["image"][1]),
    "paper": lambda: TwinPolyakPG.paper("MlpPolicy", make_envs(Signs, 4), n_episodes=10, seed=0),
    "Adam": lambda: PolicyGradient(
        "MlpPolicy", make_envs(Signs, 4), step_rule="adam", learning_rate=0.01, estimator="gpomdp", n_steps=50, seed=0
    ),
}


def take_snapshot(value, path, visited):
    """Yield the path and the contents of everything that is reachable from `value` through the package's objects."""
    if isinstance(value, (th.Tensor, np.ndarray)):
        yield path, np.asarray(value.numpy(force=True) if isinstance(value, th.Tensor) else value).tobytes()
    elif isinstance(value, (int, float, str, np.generic, np.random.Generator)):
        yield path, pickle.dumps(value)
    elif id(value) not in visited and not isinstance(value, (FunctionType, MethodType, type)):
        visited[id(value)] = value
        if isinstance(value, nn.Module):
            children = value.state_dict().items()
        elif isinstance(value, (list, tuple)):
            children = enumerate(value)
        elif isinstance(value, dict):
            children = (
                (key if isinstance(key, str) else index, child) for index, (key, child) in enumerate(value.items())
            )
        else:
            children = vars(value).items() if type(value).__module__.startswith("sb3_polyak") else ()
        for key, child in children:
            yield from take_snapshot(child, f"{path}.{key}", visited)


@pytest.mark.parametrize("name", MODELS)
def test_compute_methods_change_no_state(name, monkeypatch):
    model, checked = MODELS[name]().learn(520), set()
    learner = model._learner

    def get_state():
        return dict(take_snapshot([learner, th.get_rng_state(), np.random.get_state()], "", {}))

    def add_check(owner, method_name):
        method = getattr(owner, method_name)

        def call_and_check(*args, **kwargs):
            before = get_state()
            result = method(*args, **kwargs)
            after = get_state()
            assert {".0.twins._rng", ".0.twins.policy.action_net.weight"} <= before.keys()
            assert [path for path in before | after if before.get(path) != after.get(path)] == []
            checked.add(method_name)
            return result

        monkeypatch.setattr(owner, method_name, call_and_check)

    add_check(learner.estimator, "compute_scores")
    add_check(learner.estimator, "compute_gradient")
    add_check(learner.optimizer, "compute_direction")
    model.learn(520, reset_num_timesteps=False)
    assert checked == {"compute_scores", "compute_gradient", "compute_direction"}
