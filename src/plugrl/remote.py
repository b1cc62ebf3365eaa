"""A Gymnasium vector env whose envs are PlugRL clients."""

import contextlib
import logging
import shlex
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from plugrl_protocol import messages
from plugrl_protocol.errors import PlugRLError
from plugrl_protocol.spaces import ActionSpace
from plugrl_protocol.switchboard import Switchboard
from plugrl_server.policy.base import Arrays
from plugrl_server.serving.listener import Listener
from plugrl_server.serving.options import ListenOptions
from plugrl_server.serving.remote import Outcome, RemoteRows

_log = logging.getLogger(__name__)
_SAY_AFTER_S, _GRACE_S = 10, 10


class RemoteVectorEnv(VectorEnv):
    """Listens for clients, and returns once the first has shown the spaces.

    `client` is the command line of one to start on this machine, from its env id on. `keys` chooses
    among the states and images. A call waits `timeout` seconds for clients that are lacking, and
    `listen` takes the server's flags, such as `host`, `port` and `tls_cert`.
    """

    def __init__(
        self,
        num_envs: int,
        client: str | None = None,
        keys: Sequence[str] | None = None,
        timeout: float = 600,
        **listen: Any,
    ) -> None:
        if num_envs < 1:
            raise PlugRLError(f"num_envs must be at least 1, not {num_envs}")
        self.num_envs, self._timeout = num_envs, timeout
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self._client: subprocess.Popen[bytes] | None = None
        self._is_reset = self._has_said = False
        options = ListenOptions(**{"port": 0} | listen if client else listen)
        with contextlib.ExitStack() as stack:
            stack.callback(self._end_client)
            listener = stack.enter_context(contextlib.closing(Listener(options)))
            self.address, board = listener.address, Switchboard(options.buffered_bytes)
            stack.callback(board.close, messages.GOING_AWAY, messages.STOP)
            board.listen(listener.fileno(), listener.accept)
            self._rows = RemoteRows(
                board, options, num_envs, tuple(keys) if keys else None, self._wait
            )
            if client is not None:
                command = [sys.executable, "-m", "plugrl_env_client", *shlex.split(client)]
                where = ["--server-host", options.host, "--server-port", str(listener.port)]
                # In a session of its own, so that it outlasts a Ctrl-C that the trainer handles.
                self._client = subprocess.Popen(
                    command + where, stdin=subprocess.DEVNULL, start_new_session=True
                )
            self._rows.wait_for_spaces()
            self._stack = stack.pop_all()

        assert self._rows.action_space is not None
        self.single_action_space = _as_space(self._rows.action_space)
        spaces: dict[str, gym.Space[Any]] = {
            k: _box(x[0]) for k, x in self._rows.observations.items()
        }
        self.single_observation_space = (
            gym.spaces.Dict(spaces) if len(spaces) > 1 else _only(spaces)
        )
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.observation_space = batch_space(self.single_observation_space, num_envs)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if options or not (
            seed is None or (isinstance(seed, int | np.integer) and 0 <= seed < 2**63)
        ):
            raise PlugRLError(
                "Remote envs reset all together, with one seed from 0 up, and no options"
            )
        self._rows.reset(None if seed is None else int(seed))
        self._is_reset = True
        return self.observation_at(self._rows.observations, slice(None)), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        self.send(actions)
        observation, outcome = self.receive()
        info: dict[str, Any] = {}
        for row in (outcome.terminated | outcome.truncated).nonzero()[0].tolist():
            final = {
                "final_obs": self.observation_at(outcome.final, row),
                "final_info": last_info(outcome, row),
            }
            self._add_info(info, final, row)
        return observation, outcome.rewards, outcome.terminated, outcome.truncated, info

    def send(self, actions: Any) -> None:
        """The first half of `step`."""
        if not self._is_reset:
            raise PlugRLError("Call reset first, also after a call that was interrupted")
        actions, space = np.asarray(actions), self.action_space
        if actions.shape != space.shape or not np.isfinite(actions).all():
            raise PlugRLError(
                f"Expected finite actions of shape {space.shape}, not {actions!r:.200}"
            )
        if not (isinstance(space, gym.spaces.Box) or space.contains(actions)):
            raise PlugRLError(f"The actions {actions!r:.200} are not in {self.single_action_space}")
        self._is_reset = False
        self._rows.send(actions)

    def receive(self) -> tuple[Any, Outcome]:
        outcome, self._is_reset = self._rows.receive(), True
        return self.observation_at(self._rows.observations, slice(None)), outcome

    @staticmethod
    def observation_at(tables: Arrays, at: int | slice) -> Any:
        parts = {key: table[at].copy() for key, table in tables.items()}
        return parts if len(parts) > 1 else _only(parts)

    def close_extras(self, **kwargs: Any) -> None:
        self._stack.close()

    def _wait(self, seconds: float, lacking: int) -> None:
        if not lacking:
            self._has_said = False
            return
        what = f"{lacking} of {self.num_envs} envs have no client at {self.address}"
        if self._client and (code := self._client.poll()) is not None:
            raise PlugRLError(f"{what}: the one that was started exited with {code}")
        if seconds > self._timeout:
            raise PlugRLError(f"{what} after {self._timeout:g} s")
        if seconds > _SAY_AFTER_S and not self._has_said:
            _log.warning("%s; start plugrl-run-env-client with as many", what)
            self._has_said = True

    def _end_client(self) -> None:
        if self._client is not None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._client.wait(_GRACE_S if self._is_reset else 0.1)
            self._client.terminate()
            self._client.wait()


def last_info(outcome: Outcome, row: int) -> dict[str, Any]:
    """What is known of an episode that has just ended."""
    if outcome.lost[row]:
        return {"lost": True}
    info: dict[str, Any] = {
        "episode": {"r": float(outcome.returns[row]), "l": int(outcome.lengths[row])}
    }
    return (
        info
        if np.isnan(outcome.success[row])
        else info | {"is_success": bool(outcome.success[row])}
    )


def _only(parts: dict[str, Any]) -> Any:
    return next(iter(parts.values()))


def _box(sample: np.ndarray) -> gym.spaces.Box:
    low, high = (0, 1) if sample.dtype == bool else (-np.inf, np.inf)
    if sample.dtype.kind in "iu":
        low, high = np.iinfo(sample.dtype).min, np.iinfo(sample.dtype).max
    return gym.spaces.Box(low, high, sample.shape, sample.dtype.type)


def _as_space(space: ActionSpace) -> gym.Space[Any]:
    low, high = space.bounds()
    if not space.discrete:
        return gym.spaces.Box(low.astype(np.float32), high.astype(np.float32))
    if not space.shape:
        return gym.spaces.Discrete(space.dim, start=int(low))
    return gym.spaces.MultiDiscrete((high - low + 1).astype(int), start=low.astype(int))
