"""Each algorithm learns `goal-v1`, on which a policy that does not look gets at most 0."""

import pytest
from support import PLUGINS

pytestmark = pytest.mark.slow
TRAIN = f"plugrl train {PLUGINS / 'goal_env.py'}"
QUICK = "--algo.learning-rate 3e-3 --algo.gamma 0.5 --policy.hidden-dims 32 --exp-name run"


def score(shell):
    shell.run("plugrl eval runs/run --seed 1 --exp-name scores")
    return shell.json("scores/summary.json")["mean_return"]


def test_sac_learns_across_a_resume(shell):
    settings = "--algo.batch-size 32 --algo.learning-starts 128 --algo.init-temperature 0.05"
    shell.run(f"{TRAIN} sac {QUICK} {settings} --algo.global-steps 256")
    shell.run(f"{TRAIN} sac {QUICK} {settings} --algo.global-steps 1280 --resume")
    assert shell.rows("run/metrics.jsonl")[-1]["train/gradient_steps"] == 1280 - 128
    assert score(shell) > 4.5


@pytest.mark.parametrize("horizon", [1, 4])
@pytest.mark.parametrize(("algorithm", "batch_size"), [("fpo", 256), ("dppo", 1024)])
def test_generative_policies_learn(shell, algorithm, batch_size, horizon):
    sizes = f"--num-envs 64 --algo.buffer-size 512 --algo.batch-size {batch_size}"
    more = f"--algo.update-epochs 4 --algo.train-itrs 30 --policy.action-horizon {horizon}"
    shell.run(f"{TRAIN} {algorithm} {QUICK} {sizes} {more}")
    if horizon == 1:
        assert shell.rows("run/metrics.jsonl")[-1]["rollout/reward"] > 4.5
    else:
        assert score(shell) > 3
