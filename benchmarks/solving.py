"""From the start of a command until its latest 20 or more training episodes reach a mean return.

PlugRL has its defaults. Stable-Baselines3 has its own, or those of the RL Baselines3 Zoo, and is
stopped once it has taken five times as long as PlugRL. As a script, this is SB3's command.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from plugrl_protocol.common.processes import reuse_freed_memory

EPISODES, PATIENCE, AIM = 20, 5, 4
CASES = {
    "solve-CartPole": ("classic-v1", "CartPole-v1", 475),
    "solve-HalfCheetah": ("mujoco-v1", "HalfCheetah-v5", 3000),
}


def zoo(task):
    """Envs, whether to normalise, the planned steps, and PPO's arguments."""
    from torch import nn

    if task == "CartPole-v1":
        falling = {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left}
        sizes = {"n_steps": 32, "batch_size": 256, "n_epochs": 20}
        return 8, False, 100_000, sizes | falling | {"gamma": 0.98, "gae_lambda": 0.8}
    network = {"net_arch": [256, 256], "activation_fn": nn.ReLU}
    settings = {"n_steps": 512, "batch_size": 64, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.92}
    settings |= {"learning_rate": 2.0633e-5, "clip_range": 0.1, "max_grad_norm": 0.8}
    settings |= {"ent_coef": 0.000401762, "vf_coef": 0.58096}
    settings["policy_kwargs"] = network | {"log_std_init": -2, "ortho_init": False}
    return 1, True, 1_000_000, settings


def train_sb3(task, settings, seed, target):
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    def goes_on(*_):
        returns = [episode["r"] for episode in model.ep_info_buffer]
        if len(returns) == EPISODES and sum(returns) >= EPISODES * target:
            print(time.time())
            return False
        return True

    reuse_freed_memory()  # As PlugRL's processes do.
    torch.set_num_threads(1)
    count, normalizes, steps, more = zoo(task) if settings == "zoo" else (1, False, 10**7, {})
    envs = make_vec_env(task, count, env_kwargs={"disable_env_checker": True})
    envs = VecNormalize(envs, gamma=more["gamma"]) if normalizes else envs
    model = PPO("MlpPolicy", envs, seed=seed, device="cpu", stats_window_size=EPISODES, **more)
    model.learn(steps, goes_on)


def sb3(task, target, settings, seed, limit):
    from commands import ENVIRONMENT

    command, began = (
        [sys.executable, __file__, json.dumps([task, settings, seed, target])],
        time.time(),
    )
    try:
        said = subprocess.check_output(command, env=ENVIRONMENT, timeout=limit)
    except subprocess.TimeoutExpired:
        return limit
    return float(said) - began if said else limit


def has_reached(metrics, target):
    episodes = total = 0
    for row in map(json.loads, reversed(metrics.read_text().split("\n")[:-1])):
        episodes += row["rollout/episodes"]
        total += row["rollout/episodes"] * (row["rollout/reward"] or 0)
        if episodes >= EPISODES:
            return total >= episodes * target
    return False


def plugrl(family, task, target, seed):
    from commands import BIN, ENVIRONMENT

    command = [
        BIN / "plugrl",
        *f"train {family} --env.name {task} --seed {seed} --exp-name x".split(),
    ]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with tempfile.TemporaryDirectory() as folder:
        metrics, began = Path(folder, "runs/x/metrics.jsonl"), time.time()
        with subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, **quiet) as process:
            while not (metrics.exists() and has_reached(metrics, target)):
                if process.poll() is not None:
                    sys.exit(f"{command} ended short of {target}")
                time.sleep(0.02)
            seconds = time.time() - began
            process.terminate()
    return seconds


def rows(name, repeats):
    from comparison import Row

    family, task, target = CASES[name]
    plugrl(family, task, -1e9, 0)  # Fills the compilation caches.
    ours, theirs, limits = [], {"zoo": [], "defaults": []}, []
    for seed in range(4, 4 + repeats):
        ours.append(plugrl(family, task, target, seed))
        limits.append(PATIENCE * ours[-1])
        for settings, times in theirs.items():
            times.append(sb3(task, target, settings, seed, limits[-1]))
    best = min(theirs, key=lambda settings: statistics.median(theirs[settings]))
    is_cut_off = statistics.median_high(theirs[best]) in limits
    peer = "SB3, zoo or defaults" if is_cut_off else f"SB3, {best}"
    yield Row(
        f"Command until {task} reaches {target}", ours, peer, theirs[best], AIM, True, is_cut_off
    )


if __name__ == "__main__":
    train_sb3(*json.loads(sys.argv[1]))
