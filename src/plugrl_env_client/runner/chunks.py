"""Two ways to run chunks of actions until there is feedback to send."""

from dataclasses import replace

import numpy as np

from plugrl_env_client.runner.driver import Driver
from plugrl_env_client.runner.slots import Slots
from plugrl_protocol.messages import Feedback
from plugrl_protocol.rows import NO_ROWS, Rows


def run_together(driver: Driver, slots: Slots, rows: Rows, chunk: np.ndarray) -> Feedback:
    """Run every row's chunk to its end. A row whose episode ends early sits the rest out.

    The rows stay in step, so there is one round trip for each chunk however episodes end.
    """
    parts, horizon, steps = [], len(chunk), 0
    summed: np.ndarray = NO_ROWS.ids
    while rows.count:
        observation, rewards, terminated, truncated, info = driver.step(rows, chunk[steps])
        endings = slots.record(rows, rewards, terminated, truncated, info)
        summed = summed + rewards if steps else rewards
        steps += 1
        if steps == horizon:
            observation = driver.with_images(observation, rows.ids)
            parts.append(Feedback(rows, observation, summed, steps, endings))
            break
        if endings is not None:
            ended = endings.positions
            # Copied after drawing, since the env may draw into the same buffer each time.
            final = driver.with_images(observation.take(ended), rows.ids[ended])
            endings = replace(endings, positions=np.arange(len(ended)))
            final = final.take(endings.positions)
            parts.append(Feedback(Rows.of(rows.ids[ended]), final, summed[ended], steps, endings))
            going = ~(terminated | truncated)
            rows, summed, chunk = Rows.of(rows.ids[going]), summed[going], chunk[:, going]
    return Feedback.join(parts)


class Staggered:
    """For an env that can only step all its rows: each row keeps its own place in its own chunk."""

    def __init__(self, driver: Driver, slots: Slots) -> None:
        self._driver, self._slots = driver, slots
        self._all = Rows.span(0, count := driver.num_envs)
        at_rest = np.clip(0, *driver.action_space.bounds()).astype(driver.action_dtype)
        self._queue = np.broadcast_to(at_rest, (1, count, *at_rest.shape)).copy()
        self._done = np.zeros(count, np.int64)
        self._horizon = np.zeros(count, np.int64)
        self._summed = np.zeros(count)
        self.busy = np.zeros(count, bool)

    def load(self, rows: Rows, chunk: np.ndarray) -> None:
        if len(chunk) > len(self._queue):
            self._queue = np.resize(self._queue, (len(chunk), *self._queue.shape[1:]))
        self._queue[: len(chunk), rows.at] = chunk
        self._done[rows.at] = self._summed[rows.at] = 0
        self._horizon[rows.at] = len(chunk)
        self.busy[rows.at] = True

    def run(self) -> Feedback:
        """Step until at least one chunk ends."""
        driver, live = self._driver, Rows.of(self.busy.nonzero()[0])
        at = live.at
        while True:
            actions = self._queue[self._done * self.busy, self._all.ids]
            observation, rewards, terminated, truncated, info = driver.step(self._all, actions)
            endings = self._slots.record(
                live, rewards[at], terminated[at], truncated[at], info, whole_batch_info=True
            )
            self._done[at] += 1
            self._summed[at] += rewards[at]
            over = self.busy & (terminated | truncated | (self._done >= self._horizon))
            if len(ids := over.nonzero()[0]):
                break
        self.busy[ids] = False
        if endings is not None:
            endings = replace(endings, positions=np.searchsorted(ids, live.ids[endings.positions]))
        observation = driver.with_images(observation.take(ids), ids)
        return Feedback(Rows.of(ids), observation, self._summed[ids], self._done[ids], endings)
