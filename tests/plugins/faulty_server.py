"""`plugrl-run-server`, with the fault that the variable FAULT names."""

import os

import numpy as np

from plugrl_server.algorithm.ppo import PPO
from plugrl_server.cli import main
from plugrl_server.policy.model import Model

FAULT = os.environ["FAULT"]
learn, act = PPO.learn, Model.act


def faulty_learn(self, batch, step):
    """The first update is sound."""
    if step and FAULT == "endless":
        self.config.update_epochs = 10**9
        print("an endless update begins", flush=True)
    if step and FAULT == "nan":
        batch.notes["log_prob"][:] = np.nan
    metrics = learn(self, batch, step)
    if step and FAULT == "raise":
        raise ZeroDivisionError("once the weights have changed")
    return metrics


def faulty_act(self, inputs, keys):
    if FAULT == "act" and (inputs["state"] == 13).any():
        raise ZeroDivisionError("a secret of the server's")
    return act(self, inputs, keys)


if __name__ == "__main__":
    PPO.learn, Model.act = faulty_learn, faulty_act
    main()
