import jax
import numpy as np
from scipy import stats

from plugrl_protocol.seeds import EpisodeSeeds, noise_keys, start_noise, uniform


def test_episodes_never_share_a_seed_and_base_seeds_do_not_overlap():
    ids = np.arange(1_000_000)
    seeds = EpisodeSeeds(0)(ids)
    assert len(np.unique(seeds)) == len(ids) and 0 <= seeds.min() <= seeds.max() < 2**32
    assert not np.intersect1d(seeds[:1000], EpisodeSeeds(1)(ids[:1000])).size


def test_noise_is_uniform_and_unrelated_between_steps_dimensions_and_the_start():
    seeds = np.arange(50_000)  # Consecutive seeds are the hard case.
    draws = [uniform(noise_keys(seeds, np.full(len(seeds), step)), 2) for step in range(3)]
    columns = np.hstack([*draws, start_noise(seeds, 2), np.roll(draws[0], 1, 0)]).T
    assert columns.min() > 0 and columns.max() < 1
    assert min(stats.kstest(column, "uniform").pvalue for column in columns) > 1e-3
    assert np.abs(np.corrcoef(columns) - np.eye(len(columns))).max() < 0.02


def test_jax_draws_the_same_noise_as_numpy():
    keys = np.array([0, 1, 2**32 - 1], np.uint32)
    np.testing.assert_array_equal(jax.jit(lambda k: uniform(k, 5))(keys), uniform(keys, 5))
