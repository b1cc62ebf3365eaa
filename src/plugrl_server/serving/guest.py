"""An openpi client: it gets actions, and has no episodes and no part in training."""

import numpy as np

from plugrl_protocol.observation import Observation
from plugrl_protocol.rows import MAX_ENVS, Rows
from plugrl_protocol.seeds import KEY_STRIDE
from plugrl_server.policy.base import ENV, START, Actor, Arrays
from plugrl_server.policy.callables import WholeInputs

ONE_ROW = Rows.span(0, 1)


class Guest:
    """Offers what the server needs of a `Session`. To a policy it is one env in one episode."""

    process_id, has_tickets = 0, False
    actor: Actor

    def __init__(self, number: int, key: np.ndarray) -> None:
        self.envs, self._key = np.array([number * MAX_ENVS]), key.astype(np.uint32)
        self.is_stepping, self._is_new = True, True
        self._inputs: Arrays = {}

    @property
    def held_bytes(self) -> int:
        return sum(x.nbytes for x in self._inputs.values())

    def ask(self, actor: Actor, observation: Observation) -> None:
        self.actor, wanted, states = actor, actor.inputs.states, observation.states
        # openpi's clients have their own name for the one state that they send.
        if len(wanted) == len(states) == 1 and not isinstance(actor.inputs, WholeInputs):
            observation.states = dict(zip(wanted, states.values(), strict=True))
        seen = actor.inputs.select(observation)
        self._inputs = {name: np.atleast_1d(x) for name, x in seen.items()}
        if actor.knows_rows:
            self._inputs |= {ENV: self.envs, START: np.array([self._is_new])}
        self.is_stepping = False

    def inputs(self, rows: Rows) -> tuple[Arrays, np.ndarray]:
        return self._inputs, self._key

    def acted(self, group: int, rows: Rows, notes: Arrays) -> None:
        self._key, self._is_new, self.is_stepping = self._key + KEY_STRIDE, False, True

    def assign(self, group: int) -> None:
        return None

    def close(self) -> None:
        if not self._is_new:
            self.actor.forget(self.envs)
