"""Plays our side of a conversation against an openpi server, which takes one row at a time."""

import collections
import time
from collections.abc import Callable

import numpy as np

from plugrl_env_client.config import ClientConfig
from plugrl_protocol import openpi
from plugrl_protocol.errors import PlugRLError
from plugrl_protocol.messages import Action, Feedback, Infer
from plugrl_protocol.observation import Observation

_LIBERO_REPLAN_STEPS = 5
_TICK_S = 0.1


class OpenPi:
    def __init__(
        self,
        config: ClientConfig[object],
        is_libero: bool,
        action_shape: tuple[int, ...],
        send: Callable[[list[bytes]], None],
        receive: Callable[[], bytes],
        on_wait: Callable[[], None],
    ) -> None:
        self._on_wait = on_wait
        self._shape, self._send, self._receive = action_shape, send, receive
        options = config.openpi
        is_libero = options.preset == "libero" or (options.preset is None and is_libero)
        self._keys = options.mapping() or (openpi.LIBERO if is_libero else None)
        self.replan_steps = config.runner.replan_steps or (
            _LIBERO_REPLAN_STEPS if is_libero else None
        )
        self._standing: dict[int, bytes] = {}
        """By slot, the request for the observation that it stands at."""
        self._asked: collections.deque[Infer] = collections.deque()
        self._unsent: collections.deque[bytes] = collections.deque()
        self._is_due = False

    def send(self, feedback: Feedback | None, infer: Infer | None) -> None:
        if feedback is not None:
            self._note(feedback.rows.ids, feedback.observation)
        if infer is not None:
            if infer.fresh is not None:
                self._note(infer.rows.ids[infer.fresh.positions], infer.fresh.observation)
            self._unsent.extend(self._standing[slot] for slot in infer.rows.ids.tolist())
            self._asked.append(infer)
            self._pump()

    def receive(self) -> Action:
        infer, chunks = self._asked.popleft(), []
        tick_at = time.monotonic() + _TICK_S
        for _ in range(infer.rows.count):
            chunks.append(self._fitted(openpi.decode_reply(self._receive()))[: self.replan_steps])
            self._is_due = False
            self._pump()
            # Many rows take long though no reply does, and the worker must not seem hung.
            if (now := time.monotonic()) > tick_at:
                tick_at = now + _TICK_S
                self._on_wait()
        horizon = min(map(len, chunks))
        return Action(np.stack([chunk[:horizon] for chunk in chunks], axis=1), infer.group)

    def _note(self, slots: np.ndarray, observation: Observation) -> None:
        keys = self._keys or openpi.flat_keys(observation)
        requests = openpi.encode_requests(observation, len(slots), keys)
        self._standing.update(zip(slots.tolist(), requests, strict=True))

    def _pump(self) -> None:
        """Never ahead: a server with a request at hand reads no pong, and then hangs up on us."""
        if self._unsent and not self._is_due:
            self._send([self._unsent.popleft()])
            self._is_due = True

    def _fitted(self, actions: np.ndarray) -> np.ndarray:
        if not len(actions) or actions[0].size != np.prod(self._shape):
            raise PlugRLError(
                f"The policy does not fit the env: the openpi server sent actions of shape "
                f"{list(actions.shape)}, not {['horizon', *self._shape]}"
            )
        return actions.reshape(len(actions), *self._shape)
