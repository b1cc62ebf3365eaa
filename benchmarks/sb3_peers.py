"""Trains with Stable-Baselines3 or SBX in a process of its own, and times the steady state."""

import json
import os
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

from commands import run

from plugrl_protocol.common.processes import reuse_freed_memory


@dataclass
class Training:
    library: str
    """stable_baselines3 or sbx."""
    algorithm: str
    task: str
    envs: int
    warm_up: int
    """Env steps that are not timed. They must cover the first update."""
    steps: int
    """Env steps after those, in whole rounds of collecting and learning."""
    settings: dict = field(default_factory=dict)
    """The algorithm's own arguments."""
    vec_env: str = "dummy"
    """dummy, subproc, or the command line of a PlugRL client."""
    threads: int = 1
    normalize: bool = False
    seed: int = 0

    def measure(self):
        """Its `steps_per_second`, the `share_learning` of that time, and the latest `return`."""
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, Path(__file__).resolve(), json.dumps(asdict(self))]
            return json.loads(run(command, folder).splitlines()[-1])


def make_envs(job):
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import SubprocVecEnv

    from plugrl.sb3 import RemoteVecEnv

    lean = {"env_kwargs": {"disable_env_checker": True}}
    if job.vec_env == "dummy":
        return make_vec_env(job.task, job.envs, **lean)
    if job.vec_env == "subproc":  # Forked, so that the workers share one copy of PyTorch.
        forks = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
        return make_vec_env(job.task, job.envs, **lean, **forks)
    return RemoteVecEnv(job.envs, job.vec_env)


def train(job):
    import torch
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.utils import safe_mean
    from stable_baselines3.common.vec_env import VecNormalize

    starts, ends = [], []

    class Clock(BaseCallback):
        def _on_rollout_start(self):
            if self.model.num_timesteps >= job.warm_up:
                starts.append((self.model.num_timesteps, time.perf_counter()))

        def _on_rollout_end(self):
            if starts:
                ends.append(time.perf_counter())

        def _on_step(self):
            return not starts or starts[-1][0] - starts[0][0] < job.steps

    reuse_freed_memory()  # As PlugRL's processes do.
    envs = make_envs(job)  # Before JAX starts, since it may fork.
    envs = VecNormalize(envs) if job.normalize else envs
    os.environ["PJRT_NPROC"] = str(job.threads)
    os.environ["XLA_FLAGS"] = "--xla_cpu_prefer_vector_width=512"  # As PlugRL's server does.
    torch.set_num_threads(job.threads)
    algorithm = getattr(__import__(job.library), job.algorithm)
    model = algorithm("MlpPolicy", envs, seed=job.seed, device="cpu", **job.settings)
    model.learn(sys.maxsize, Clock())
    envs.close()
    (first, began), (last, ended) = starts[0], starts[-1]
    learning = sum(start - end for (_, start), end in zip(starts[1:], ends, strict=True))
    return {
        "steps_per_second": (last - first) / (ended - began),
        "share_learning": learning / (ended - began),
        "return": float(safe_mean([episode["r"] for episode in model.ep_info_buffer])),
    }


if __name__ == "__main__":
    print(json.dumps(train(Training(**json.loads(sys.argv[1])))))
