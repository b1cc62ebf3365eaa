import numpy as np
from learners import ROWS, collect, denoiser, keys, learner, shaken
from scipy.stats import norm

from plugrl_server.policy.base import STATE
from plugrl_server.policy.network import normal

K, TRAINED = 5, 3
CHUNKS = {"action_horizon": 4, "denoising_steps": K, "trained_steps": TRAINED}


def posterior(params, state, x, k):
    """The mean and deviation of x_(k-1), with k from 1 to K as in Ho et al., equation 7."""
    f = [np.cos((t / K + 0.008) / 1.008 * np.pi / 2) ** 2 for t in range(K + 1)]
    alphas = [max(f[t] / f[t - 1], 0.001) for t in range(1, k + 1)]
    alpha, abar, before = alphas[-1], np.prod(alphas), np.prod(alphas[:-1])
    velocity = denoiser(params, state, x, k / K, "actor" if k <= TRAINED else "early")
    clean = np.clip(abar**0.5 * x - (1 - abar) ** 0.5 * velocity, -1, 1)
    mean = (before**0.5 * (1 - alpha) * clean + alpha**0.5 * (1 - before) * x) / (1 - abar)
    return mean, max(np.sqrt((1 - alpha) * (1 - before) / (1 - abar)), 0.1)


def test_an_action_is_the_end_of_a_chain_of_posterior_samples():
    model = learner("dppo", CHUNKS).model
    seen = collect(model, 0).observation
    chunk, notes = model.act(seen, keys(0))
    noise = np.asarray(normal(keys(0), K + 1, 4, 2), float)
    chain = [noise[:, K]]
    for k in range(K, 0, -1):
        mean, deviation = posterior(model.weights.params, seen[STATE], chain[-1], k)
        chain.append(mean + deviation * noise[:, k - 1])
    np.testing.assert_allclose(notes["chain"].swapaxes(0, 1), chain[-TRAINED - 1 :], atol=1e-3)
    in_bounds = chain[-1].clip(-1, 1) * [2, 1] + [2, 0]
    np.testing.assert_allclose(chunk.swapaxes(0, 1), in_bounds, atol=1e-3)


def test_each_trained_step_has_a_ratio_over_the_actions_that_ran_and_a_discount():
    dppo = learner("dppo", CHUNKS, gamma_denoising=0.5)
    batch, old = collect(dppo.model, 0), dppo.model.weights.params
    state, new, part = batch.observation[STATE], shaken(old, 0.1, 1), np.arange(ROWS) % TRAINED

    def log_prob(params, row):
        x, after = batch.notes["chain"][row, part[row] : part[row] + 2, None]
        density = norm.logpdf(after, *posterior(params, state[[row]], x, TRAINED - part[row]))
        return density[0, : batch.steps[row]].clip(-5, 2).mean()

    found = dppo.compare(new, state, batch.notes, np.arange(4) < batch.steps[:, None], part)
    expected = [log_prob(new, row) - log_prob(old, row) for row in range(ROWS)]
    np.testing.assert_allclose(found.log_ratio, expected, atol=1e-3)
    np.testing.assert_allclose(found.weight[:3], [0.25, 0.5, 1])
