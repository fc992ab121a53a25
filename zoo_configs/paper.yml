# Algorithm 1 of Li et al. (https://arxiv.org/abs/2404.07525) on its three tasks: the same as TwinPolyakPG.paper.
#
#   sb3-polyak train --conf-file paper --env CartPole-v1
#
# An update takes 500 episodes of each twin, hence the many environments and the large budgets, which are ours.

_paper: &paper
  policy: MlpPolicy
  policy_kwargs: "dict(net_arch=[128], activation_fn=nn.ReLU)"
  c: 5.0
  max_step_size: 1.0  # The paper's gamma_b
  max_kl: null
  n_episodes: 500
  n_steps: 0
  ent_coef: 0.01  # The paper's alpha
  estimator: gpomdp
  natural_gradient: false
  standardize: false
  noise_margin: 0.0
  renew_after: 1
  catch_up: false
  adapt_c: false

CartPole-v1:
  <<: *paper
  n_timesteps: 20_000_000
  n_envs: 250
  vec_env: native

# Gymnasium steps these two an environment at a time. With the extra `envpool`, add --vec-env envpool.

Acrobot-v1:
  <<: *paper
  n_timesteps: 50_000_000
  n_envs: 100

LunarLander-v3:
  <<: *paper
  n_timesteps: 50_000_000
  n_envs: 100
