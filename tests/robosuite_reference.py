"""robosuite and LIBERO as their own users run them, cameras on, and what PlugRL sends beside it.

The simulators run in a fresh process, where none of PlugRL's import settings reach them.
"""

import contextlib
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from libero_assets import libero_assets
from support import stock_server
from websockets.exceptions import ConnectionClosed

from plugrl_env_client.envs.gl_backend import choose_gl_backend
from plugrl_protocol.codec import pack, unpack

CHUNK = 5


def in_fresh_process(function, *args):
    choose_gl_backend()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def start_robosuite(name, seed):
    """A one-armed task, and its first observation."""
    import robosuite

    np.random.seed(0)
    env = robosuite.make(
        name,
        robots="Panda",
        controller_configs=robosuite.load_controller_config(default_controller="OSC_POSE"),
        ignore_done=True,
        hard_reset=False,
        camera_names=["agentview", "robot0_eye_in_hand"],
        camera_heights=[256, 96],
        camera_widths=[256, 96],
    )
    np.random.seed(seed)
    return env, env.reset()


def start_libero(task, stored_start, seed):
    """A task after the published protocol's start, and its first observation."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LIBERO_CONFIG_PATH"] = os.environ["MPLCONFIGDIR"] = folder
        with contextlib.redirect_stdout(None):
            import libero.libero
        libero.libero._assets_path_cache = str(libero_assets())
        from libero.libero.envs import OffScreenRenderEnv

    env = OffScreenRenderEnv(bddl_file_name=str(task.file), camera_heights=256, camera_widths=256)
    env.seed(seed)
    env.reset()
    env.set_init_state(task.stored_starts()[stored_start])
    for _ in range(10):
        observation, *_ = env.step([0, 0, 0, 0, 0, 0, -1])
    return env, observation


def play(start, args, actions):
    """Every observation of an episode."""
    env, first = start(*args)
    with contextlib.closing(env):
        return [first, *(env.step(action.astype(float))[0] for action in actions)]


def random_actions(*shape):
    return np.random.default_rng(0).uniform(-1, 1, (*shape, 7)).astype(np.float32)


def sent_observations(shell, args, actions):
    """What the real client sends for one episode of `actions` in chunks, by the steps so far."""
    sent = []

    def handler(socket):
        socket.send(pack({"message_type": "metadata", "data": {}}))
        steps = 0
        with contextlib.suppress(ConnectionClosed):
            for message in map(unpack, socket):
                if message["message_type"] == "infer":
                    sent.append((steps, message["data"]))
                    chunk = np.resize(actions[steps:], (CHUNK, 1, 7))
                    socket.send(pack({"message_type": "action", "data": {"action": chunk}}))
                    steps = min(steps + CHUNK, len(actions))
                else:
                    sent.append((steps, message["data"]["obs"]))

    with stock_server(handler) as port:
        client = shell.client(port, f"{args} --env.max-episode-steps {len(actions)}").wait()
    assert "robosuite" not in client.err
    return sent
