import numpy as np
import pytest
from learners import ROWS, collect, learner


@pytest.mark.parametrize(
    ("algorithm", "policy"), [("fpo", {}), ("dppo", {"denoising_steps": 4, "trained_steps": 2})]
)
def test_the_first_ratio_is_one_and_only_what_should_learn_does(algorithm, policy):
    on_policy = learner(algorithm, policy | {"action_horizon": 4}, critic_warmup_steps=ROWS)
    model, changed = on_policy.model, []
    for update in range(3):
        before = model.weights.params
        batch = collect(model, update, steps=np.full(ROWS, 3))
        metrics = on_policy.learn(batch, update * ROWS)
        assert metrics["losses/approx_kl"] == pytest.approx(0, abs=1e-6)
        moved = {k: np.asarray(x) != np.asarray(before[k]) for k, x in model.weights.params.items()}
        changed.append({name.split(".")[0] for name, x in moved.items() if x.any()})
    assert changed == [{"critic"}, {"critic", "actor"}, {"critic", "actor"}]
    # The last action of each chunk never ran.
    assert moved["actor.1.bias"].tolist() == [True] * 6 + [False] * 2
