"""The commands of docs/zoo.md, in order, on smaller budgets."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.zoo.helpers import get_event_directory, get_run_directory, load_model, read_logged_steps

PAGE = (Path(__file__).parents[2] / "docs/zoo.md").read_text(encoding="utf-8")
SMALLER = {
    "train": "-n 200 --eval-freq 100 --eval-episodes 2 --n-trials 2 --seed 0",
    "enjoy": "-n 3",
    "record-video": "-n 3",
    "plot-train": "--episode-window 2",
}


def find_code_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.filterwarnings("ignore:No update took place")
def test_commands_run(run):
    (config,) = find_code_blocks("yaml")
    Path("my_config.yml").write_text(config)
    for line in "".join(find_code_blocks("bash")).replace("\\\n", "").splitlines():
        program, command, arguments = line.split(maxsplit=2)
        assert program == "sb3-polyak"
        if "envpool" in line and find_spec("envpool") is None:
            continue
        smaller = SMALLER.get(command, "")
        if "paper" in line:
            smaller += " --hyperparams n_envs:4"
        if "--algo ppo" in line:
            smaller += " --hyperparams n_epochs:1 n_envs:2 n_steps:50 batch_size:100"
        if command == "all-plots":
            # The page asks for two runs of each algorithm
            run(f"train --algo ppo {SMALLER['train']} --hyperparams n_epochs:1 n_envs:2 n_steps:50 batch_size:100")
        run(f"{command} {arguments} {smaller}")

    assert load_model(1, "Pendulum-v1").max_kl == 0.01
    assert load_model(2, "Pendulum-v1").observation_space.shape == (6,)
    assert max(read_logged_steps(get_event_directory(2))) == 400
    assert list(get_run_directory().glob("videos/*.mp4"))
    assert Path("results.svg").stat().st_size > 0
