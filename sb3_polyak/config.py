"""Every learning constant, with its reason. An ablation is one changed field."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LearnerConfig:
    """Step counts are over all environments and both twins. No field carries the task's units."""

    gamma: float = 0.99
    """The discount for ``gamma=None``: SB3's, so that an objective carries over from PPO."""

    # Rollouts
    rollout_size: int = 256
    """The steps of the first rollouts. Fewer would give more updates, but a gap that is mostly noise."""
    rollout_growth: float = 0.004
    """A rollout has at least this fraction of all steps so far, so that the gap's noise and the steps shrink."""
    small_task_growth: float = 0.015
    """The same where the critic is at its smallest, and an update's fixed cost would otherwise dominate."""
    max_rollout_size: int = 16_384
    """Bounds the delay between updates in a long run."""
    max_rollout_values: int = 33_554_432
    """Bounds a rollout's memory where observations are large."""
    min_first_rollout_length: int = 16
    """Steps per environment. The first layer is fitted to the first rollout, which must leave the start states."""
    max_segment_length: int = 1000
    """A longer episode is counted in segments of this length, so that an endless one has statistics too."""

    # Replay buffer
    buffer_size: int = 1_000_000
    """Transitions. A critic that no longer sees the early failures leads the policy back to them."""
    buffer_bytes: int = 256_000_000
    """Bounds the buffer's memory where observations are large."""
    recency: float = 2.0
    """A sample's relative age is a uniform variate to this power: mostly recent data, with a tail of old data."""
    recent_fraction: float = 0.5
    """The newest part of the buffer, which alone sets the scale of the critic's targets."""
    stats_recency: float = 4.0
    """Running statistics weight step ``t`` of ``n`` by about ``(t / n) ** (this - 1)``, so a bad start fades."""

    # Critic
    critic_width: int = 128
    """Units per hidden layer. Twice as many gained nothing at this replay ratio."""
    replay_ratio: float = 32.0
    """For ``replay_ratio=None``. Half of it halved the early return on harder control tasks."""
    critic_growth_exponent: float = 0.25
    """The width and the batch size grow as ``replay_ratio`` to this power, and the learning rate falls likewise."""
    batch_size: int = 128
    """Samples per Adam step. More steps learn faster, until the interpreter's overhead exceeds the arithmetic."""
    learning_rate: float = 2e-3
    """The critic's. Its inputs and targets are standardized, so the task's units do not change it."""
    adam_betas: tuple[float, float] = (0.9, 0.99)
    """A short memory of squared gradients, since the targets keep changing."""
    tau: float = 0.3
    """The target network's rate per minibatch. It averages Adam's noise out without delaying the targets."""
    n_minibatches: int = 8
    """Per computation of targets. Fresher targets propagate values sooner at the same cost."""
    sequence_length: int = 8
    """Consecutive transitions per sampled sequence."""
    td_lambda: float = 0.65
    """Peng's Q(lambda): multi-step targets propagate rewards faster, at the price of off-policy bias."""
    target_noise: float = 0.4
    """The next action's noise in a target, as a fraction of the policy's. All of it would value a much worse policy."""
    auxiliary_coef: float = 1.0
    """With ``Box`` actions, the weight of predicting the next state, which shows an action's effect with less noise."""
    popart_rate: float = 0.15
    """Per batch of targets. It is low so that a batch with a rare, large reward is not scaled down by that reward."""
    max_output_norm: float = 2.0
    """PopArt enlarges the output layer up to this norm only. Larger weights would magnify Adam's noise."""
    max_input: float = 8.0
    """In standard deviations: the bound on the critic's inputs and old targets, and on outliers in statistics."""
    outlier_quantile: float = 0.9
    """Outliers are measured against this quantile of the nonzero deviations, which a few bad readings cannot move."""
    episode_step_scale: float = 32.0
    """The critic reads ``t / (t + this)``. Otherwise an unobserved, fixed episode length would be noise."""
    small_task_size: float = 8.0
    """Around this many inputs and outputs, the critic's width doubles and its replay ratio quadruples."""
    large_task_size: float = 400.0
    """Around this many, samples become costly, so the replay ratio, batch size and learning rate fall."""
    large_task_factor: float = 0.1
    """The limit of the replay ratio's fall."""
    noise_window: float = 20_000.0
    """The steps over which the fraction of unexplained variance is averaged."""
    noise_horizon: float = 800.0
    """Steps of pure noise after which the critic's rates start to decay, so that it averages over more data."""
    noise_exponent: float = 4.0
    """``td_lambda`` is multiplied by the explained fraction of variance to this power: longer returns add noise."""

    # Bias correction
    bias_rate: float = 0.1
    """Per iteration, of the moving average of the Monte Carlo gradient minus the critic's."""
    max_importance_weight: float = 4.0
    """Bounds the variance of reweighting the other twin's actions."""
    bias_ridge: float = 1e-3
    """Regularizes its regression on features of unit norm."""
    bias_trace_length: int = 32
    """How many steps before a rollout receive credit for its TD errors. A rollout may be one step long."""

    # Exploration
    initial_std: float = 0.6
    """Of each component of a ``Box`` action, in half ranges. Half of it found worse gaits."""
    log_std_scale: float = 0.15
    """Shortens the steps of ``log_std``. A Gaussian that narrows freely keeps the first behavior that it finds."""
    entropy_coef: float = 0.3
    """The entropy's initial weight, as a fraction of how much the action changes Q in that state."""
    min_entropy_coef: float = 0.1
    """It falls linearly to this. With more, action noise keeps ending a locomotion task's episodes."""
    uncertainty_coef: float = 4.0
    """A softmax's further weight, in stds of the TD error over the root of the sample count: the critic's error."""
    gaussian_noise_coef: float = 0.1
    """A Gaussian's instead, in mean absolute TD errors: its std must keep an action's effect visible in the noise."""
    initial_entropy_coef: float = 10.0
    """
    Its initial addition below ``initial_std``, in median absolute deviations of the reward. Where a cost on actions is
    all the reward that has been found, the std would otherwise shrink to 0 before anything else is.
    """
    barrier_coef: float = 0.12
    """
    The weight of a log barrier, among few actions. The other gradients vanish in a saturated softmax, and a policy that
    never fails leaves the critic no failures to learn from.
    """
    initial_barrier_coef: float = 0.2
    """Its initial addition. An action that is usually penalized must still be tried where it is right."""
    exploration_fraction: float = 0.3
    """
    The initial fraction of steps whose noise is correlated in time, since white noise cancels and travels nowhere.
    It is divided by the number of action components: in many dimensions a random direction only does harm.
    """
    exploration_horizon: float = 100_000.0
    """The initial exploration falls as the square of what is left of these steps."""
    min_exploration: float = 0.03
    """The fraction of it that stays, so that an unsolved task is still searched."""
    max_noise_duration: int = 64
    """The length of a segment of correlated noise, and the longest mean time for which one sample is repeated."""
    novelty_coef: float = 6.0
    """The intrinsic reward of an unseen state, in mean absolute deviations of the real reward."""
    n_novelty_features: int = 64
    """Random Fourier features in which states are counted."""

    # Goals and demonstrations
    hindsight_fraction: float = 0.5
    """Of the critic's samples and the policy's states, those with a relabeled goal. The rest keep the real goals."""
    hindsight_length: int = 4
    """Consecutive steps that share a relabeled goal. Longer returns would value the actions taken for another goal."""
    goal_horizon: int = 100
    """A relabeled goal was achieved within this many steps, about the horizon of the default discount."""
    reward_tolerance: float = 1e-4
    """The relative error allowed to ``compute_reward`` over all steps, since goals are stored in single precision."""
    demonstration_fraction: float = 0.25
    """The initial fraction of the other samples. A few episodes would otherwise be lost among the policy's own."""
    demonstration_horizon: float = 20_000.0
    """That fraction has halved after this many steps plus the demonstrations' own, as the policy's data grow."""
    n_cloning_steps: int = 10
    """Natural gradient steps of behavior cloning for an untrained policy. Thirty saturated its softmax."""
    cloning_kl: float = 0.1
    """The bound on each of them: that of the default's own steps."""
    max_extra_size: int = 16_384
    """Bounds the relabeled and demonstrated transitions that are drawn on the host in one iteration."""

    # Policy step
    max_policy_batch_size: int = 1024
    """States for the gradient, the Fisher matrix and the KL check. Up to this, there are as many as in a rollout."""
    cg_damping: float = 0.02
    """Added to the Fisher matrix, which a few hundred states leave singular."""
    cg_iterations: int = 10
    """More gave no better directions."""
    c_adaptation_rate: float = 0.15
    """The change of ``log(c)`` when a step meets its bound, or when the directional derivative fully reverses."""
    c_multiplier_range: tuple[float, float] = (0.7, 30.0)
    """Below, ``max_kl`` would set every step. Above, the steps would vanish."""
    twin_distance: float = 0.01
    """The std of the initial difference of the twins' output biases, in logits or half ranges."""
    history_scale: float = 0.3
    """Of ``memory=True``'s features. They outnumber the observation, and would slow a task that needs none."""
    max_scale_ratio: float = 100.0
    """
    An input that grows by this factor would saturate the first layer for good, so its weights restart at 0.
    It also bounds the weights that refitting may give an input.
    """

    # Warm start
    replacement_distance: float = 0.05
    """An edit of the weights by more than this fraction of their norm counts as another, pretrained policy."""
    warmup_steps: int = 50_000
    """The critic has not seen a pretrained policy fail, so its steps are shortened over this many steps."""
    frozen_fraction: float = 0.04
    """The fraction of a warm-up in which the policy takes no step."""
    refill_fraction: float = 0.25
    """After the replay buffer is emptied, the warm-up lasts this fraction of the steps so far, if that is shorter."""
    significance_margin: float = 3.0
    """The standard errors by which the follower must win at the start of a warm-up, and environments must differ."""

    # Encoder
    encoder_rate_scale: float = 0.3
    """A features extractor has no normalization layers and the policy may read it, so it learns more slowly."""
    refit_ridge: float = 30.0
    """After the encoder moves, heads are refitted along its main directions only. A closer fit inflates weights."""
    cnn_initial_std: float = 0.2
    """Of each layer's outputs across the first images. Otherwise a still background hides a small object."""
    cnn_max_gain: float = 200.0
    """Bounds that scaling over all layers, since the first images may differ far less than later ones."""
    whitening_floor: float = 0.1
    """The first layer equalizes a patch's variances down to this fraction of their mean."""
    whitening_noise_margin: float = 100.0
    """It stays this factor above the median variance, which is that of pixel noise."""
    max_whitened_inputs: int = 2048
    """Whitening costs the cube of a patch's size."""
    max_chunk_values: int = 8_388_608
    """Input values per forward pass, which bounds the memory of activations."""
    n_encoding_chunks: int = 4
    """A CNN's pass without gradients is split further, so that its activations stay in the cache."""

    # Value head
    value_fit_interval: int = 8
    """Iterations between fits of the policy's value network, after the first few. Training never reads it."""
    value_ridge: float = 0.01
    """Regularizes the least-squares fit of its output layer."""

    # Stopping and warnings
    block_size: int = 1000
    """Steps per point of the learning curve."""
    min_blocks: int = 150
    """``learn()`` without ``total_timesteps`` runs for at least this many points: exploration may cause a plateau."""
    n_curve_groups: int = 20
    """Neighboring points are correlated, so the curve's second half is judged on this many averages."""
    n_confirmations: int = 10
    """Consecutive points or updates at which the criterion must hold. It holds now and then by chance."""
    gain_margin: float = 5.0
    """The standard errors by which the curve must have risen. A flat curve alone may be an unsolved task."""
    small_step_fraction: float = 1e-3
    """In paper mode a step is small if its KL divergence is this fraction of the largest so far."""
    no_signal_steps: int = 10_000
    """Steps of identical returns before a warning."""
    max_log_interval: int = 10_000
    """A longer rollout is logged at this interval of steps too."""
    min_log_length: int = 64
    """But at most once in this many vector steps."""
    max_timesteps: int = 1_000_000
    """Bounds ``learn()`` without ``total_timesteps``."""
    max_episode_length: int = 100_000
    """Paper mode needs whole episodes, and takes a longer one to be endless."""

    # Whole-episode batches
    default_n_episodes: int = 3
    """For ``estimator="gpomdp", n_episodes=None``: few, so that updates are frequent."""
    default_batch_steps: int = 1000
    """For ``n_steps=None``, short episodes are added until a batch has about this many steps."""
    max_batch_growth: int = 4
    """A length estimated from few episodes may be far too short, so their number grows by at most this factor."""
