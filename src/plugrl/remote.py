"""A Gymnasium vector env whose envs are PlugRL clients."""

import contextlib
import logging
import shlex
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from plugrl.own_client import OwnClient
from plugrl_protocol import messages
from plugrl_protocol.errors import PlugRLError
from plugrl_protocol.spaces import ActionSpace
from plugrl_protocol.switchboard import Switchboard
from plugrl_server.policy.base import Arrays
from plugrl_server.serving.listener import Listener
from plugrl_server.serving.options import ListenOptions
from plugrl_server.serving.remote import Outcome, RemoteRows

_log = logging.getLogger(__name__)
_SAY_EVERY_S = 10
_MODES = {x: mode for mode in AutoresetMode for x in (mode, mode.value) if mode.name != "DISABLED"}


class RemoteVectorEnv(VectorEnv):
    """Listens for clients, and returns once the first has shown the spaces.

    `client` is the command line of one to start on this machine, from its env id on. `keys` chooses
    among the states and images. A call waits `timeout` seconds for the clients, and `listen` takes
    the server's flags, such as `host`, `port` and `tls_cert`.
    """

    def __init__(
        self,
        num_envs: int,
        client: str | None = None,
        *,
        keys: str | Sequence[str] = (),
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        timeout: float = 600,
        **listen: Any,
    ) -> None:
        if not (isinstance(num_envs, int | np.integer) and num_envs >= 1):
            raise PlugRLError(f"num_envs must be a whole number from 1 up, not {num_envs!r}")
        if autoreset_mode not in _MODES:
            raise PlugRLError(f"autoreset_mode must be NextStep or SameStep, not {autoreset_mode}")
        if not timeout > 0:
            raise PlugRLError(f"timeout must be positive, not {timeout}")
        self.num_envs = num_envs = int(num_envs)
        self.metadata = {"autoreset_mode": _MODES[autoreset_mode]}
        self._rests = _MODES[autoreset_mode] is AutoresetMode.NEXT_STEP
        self._is_reset = False
        keys = (keys,) if isinstance(keys, str) else tuple(keys)
        is_alone = client is not None and "port" not in listen
        options = ListenOptions(**listen | {"port": 0} if is_alone else listen)

        # Nothing on the stack refers to this env, so one that is dropped unclosed ends too.
        stack, last = contextlib.ExitStack(), contextlib.ExitStack()
        self._end = weakref.finalize(self, stack.close)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._end)
            stack.enter_context(last)
            listener = stack.enter_context(contextlib.closing(Listener(options)))
            self.address, board = listener.address, Switchboard(options.buffered_bytes)
            stack.callback(board.close, messages.GOING_AWAY, messages.STOP)
            board.listen(listener.fileno(), listener.accept)
            watch = _Watch(self.address, num_envs, timeout)
            self._rows = RemoteRows(board, options, num_envs, keys, self._rests, watch, is_alone)
            if client is not None:
                url = f"{'wss' if options.tls_cert else 'ws'}://{self.address}"
                watch.client = OwnClient(_words(client), url, num_envs, is_alone)
                last.callback(watch.client.close)
            self._rows.wait_for_spaces()
            on_failure.pop_all()

        assert self._rows.action_space is not None
        self.single_action_space = _as_space(self._rows.action_space)
        spaces: dict[str, Any] = {key: _box(x) for key, x in self._rows.observations.items()}
        self.single_observation_space = (
            gym.spaces.Dict(spaces) if len(spaces) > 1 else _only(spaces)
        )
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.observation_space = batch_space(self.single_observation_space, num_envs)

    def __enter__(self) -> "RemoteVectorEnv":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self._require_open()
        is_seed = isinstance(seed, int | np.integer) and 0 <= seed < 2**63
        if options or not (seed is None or is_seed):
            raise PlugRLError("Remote envs reset together, with one seed from 0 up, and no options")
        seed, self._is_reset = None if seed is None else int(seed), False
        super().reset(seed=seed)
        self._rows.reset(seed)
        self._is_reset = True
        return observation_at(self._rows.observations, slice(None)), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        self.send(actions)
        observation, outcome = self.receive()
        info: dict[str, Any] = {}
        for row in outcome.ended.nonzero()[0].tolist():
            last = last_info(outcome, row)
            if not self._rests:
                last = {"final_obs": observation_at(outcome.final, row), "final_info": last}
            self._add_info(info, last, row)
        return observation, outcome.rewards, outcome.terminated, outcome.truncated, info

    def send(self, actions: Any) -> None:
        """The first half of `step`."""
        self._require_open()
        if not self._is_reset:
            raise PlugRLError("Call reset first, also after a call that was interrupted")
        actions, self._is_reset = self._checked(np.asarray(actions)), False
        self._rows.send(actions)

    def receive(self) -> tuple[Any, Outcome]:
        outcome, self._is_reset = self._rows.receive(), True
        return observation_at(self._rows.observations, slice(None)), outcome

    def close_extras(self, **kwargs: Any) -> None:
        if hasattr(self, "_end"):  # Some versions of Gymnasium also close an env that never began.
            self._end()

    def _require_open(self) -> None:
        if self.closed:
            raise PlugRLError("The env is closed; make another")

    def _checked(self, actions: np.ndarray) -> np.ndarray:
        """Continuous actions may be out of bounds, as with Gymnasium's own vector envs."""
        space = self.action_space
        if actions.shape != space.shape or actions.dtype.kind not in "biuf":
            raise PlugRLError(
                f"Actions must be numbers of shape {space.shape}, "
                f"not {actions.dtype} of shape {actions.shape}"
            )
        with np.errstate(all="ignore"):
            cast = actions.astype(space.dtype)
        if cast.dtype.kind == "f":
            if not np.isfinite(cast).all():
                raise PlugRLError("An action is not finite")
        elif (cast != actions).any() or not space.contains(cast):
            raise PlugRLError(f"An action is not in {self.single_action_space}")
        return cast


