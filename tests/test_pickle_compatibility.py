"""Loading a model that another Python version saved."""

import json
import re
import zipfile

import cloudpickle
import numpy as np
import pytest
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.utils import LinearSchedule

from sb3_polyak import PolicyGradient, TwinPolyakPG
from sb3_polyak.cli import main

# `lambda progress: 0.05 * progress`, serialized by cloudpickle on Python 3.11
PYTHON_311_LAMBDA = (
    "gAWV3gEAAAAAAACMF2Nsb3VkcGlja2xlLmNsb3VkcGlja2xllIwOX21ha2VfZnVuY3Rpb26Uk5QoaACMDV9idWlsdGluX3R5cGWUk5SMCENvZGVU"
    "eXBllIWUUpQoSwFLAEsASwFLAksDQwyXAGQBfAB6BQAAUwCUTkc/qZmZmZmZmoaUKYwIcHJvZ3Jlc3OUhZSMDjxkeW5hbWljLWNvZGU+lIwIPGxh"
    "bWJkYT6UjAg8bGFtYmRhPpRLAkMZgADwAABMAlAC8AAAUwJbAvEAAEwCWwKAAJRDAJQpKXSUUpR9lCiMC19fcGFja2FnZV9flE6MCF9fbmFtZV9f"
    "lIwIX19tYWluX1+UdU5OTnSUUpRoAIwSX2Z1bmN0aW9uX3NldHN0YXRllJOUaBh9lH2UKGgVjAg8bGFtYmRhPpSMDF9fcXVhbG5hbWVfX5SMCDxs"
    "YW1iZGE+lIwPX19hbm5vdGF0aW9uc19flH2UjA5fX2t3ZGVmYXVsdHNfX5ROjAxfX2RlZmF1bHRzX1+UTowKX19tb2R1bGVfX5RoFowHX19kb2Nf"
    "X5ROjAtfX2Nsb3N1cmVfX5ROjBdfY2xvdWRwaWNrbGVfc3VibW9kdWxlc5RdlIwLX19nbG9iYWxzX1+UfZR1hpSGUjAu"
)


def rewrite_as_python_311(path, lambda_entries=(), has_system_info=True):
    """Mark the archive as saved on Python 3.11, and put that version's bytecode in `lambda_entries`."""
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    replacements = {name: {":serialized:": PYTHON_311_LAMBDA} for name in lambda_entries}
    files["data"] = json.dumps(json.loads(files["data"]) | replacements)
    system_info = re.sub(rb"Python: \S+", b"Python: 3.11.7", files.pop("system_info.txt"))
    if has_system_info:
        files["system_info.txt"] = system_info
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)


def save_model(directory, algorithm=TwinPolyakPG, **settings):
    model = algorithm("MlpPolicy", "CartPole-v1", n_steps=20, seed=0, **settings).learn(100)
    model.save(directory / "model.zip")
    return model, directory / "model.zip"


@pytest.mark.parametrize(("has_system_info", "version"), [(True, r"3\.11"), (False, r"\(unknown version\)")])
def test_incompatible_entries_are_named_before_unpickling(has_system_info, version, tmp_path, monkeypatch):
    _, path = save_model(tmp_path)
    rewrite_as_python_311(path, ["max_kl", "ent_coef"], has_system_info)
    monkeypatch.setattr(cloudpickle, "loads", lambda _: pytest.fail("An entry was unpickled."))
    with pytest.raises(ValueError, match=f"saved on Python {version}") as caught:
        TwinPolyakPG.load(path)
    suggestion = re.search(r"custom_objects=(\{.*?\})", str(caught.value))[1]
    assert eval(suggestion).keys() == {"max_kl", "ent_coef"}


@pytest.mark.parametrize("as_keyword", [False, True])
@pytest.mark.parametrize(("algorithm", "name"), [(TwinPolyakPG, "max_kl"), (PolicyGradient, "learning_rate")])
def test_replacing_only_the_schedule_resumes_training(algorithm, name, as_keyword, tmp_path, monkeypatch):
    settings = {name: lambda progress: 0.01}
    saved, path = save_model(
        tmp_path, algorithm, **settings, **({"step_rule": "sgd"} if name == "learning_rate" else {})
    )
    rewrite_as_python_311(path, [name])
    pickles, loads = [], cloudpickle.loads
    monkeypatch.setattr(cloudpickle, "loads", lambda data: pickles.append(data) or loads(data))
    model = algorithm.load(path, saved.env, **(settings if as_keyword else {"custom_objects": settings}))
    assert pickles and not any(b"CodeType" in data for data in pickles)
    assert model.learn(200, reset_num_timesteps=False)._n_updates > saved._n_updates


def test_an_extractor_saved_by_value_is_replaced_through_policy_kwargs(tmp_path):
    class LocalExtractor(FlattenExtractor):
        def forward(self, observations):
            return 2 * super().forward(observations)

    policy_kwargs = {"features_extractor_class": LocalExtractor, "net_arch": [8]}
    saved, path = save_model(tmp_path, policy_kwargs=policy_kwargs)
    rewrite_as_python_311(path)
    with pytest.raises(ValueError, match=r'(?s)custom_objects=\{"policy_kwargs": \.\.\.\}.*LocalExtractor.*\[8\]'):
        TwinPolyakPG.load(path)
    model = TwinPolyakPG.load(path, custom_objects={"policy_kwargs": policy_kwargs})
    assert np.array_equal(model.policy.parameters_to_vector(), saved.policy.parameters_to_vector())


def test_bytecode_of_the_current_version_loads(tmp_path):
    _, path = save_model(tmp_path, max_kl=lambda progress: 0.25)
    assert TwinPolyakPG.load(path).max_kl(1.0) == 0.25


def test_an_importable_schedule_loads_on_another_version(tmp_path):
    _, path = save_model(tmp_path, max_kl=LinearSchedule(0.25, 0.0, 1.0))
    rewrite_as_python_311(path)
    assert TwinPolyakPG.load(path).max_kl(1.0) == 0.25


def test_set_parameters_ignores_incompatible_bytecode(tmp_path):
    saved, path = save_model(tmp_path)
    rewrite_as_python_311(path, ["max_kl"])
    model = TwinPolyakPG("MlpPolicy", "CartPole-v1", seed=1)
    model.set_parameters(str(path))
    assert np.array_equal(model.policy.parameters_to_vector(), saved.policy.parameters_to_vector())


def test_zoo_commands_handle_incompatible_bytecode(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    train = ["train", "-n", "100", "--eval-freq", "-1", "--hyperparams", "n_envs:1", "n_steps:20"]
    main(train)
    path = "logs/twin_polyak_pg/CartPole-v1_1/CartPole-v1.zip"
    rewrite_as_python_311(path, ["max_kl", "ent_coef"])

    main(["enjoy", "--no-render", "-n", "501"])
    assert "Episode Reward" in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"Python 3\.11 with bytecode in .*`max_kl`"):
        main([*train, "--trained-agent", path])
    main([*train, "max_kl:lin_0.05", "ent_coef:0", "--trained-agent", path])
    assert TwinPolyakPG.load(path.replace("v1_1", "v1_3")).max_kl(1.0) == 0.05

    rewrite_as_python_311(path, ["policy_kwargs"])
    with pytest.raises(SystemExit, match="bytecode in `policy_kwargs`"):
        main(["enjoy", "--no-render", "--exp-id", "1"])
