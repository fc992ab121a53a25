"""Estimators that the paper's code may have used, although its formulas differ."""

import numpy as np

from sb3_polyak.data.episode_buffer import Episodes
from sb3_polyak.functional.episodes import compute_sums_to_go
from sb3_polyak.functional.scores import Score, compute_mean_score
from sb3_polyak.update.gpomdp_estimator import GpomdpEstimator


class RawScore(GpomdpEstimator):
    """Section 5.2 scores a twin by "the average of the sampled trajectory rewards", which may mean no discount."""

    def compute_score(self, policy_index: int, episodes: Episodes) -> Score:
        return compute_mean_score(episodes.returns)


class StandardizedReturns(RawScore):
    """REINFORCE as it is often coded: discounted returns-to-go, standardised over the batch, in a mean over steps."""

    def compute_weights(self, policy_index: int, episodes: Episodes) -> tuple[np.ndarray, np.ndarray]:
        lengths = episodes.lengths
        weights = self.standardize(compute_sums_to_go(episodes.rewards, lengths, self.objective.gamma), lengths)
        return weights, np.full(len(weights), self.objective.ent_coef / len(weights))

    @staticmethod
    def standardize(returns: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        return compute_z_scores(returns) / len(returns)


class StandardizedEpisodes(StandardizedReturns):
    """As in PyTorch's REINFORCE example, which also has 128 hidden units: standardised and summed in each episode."""

    @staticmethod
    def standardize(returns: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        episodes = np.split(returns, np.cumsum(lengths)[:-1])
        return np.concatenate([compute_z_scores(episode) for episode in episodes]) / len(lengths)


def compute_z_scores(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / (values.std() or 1.0)


ESTIMATOR_VARIANTS: dict[str, type[GpomdpEstimator]] = {
    "printed": GpomdpEstimator,
    "raw_score": RawScore,
    "per_batch": StandardizedReturns,
    "per_episode": StandardizedEpisodes,
}
