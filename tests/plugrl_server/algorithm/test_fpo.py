import numpy as np
from learners import ROWS, collect, denoiser, keys, learner, shaken

from plugrl_server.policy.base import STATE
from plugrl_server.policy.network import normal

CHUNKS = {"action_horizon": 4, "flow_steps": 5}


def test_an_action_is_noise_carried_by_euler_steps_and_squashed_into_the_bounds():
    model = learner("fpo", CHUNKS).model
    seen = collect(model, 0).observation
    chunk, notes = model.act(seen, keys(0))
    x = np.asarray(normal(keys(0), 4, 2), float)
    for time in 1.0, 0.8, 0.6, 0.4, 0.2:
        x -= 0.2 * denoiser(model.weights.params, seen[STATE], x, time)
    np.testing.assert_allclose(notes["action"], x, atol=1e-4)
    np.testing.assert_allclose(chunk.swapaxes(0, 1), np.tanh(x) * [2, 1] + [2, 0], atol=1e-4)


def test_the_ratio_is_the_fall_in_the_loss_of_the_actions_that_ran():
    fpo = learner("fpo", CHUNKS)
    batch, old = collect(fpo.model, 0), fpo.model.weights.params
    state, action, new = batch.observation[STATE], batch.notes["action"], shaken(old, 0.3, seed=1)
    notes = batch.notes | fpo.prepare(old, state, batch.notes)
    noise, time = np.asarray(notes["noise"], float), np.asarray(notes["time"], float)
    assert set(time.round(5).ravel()) == {0.2, 0.4, 0.6, 0.8, 1.0}
    assert noise.shape == (ROWS, 8, 4, 2) and abs(noise.std() - 1) < 0.05

    def loss(params, row):
        t, e = time[row, :, None, None], noise[row]
        x = t * e + (1 - t) * action[row]
        velocity = denoiser(params, state[[row] * 8], x, time[row])
        return np.square(x + (1 - t) * velocity - e)[:, : batch.steps[row]].mean()

    ran = np.arange(4) < batch.steps[:, None]
    fall = np.array([loss(old, row) - loss(new, row) for row in range(ROWS)])
    found = fpo.compare(new, state, notes, ran, 0).log_ratio
    np.testing.assert_allclose(found, fall.clip(-3, 3), atol=1e-4)
    assert fpo.compare(new, state, notes | {"loss": notes["loss"] + 99}, ran, 0)[0].max() == 3
