"""PPO at equal settings in its steady state, beside the faster of Stable-Baselines3 and SBX.

All have two 64x64 tanh networks. PlugRL also normalises states and rewards; the peers are spared.
"""

import functools
import tempfile

from commands import BIN, run, steady_speed
from comparison import CORES, Row, fastest, in_turns
from sb3_peers import Training

CASES = {
    "ppo-1": ("HalfCheetah-v5", 1, 2048, 10, 64, 2),
    "ppo-64": ("HalfCheetah-v5", 64, 64, 4, 1024, 2.5),
    "ppo-256": ("CartPole-v1", 256, 32, 4, 2048, 6),
}
"""The task, envs, steps of each in an update, epochs, batch size, and the aim."""
LIBRARIES = {"sbx": "SBX", "stable_baselines3": "SB3"}


def plugrl(task, envs, steps, epochs, batch):
    is_classic = task == "CartPole-v1"
    procs = 1 if is_classic else min(envs, CORES)
    flags = f"--env.name {task} --num-procs {procs} --num-envs {envs // procs} --exp-name x"
    flags += f" --algo.buffer-size {envs * steps} --algo.update-epochs {epochs}"
    flags += f" --algo.batch-size {batch} --algo.train-itrs {12 + envs // 4}"
    with tempfile.TemporaryDirectory() as folder:
        family = "classic-v1" if is_classic else "mujoco-v1"
        run([BIN / "plugrl", "train", family, *flags.split()], folder)
        return steady_speed(f"{folder}/runs/x", after=2 * envs * steps)


def peer(task, envs, steps, epochs, batch, library, vec_env, threads):
    settings = {"n_steps": steps, "n_epochs": epochs, "batch_size": batch}
    size, rounds = envs * steps, 2 + envs // 32
    job = Training(library, "PPO", task, envs, size, rounds * size, settings, vec_env, threads)
    return job.measure()["steps_per_second"]


def rows(name, repeats):
    *work, aim = task, envs, steps, epochs, batch, _ = CASES[name]
    theirs = functools.partial(peer, *work)
    # A process for each of hundreds of CartPoles is far slower than a loop over them.
    vec_envs = ["dummy", "subproc"][: 1 + (envs == 64)]
    best = fastest(theirs, list(LIBRARIES), vec_envs, [1, CORES])
    ours, others = in_turns(repeats, lambda: plugrl(*work), lambda: theirs(*best))
    about = f"PPO on {task}, {envs} x {steps}, {epochs} epochs of {batch}"
    yield Row(about, ours, f"{LIBRARIES[best[0]]}, {best[1]}", others, aim)
