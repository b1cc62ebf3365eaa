"""The cost of carrying images, beside `websockets`' stock client and servers.

They exchange version 1 messages without reuse, so an observation travels twice. Each figure is env
steps a second of the time that the client spends outside the env, in chunks of one action.
"""

import asyncio
import functools
import multiprocessing
import time

import numpy as np
import websockets.asyncio.server
import websockets.sync.client
import websockets.sync.server
from commands import serving
from comparison import Row, fastest, in_turns

from plugrl_env_client.envs.dummy_env import DummyEnv
from plugrl_protocol.codec import pack, unpack
from plugrl_protocol.common.processes import reuse_freed_memory

ENVS, ROUNDS, AIM = 16, 500, 3
OPTIONS = {"compression": None, "max_size": None}


def answer(frame):
    message = unpack(frame)
    data = {"env_ids": message["env_indices"], "action": np.zeros((1, ENVS, 7), np.float32)}
    is_infer = message["message_type"] == "infer"
    return [pack({"message_type": "action", "data": data})] if is_infer else []


def threaded_server(ports):
    def handler(socket):
        for reply in (reply for frame in socket for reply in answer(frame)):
            socket.send(reply)

    with websockets.sync.server.serve(handler, "127.0.0.1", 0, **OPTIONS) as server:
        ports.put(server.socket.getsockname()[1])
        server.serve_forever()


def asyncio_server(ports):
    async def handler(socket):
        async for frame in socket:
            for reply in answer(frame):
                await socket.send(reply)

    async def serve():
        async with websockets.asyncio.server.serve(handler, "127.0.0.1", 0, **OPTIONS) as server:
            ports.put(server.sockets[0].getsockname()[1])
            await server.serve_forever()

    asyncio.run(serve())


def stock(serve):
    reuse_freed_memory()  # As PlugRL's processes do.
    context = multiprocessing.get_context("fork")
    (server := context.Process(target=serve, args=(ports := context.Queue(),))).start()
    env, inside = DummyEnv(num_envs=ENVS), 0
    rows = {"env_indices": env.all_rows, "step_ids": np.zeros(ENVS, np.int64)}

    def plain(x):
        return {"images": x.images, "states": x.states, "text": np.full(ENVS, x.text)}

    observation, _ = env.reset(seed=0)
    with websockets.sync.client.connect(
        f"ws://127.0.0.1:{ports.get()}", proxy=None, **OPTIONS
    ) as x:
        began = time.perf_counter()
        for _ in range(ROUNDS):
            x.send(pack({"message_type": "infer", "data": plain(observation)} | rows))
            action, entered = unpack(x.recv())["data"]["action"][0], time.perf_counter()
            observation, *results = env.step(action)
            inside += time.perf_counter() - entered
            data = dict(zip(("rewards", "terminated", "truncated", "info"), results, strict=True))
            data["obs"] = plain(observation)
            x.send(pack({"message_type": "feedback", "data": data} | rows))
        outside = time.perf_counter() - began - inside
    server.terminate()
    return ENVS * ROUNDS / outside


def plugrl():
    with serving("dummy-policy", "--policy.action-horizon", "1") as client:
        flags = f"--env.terminated-prob 0 --env.max-episode-steps {ROUNDS}"
        client.speed(f"dummy-v1 --num-envs {ENVS} {flags}")
        timing = client.summary()["timing"]
    inside = timing["env_step_s"] + timing["render_s"]
    return timing["env_steps"] / (timing["collect_time_s"] - inside)


def rows(name, repeats):
    [serve] = fastest(stock, [asyncio_server, threaded_server])
    ours, theirs = in_turns(repeats, plugrl, functools.partial(stock, serve))
    peer = f"Stock `websockets`, {serve.__name__.replace('_', ' ')}"
    yield Row(f"dummy-v1 images outside the env, {ENVS} envs", ours, peer, theirs, AIM)
