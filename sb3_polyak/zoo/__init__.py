"""TwinPolyakPG in the RL Baselines3 Zoo, with no fork."""

from sb3_polyak.errors import UsageError, require

__all__ = ["ALGO", "UsageError", "register"]

ALGO = "twin_polyak_pg"
# The modules that every script of the zoo requires
MODULES = ("rl_zoo3", "requests")


def register() -> None:
    """
    Make the zoo's ``train()`` and ``enjoy()`` behave as ``sb3-polyak train`` and ``sb3-polyak enjoy`` do.

    ``twin_polyak_pg`` becomes the default of ``--algo``. Calling this again changes nothing.
    """
    require("zoo", *MODULES)
    # Imported here because `sb3-polyak --help` imports this package
    import rl_zoo3.enjoy
    import rl_zoo3.train
    from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER

    from sb3_polyak import TwinPolyakPG
    from sb3_polyak.zoo import flags, manager, replay, tuning

    rl_zoo3.ALGOS[ALGO] = TwinPolyakPG
    HYPERPARAMS_SAMPLER[ALGO] = tuning.sample
    HYPERPARAMS_CONVERTER[ALGO] = tuning.convert
    # The scripts have no hooks for their parsers, manager or model loading, so patch their globals and pin the version
    vars(rl_zoo3.train).update(
        argparse=flags.create_argparse_proxy(flags.parse_train), ExperimentManager=manager.create_manager
    )
    vars(rl_zoo3.enjoy).update(
        argparse=flags.create_argparse_proxy(replay.parse_replay), **replay.create_replay_globals()
    )