@dataclass
class _Watch:
    """Speaks up in a long wait, and ends one that is hopeless."""

    address: str
    num_envs: int
    timeout: float
    client: OwnClient | None = None
    _said_after: float = 0

    def __call__(self, seconds: float, lacking: int) -> None:
        if lacking and self.client and (why := self.client.failure()):
            raise PlugRLError(f"The client has ended: {why}")
        what = f"{lacking} of {self.num_envs} envs have no client at {self.address}"
        if seconds > self.timeout:
            what = what if lacking else "A client has not answered"
            raise PlugRLError(f"{what} after the timeout of {self.timeout:g} s")
        if seconds < self._said_after:
            self._said_after = 0  # This is another wait.
        if lacking and seconds > 6 * self._said_after + _SAY_EVERY_S:
            self._said_after = seconds
            _log.warning("%s; waiting for plugrl-run-env-client", what)


def observation_at(tables: Arrays, at: int | slice) -> Any:
    parts = {key: table[at].copy() for key, table in tables.items()}
    return parts if len(parts) > 1 else _only(parts)


def last_info(outcome: Outcome, row: int) -> dict[str, Any]:
    """What is known of an episode that has just ended."""
    if outcome.lost[row]:
        return {"lost": True}
    return {} if np.isnan(outcome.success[row]) else {"is_success": bool(outcome.success[row])}


def _words(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except (ValueError, AttributeError) as error:
        raise PlugRLError(f"client must be a command line in one string: {error}") from None


def _only(parts: dict[str, Any]) -> Any:
    return next(iter(parts.values()))


def _box(table: np.ndarray) -> gym.spaces.Box:
    low, high = (0, 1) if table.dtype == bool else (-np.inf, np.inf)
    if table.dtype.kind in "iu":
        low, high = np.iinfo(table.dtype).min, np.iinfo(table.dtype).max
    return gym.spaces.Box(low, high, table.shape[1:], table.dtype.type)


def _as_space(space: ActionSpace) -> gym.Space[Any]:
    low, high = space.bounds()
    if not space.discrete:
        return gym.spaces.Box(low.astype(np.float32), high.astype(np.float32))
    if not space.shape:
        return gym.spaces.Discrete(space.dim, start=int(low))
    return gym.spaces.MultiDiscrete((high - low + 1).astype(int), start=low.astype(int))
