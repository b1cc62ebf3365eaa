from dataclasses import replace

import numpy as np
import pytest
from learners import ENV, SPACE, configs

from plugrl_protocol.errors import PlugRLError
from plugrl_protocol.observation import Observation
from plugrl_protocol.spaces import ActionSpace
from plugrl_server.policy.base import EnvDescription
from plugrl_server.policy.spec import PolicySpec


@pytest.mark.parametrize("algorithm", ["sac", "fpo", "dppo"])
@pytest.mark.parametrize(
    ("space", "fitting"),
    [
        (ActionSpace.assumed(2, discrete=True), "categorical-policy"),
        (ActionSpace((2,), (0, 0), (1, None)), "gaussian-policy"),
    ],
)
def test_actions_without_continuous_bounds_are_sent_elsewhere(algorithm, space, fitting):
    with pytest.raises(PlugRLError, match=rf"go with {fitting} \([^)]*\bppo\b[^)]*\)$"):
        PolicySpec.for_env(*configs(algorithm), EnvDescription("odd", ENV.sample, space))


def test_sac_names_the_algorithms_that_learn_from_images():
    seen = Observation({"camera": np.zeros((1, 8, 8, 3), np.uint8)}, {})
    with pytest.raises(PlugRLError, match=r"sac learns from states alone, unlike .*\bppo"):
        PolicySpec.for_env(*configs("sac"), EnvDescription("screen", seen, SPACE))


def test_a_checkpoint_names_what_can_train_it_and_the_flag_that_it_contradicts():
    saved = PolicySpec.for_env(*configs("fpo"), ENV)
    with pytest.raises(PlugRLError, match=r"holds a fpo-policy, which dppo cannot train; use fpo$"):
        saved.check_flags(*configs("dppo"), "run")
    with pytest.raises(PlugRLError, match=r"saved with --policy\.flow-steps 10, not 4"):
        saved.check_flags(*configs("fpo", {"flow_steps": 4}), "run")


@pytest.mark.parametrize("name", ["brought.py", "dummy-policy"])
def test_a_checkpoint_can_name_only_a_registered_network(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "brought.py").write_text("open('ran', 'w').close()")
    saved = replace(PolicySpec.for_env(*configs("ppo"), ENV), name=name)
    with pytest.raises(PlugRLError, match=f"holds a {name}, and no such network is registered"):
        saved.check_flags(*configs("ppo"), "run")
    assert not (tmp_path / "ran").exists()
