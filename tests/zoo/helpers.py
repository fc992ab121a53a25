from pathlib import Path

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from sb3_polyak import TwinPolyakPG

# Small batches, so that a hundred steps contain two updates
SMALL_BATCH_FLAGS = "--seed 0 --hyperparams n_envs:2 n_steps:25"
TRAIN = f"train -n 300 {SMALL_BATCH_FLAGS}"
SHORT_TRAIN = f"train -n 100 {SMALL_BATCH_FLAGS}"


def get_run_directory(number=1, env="CartPole-v1"):
    return Path("logs/twin_polyak_pg", f"{env}_{number}")


def get_model_path(number=1, env="CartPole-v1"):
    return get_run_directory(number, env) / f"{env}.zip"


def load_model(number=1, env="CartPole-v1"):
    return TwinPolyakPG.load(get_model_path(number, env))


def get_event_directory(number=1):
    return Path("runs/CartPole-v1", f"TwinPolyakPG_{number}")


def read_summaries(run):
    """The steps and values in a TensorBoard directory, in the order in which they were written."""
    events = [event for path in run.iterdir() for event in LegacyEventFileLoader(str(path)).Load()]
    events.sort(key=lambda event: event.wall_time)
    return [(event.step, value) for event in events for value in event.summary.value]


def read_logged_steps(run, tag="time/fps"):
    return [step for step, value in read_summaries(run) if value.tag == tag]
