# One setting serves every task, so an entry holds only a budget and a number of environments, and Atari's wrappers.
# All else is the default of TwinPolyakPG, and the policy follows from the observation space.

default:
  n_timesteps: 1_000_000
  n_envs: 4

# Every Atari game. The wrapper skips frames itself, so use an id such as PongNoFrameskip-v4.
atari:
  n_timesteps: 10_000_000
  n_envs: 8
  policy: CnnPolicy
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4

# Classic control

CartPole-v1:
  n_timesteps: 100_000
  n_envs: 4

Acrobot-v1:
  n_timesteps: 100_000
  n_envs: 4

MountainCar-v0:
  n_timesteps: 200_000
  n_envs: 4

MountainCarContinuous-v0:
  n_timesteps: 100_000
  n_envs: 4

Pendulum-v1:
  n_timesteps: 100_000
  n_envs: 4

# Toy text

FrozenLake-v1:
  n_timesteps: 100_000
  n_envs: 4

Taxi-v4:
  n_timesteps: 200_000
  n_envs: 4

# Box2D

LunarLander-v3:
  n_timesteps: 400_000
  n_envs: 4

LunarLanderContinuous-v3:
  n_timesteps: 400_000
  n_envs: 4

BipedalWalker-v3:
  n_timesteps: 400_000
  n_envs: 4

# MuJoCo

InvertedPendulum-v5:
  n_timesteps: 100_000
  n_envs: 4

InvertedDoublePendulum-v5:
  n_timesteps: 100_000
  n_envs: 4

Reacher-v5:
  n_timesteps: 150_000
  n_envs: 4

Pusher-v5:
  n_timesteps: 1_000_000
  n_envs: 4

# The default discount is too short-sighted for this one
Swimmer-v5:
  n_timesteps: 1_000_000
  n_envs: 4

Hopper-v5:
  n_timesteps: 1_000_000
  n_envs: 4

Walker2d-v5:
  n_timesteps: 1_000_000
  n_envs: 4

HalfCheetah-v5:
  n_timesteps: 1_000_000
  n_envs: 4

Ant-v5:
  n_timesteps: 1_000_000
  n_envs: 4

Humanoid-v5:
  n_timesteps: 1_000_000
  n_envs: 4
