"""Exported policies return the actions of `predict(deterministic=True)`."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from stable_baselines3 import PPO
from torch.utils._pytree import tree_leaves

from sb3_polyak import TwinPolyakPG
from sb3_polyak.export import GreedyPolicy, export_onnx, export_program
from tests.cases import CASES, OFFSET_OBSERVATIONS_TASK
from tests.tasks import EDGE_IMAGE_TASK, Game, Signs, make_pointing_task, make_signs_model, save_and_load
from tests.test_history import DICT_IMAGE_TASK, IMAGE_TASK
from tests.test_mixed_actions import ACTION_SPACES

EXPORT_CASES = {name: CASES[name] for name in ["start -1", "MultiDiscrete", "MultiBinary", "Dict", "extractor"]} | {
    "image": (EDGE_IMAGE_TASK, CASES["image"][1]),
    "clipped Box": (
        {**OFFSET_OBSERVATIONS_TASK, **make_pointing_task(3, 4), "get_reward": lambda action, sign: sign * action[0]},
        {},
    ),
    "squashed gSDE": (make_pointing_task(0, 10), {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
    "memory": ({}, {"memory": True}),
    "Dict with memory": (CASES["Dict"][0], CASES["Dict"][1] | {"memory": True}),
}
BATCH_SIZES = (1, 3, 7)


@pytest.fixture(scope="module", params=EXPORT_CASES)
def trained(request):
    """A trained model, and an environment that generates its observations."""
    task, settings = EXPORT_CASES[request.param]
    return make_signs_model(task=task, n_steps=25, max_kl=0.3, **settings).learn(800), Signs(**task)


def make_batch(env, batch_size, offset=0):
    """Return channels-first observations in the dtype of their space."""

    def stack(space, observations):
        if isinstance(space, spaces.Dict):
            return {key: stack(subspace, [item[key] for item in observations]) for key, subspace in space.items()}
        batch = np.array(observations, space.dtype)
        return batch.transpose(0, 3, 1, 2).copy() if batch.ndim == 4 and batch.shape[3] < batch.shape[1] else batch

    return stack(env.observation_space, [env.get_observation((index + offset) % 3) for index in range(batch_size)])


def convert_to_tensors(batch):
    return {key: th.as_tensor(value) for key, value in batch.items()} if isinstance(batch, dict) else th.tensor(batch)


def assert_matches_predict(model, env, run_export):
    """:param run_export: Maps the keyword arguments `observation` and `state` to a dict of arrays"""
    for batch_size in BATCH_SIZES:
        expected_state = None
        state = {"state": GreedyPolicy(model.policy).initial_state(batch_size).numpy()} if model.memory else {}
        for step in range(3):
            batch = make_batch(env, batch_size, step)
            starts = np.full(batch_size, step == 0)
            expected, expected_state = model.predict(batch, expected_state, starts, deterministic=True)
            outputs = run_export(observation=batch, **state)
            assert list(outputs) == (["action", "next_state"] if model.memory else ["action"])
            assert (outputs["action"].shape, outputs["action"].dtype) == (expected.shape, expected.dtype)
            assert outputs["action"] == pytest.approx(expected, abs=1e-3)
            if model.memory:
                assert outputs["next_state"] == pytest.approx(expected_state[0], rel=1e-4, abs=1e-4)
                state = {"state": outputs["next_state"]}
    assert len(np.unique(expected, axis=0)) > 1


def test_saved_program_matches_predict_for_any_batch_size(trained, tmp_path):
    model, env = trained
    th.export.save(export_program(model.policy), tmp_path / "policy.pt2")
    module = th.export.load(tmp_path / "policy.pt2").module()

    def run_program(**inputs):
        return {name: value.numpy() for name, value in module(*map(convert_to_tensors, inputs.values())).items()}

    assert_matches_predict(model, env, run_program)


def test_onnx_file_matches_predict_for_any_batch_size(trained, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, env = trained
    export_onnx(model.policy, tmp_path / "policy.onnx")
    # Loading from bytes fails if any weight is in an external file
    session = onnxruntime.InferenceSession((tmp_path / "policy.onnx").read_bytes())

    def run_session(observation, **inputs):
        if isinstance(observation, dict):
            inputs |= {f"observation.{key}": value for key, value in observation.items()}
        else:
            inputs["observation"] = observation
        return dict(zip([output.name for output in session.get_outputs()], session.run(None, inputs), strict=True))

    assert_matches_predict(model, env, run_session)


@pytest.mark.parametrize(
    ("space", "is_squashed"),
    [
        (spaces.Box(-3, 3, (2,), np.int8), False),
        (spaces.Box(-100, 100, (2,), np.int8), True),
        (spaces.Box(0, 2**64 - 1, (2,), np.uint64), False),
        (spaces.Box(np.array([2**53 + 1, -9]), np.array([2**60, 9]), dtype=np.int64), False),
        (spaces.Box(0, 1, (2,), np.bool_), False),
        (spaces.Box(-3, 3, (2,), np.float16), False),
        (spaces.Box(-3.1, 3.1, (2,), np.float64), False),
        (spaces.Discrete(5, start=-2, dtype=np.int8), False),
        (spaces.MultiDiscrete([100, 100], dtype=np.uint8), False),
        (spaces.MultiBinary(3), False),
    ],
    ids=str,
)
def test_exported_actions_have_the_values_and_dtype_of_predict(space, is_squashed, tmp_path):
    settings = {"use_sde": True, "policy_kwargs": {"squash_output": True}} if is_squashed else {}
    model = make_signs_model(task={"action_space": space}, **settings)
    # Large enough for some actions to be clipped, and small enough for others to be rounded
    th.nn.init.normal_(model.policy.action_net.weight, std=1.0)
    observations = np.random.default_rng(0).standard_normal((50, 3), np.float32)
    expected, _ = model.predict(observations, deterministic=True)
    assert expected.dtype == space.dtype and len(np.unique(expected, axis=0)) > 1

    def assert_equal(actions):
        assert actions.dtype == expected.dtype
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actions, expected, atol=max(1e-5, 2 * np.finfo(expected.dtype).eps))
        else:
            np.testing.assert_array_equal(actions, expected)

    assert_equal(GreedyPolicy(model.policy)(th.tensor(observations)).numpy())
    # The ONNX file is converted from the program of `export_program`
    export_onnx(model.policy, tmp_path / "policy.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "policy.onnx")
    assert_equal(*session.run(None, {"observation": observations}))


def test_actions_of_a_ppo_policy_are_not_cast():
    ppo = PPO("MlpPolicy", Signs(action_space=spaces.Box(-3, 3, (2,), np.int8)), seed=0)
    observations = np.eye(3, dtype=np.float32)
    actions = GreedyPolicy(ppo.policy)(th.tensor(observations)).numpy()
    np.testing.assert_array_equal(actions, ppo.predict(observations, deterministic=True)[0], strict=True)


def test_saved_policy_matches_predict(trained, tmp_path):
    model, env = trained
    model.policy.save(tmp_path / "policy.pt")
    loaded, inputs = type(model.policy).load(tmp_path / "policy.pt"), (make_batch(env, 3), None, np.ones(3, bool))
    actual, expected = (policy.predict(*inputs, deterministic=True)[0] for policy in (loaded, model.policy))
    assert np.array_equal(actual, expected)


def test_onnx_export_is_one_file_with_a_named_batch_axis(tmp_path):
    export_onnx(make_signs_model(memory=True).policy, tmp_path / "policy.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["policy.onnx"]
    graph = onnx.load(tmp_path / "policy.onnx").graph
    batch_axes = {
        value.name: [axis.dim_param for axis in value.type.tensor_type.shape.dim].index("batch_size")
        for value in (*graph.input, *graph.output)
    }
    assert batch_axes == {"observation": 0, "state": 1, "action": 0, "next_state": 1}


def test_export_does_not_change_the_policy_or_later_training(tmp_path):
    exported, reference = (
        make_signs_model(task=make_pointing_task(), use_sde=True, n_steps=25).learn(200) for _ in range(2)
    )
    policy = exported.policy
    policy.set_training_mode(True)
    # Both calls cache non-leaf tensors in the policy
    for model in (exported, reference):
        th.manual_seed(0)
        model.policy.reset_noise()
        model.policy.get_distribution(th.zeros(1, *policy.observation_space.shape))
    distribution, rng_state = policy.action_dist.distribution, th.get_rng_state()

    export_program(policy)
    export_onnx(policy, tmp_path / "policy.onnx")
    GreedyPolicy(policy).to("meta")

    assert all(module.training for module in policy.modules())
    assert all(parameter.requires_grad and parameter.is_cpu for parameter in policy.parameters())
    assert policy.action_dist.distribution is distribution
    assert th.equal(th.get_rng_state(), rng_state)
    weights = [
        model.learn(200, reset_num_timesteps=False).policy.parameters_to_vector() for model in (exported, reference)
    ]
    assert np.array_equal(*weights)


def test_saved_program_runs_without_sb3(tmp_path):
    th.export.save(export_program(make_signs_model().policy), tmp_path / "policy.pt2")
    program = (
        "import sys; sys.modules.update(sb3_polyak=None, stable_baselines3=None); import torch;"
        "print(len(torch.export.load('policy.pt2').module()(torch.zeros(5, 3))['action']))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True).strip() == "5"


def test_missing_onnx_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[onnx\]"'):
        export_onnx(make_signs_model().policy, tmp_path / "policy.onnx")


def test_ppo_loads_the_policy_weights():
    model, ppo = (
        make_signs_model(task=OFFSET_OBSERVATIONS_TASK).learn(5000),
        PPO("MlpPolicy", Signs(**OFFSET_OBSERVATIONS_TASK)),
    )
    ppo.policy.load_state_dict(model.policy.state_dict())
    assert [
        ppo.predict(OFFSET_OBSERVATIONS_TASK["get_observation"](sign), deterministic=True)[0] for sign in range(3)
    ] == [0, 1, 2]


def run_each_export(model, path, observations, **inputs):
    """Return the outputs of `GreedyPolicy`, the saved program and the ONNX file, each as a flat list of arrays."""
    use_masking, tensors = "action_masks" in inputs, {name: th.tensor(value) for name, value in inputs.items()}
    args = [th.tensor(observations), *([tensors.pop("state")] if model.memory else [])]
    th.export.save(export_program(model.policy, use_masking), path / "policy.pt2")
    modules = GreedyPolicy(model.policy), th.export.load(path / "policy.pt2").module()
    results = [[tensor.numpy() for tensor in tree_leaves(module(*args, **tensors))] for module in modules]
    export_onnx(model.policy, path / "policy.onnx", use_masking)
    session = pytest.importorskip("onnxruntime").InferenceSession(path / "policy.onnx")
    return [*results, session.run(None, {"observation": observations, **inputs})]


@pytest.mark.parametrize(
    ("space", "n_logits", "memory"),
    [
        pytest.param(spaces.Discrete(4, start=-1), 4, False, marks=pytest.mark.slow),
        pytest.param(spaces.MultiBinary(2), 4, False, marks=pytest.mark.slow),
        (ACTION_SPACES["nested"], 17, True),
        pytest.param(ACTION_SPACES["discrete"], 0, False, marks=pytest.mark.slow),
    ],
    ids=["Discrete", "MultiBinary", "nested with memory", "nested without masks"],
)
def test_exports_with_masks_or_nested_actions_match_predict(space, n_logits, memory, tmp_path):
    model, rng = make_signs_model(task={"action_space": space}, memory=memory), np.random.default_rng(0)
    th.nn.init.normal_(model.policy.action_net.weight, std=1.0)
    observations = rng.standard_normal((30, 3), np.float32)
    masks = {"action_masks": rng.random((30, n_logits)) < 0.6} if n_logits else {}
    state = model.predict(-observations)[1]
    actions, next_state = model.predict(observations, state, deterministic=True, **masks)
    expected = [*tree_leaves(concatenate(space, actions, create_empty_array(space, 30))), *(next_state or ())]
    unmasked = model.predict(observations, state, deterministic=True)[0]
    assert (str(unmasked) != str(actions)) == bool(masks)
    for outputs in run_each_export(model, tmp_path, observations, **({"state": state[0]} if memory else {}), **masks):
        for actual, expected_array in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(actual, expected_array, atol=1e-4, strict=True)
    if memory:
        names = [output.name for output in onnx.load(tmp_path / "policy.onnx").graph.output]
        assert names == ["action.arm.0", "action.arm.1", "action.count", "action.gears", "action.lights", "next_state"]


@pytest.mark.slow
@pytest.mark.parametrize("is_dict", [False, True])
def test_exports_stack_the_frames_of_an_image(is_dict, tmp_path):
    policy, task = ("MultiInputPolicy", DICT_IMAGE_TASK) if is_dict else ("CnnPolicy", IMAGE_TASK)
    model = make_signs_model(policy=policy, task=task | make_pointing_task(-9, 9), memory=True)
    th.nn.init.normal_(model.policy.action_net.weight, std=0.1)
    module = export_program(model.policy).module()
    export_onnx(model.policy, tmp_path / "policy.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "policy.onnx")

    def run_program(**inputs):
        return {name: value.numpy() for name, value in module(*map(convert_to_tensors, inputs.values())).items()}

    def run_session(observation, state):
        inputs = {"observation.image": observation["image"]} if is_dict else {"observation": observation}
        return dict(zip(["action", "next_state"], session.run(None, inputs | {"state": state}), strict=True))

    for run_export in (run_program, run_session):
        assert_matches_predict(model, Signs(**task), run_export)


def test_export_of_a_model_that_was_trained_with_masks_warns_unless_it_takes_them():
    policy = save_and_load(TwinPolyakPG("MlpPolicy", Game()).learn(300)).policy
    with pytest.warns(UserWarning, match="use_masking=True"):
        export_program(policy)
    actions = GreedyPolicy(policy)(th.eye(3), action_masks=np.eye(4)[[3, 0, 2]])
    assert actions.tolist() == [3, 0, 2]
