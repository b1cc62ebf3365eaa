"""The server's loop: read what has arrived, update if it is time, and act for whoever waits."""

import time
from typing import Any

import numpy as np

from plugrl_protocol import messages
from plugrl_protocol.common.command import Signals
from plugrl_protocol.messages import Feedback, Infer
from plugrl_protocol.observation import Observation, join_arrays
from plugrl_protocol.switchboard import Switchboard
from plugrl_server.config import ServerConfig
from plugrl_server.policy.base import Arrays
from plugrl_server.run import Run
from plugrl_server.serving.guest import ONE_ROW, Guest
from plugrl_server.serving.host import NO_ACTIONS, TICK_S, Host, Peer, Request, client_log
from plugrl_server.serving.session import Session

_BATCH_WAIT_S = 0.01
_SLOW_ACT_S, _WAIT_SHARE = 0.005, 0.25
"""A policy that takes this long is worth waiting a share of its time for a fuller batch."""
Client = Session | Guest
Batch = list[Request[Client]]


class Server(Host[Client]):
    def __init__(
        self, board: Switchboard, run: Run, config: ServerConfig[Any, Any], signals: Signals
    ) -> None:
        self._run, self._config, self._signals = run, config, signals
        self._requests: Batch = []
        self._batch_due_at: float | None = None
        self._act_s, self._hoard_s = 0.0, config.hoard_timeout
        super().__init__(board, config, run.is_private)

    def serve(self) -> None:
        """Until the run is finished."""
        run = self._run
        while not run.is_finished:
            self._listen(TICK_S if self._batch_due_at is None else 0.001)
            while run.buffer.is_full and not run.is_finished:
                self._signals.check()
                run.update()
            if self._requests and not run.is_finished:
                self._answer()
            run.buffer.settle()

    def _metadata(self) -> dict[str, Any]:
        return self._run.metadata()

    def _tick(self) -> None:
        super()._tick()
        self._signals.check()
        self._run.tick()
        self._end_overdue()

    def _take_feedback(self, session: Client, feedback: Feedback) -> None:
        assert isinstance(session, Session)
        source = session.process_id, feedback.group
        self._run.collect(source, feedback.rows.count, *session.feedback(feedback))

    def _take_infer(self, peer: Peer[Client], infer: Infer, is_packed: bool) -> None:
        if peer.session is None:
            peer.session = self._run.admit(peer.number, infer)
            # A few small messages can ask for more than --max-buffered-mib between two ticks.
            peer.session.on_growth = self._tick_soon
            self._tick_soon()
        else:
            assert isinstance(peer.session, Session)
            peer.session.infer(infer)
        self._requests.append(
            Request(peer, peer.session, infer.group, infer.rows, infer.idle, is_packed)
        )

    def _take_guest(self, peer: Peer[Client], observation: Observation) -> None:
        guest = peer.session = peer.session or self._run.admit_guest(peer.number)
        assert isinstance(guest, Guest)
        guest.ask(self._run.actor_for_guest(observation), observation)
        self._requests.append(Request(peer, guest, 0, ONE_ROW, None, False))

    def _leave(self, session: Client) -> None:
        self._requests = [request for request in self._requests if request.session is not session]
        self._batch_due_at = None
        self._run.release(session)

    def _answer(self) -> None:
        """Act for every request that may go ahead, in as few batches as the run allows."""
        if (self._config.mini_infer_batch_size or self._act_s > _SLOW_ACT_S) and self._holds_back():
            return
        run, requests, self._requests, self._batch_due_at = self._run, self._requests, [], None
        batches: dict[object, Batch] = {}
        for request in requests:
            session = request.session
            if not run.buffer.wants((session.process_id, request.group)):
                self._requests.append(request)
                continue
            if run.assigns:
                request.assignment = session.assign(request.group)
            if request.rows.count:
                # Rounding depends on a batch's size, so a run that must repeat keeps groups apart.
                key = id(request) if run.is_repeatable else session.actor
                batches.setdefault(key, []).append(request)
            elif request.idle is None or request.assignment is not None:
                self._reply(request, NO_ACTIONS, {})
            else:
                self._requests.append(request)  # The group rests until there is an episode for it.
        for batch in batches.values():
            self._try(batch)

    def _try(self, batch: Batch) -> None:
        began, failure = time.monotonic(), None
        try:
            chunk, notes = self._act(batch)
        except Exception as error:
            failure = error  # Dealt with outside, or each later traceback would include this one.
        if failure is not None:
            return self._try_alone(batch, failure)
        # Slowly up and at once down, so that one compilation does not make the policy seem slow.
        self._act_s = min(time.monotonic() - began, 2 * self._act_s + _SLOW_ACT_S / 2)
        if len(batch) == 1:
            return self._reply(batch[0], chunk, notes)
        start = 0
        for request in batch:
            part = slice(start, start := start + request.rows.count)
            self._reply(request, chunk[:, part], {name: x[part] for name, x in notes.items()})
        return None

    def _try_alone(self, batch: Batch, failure: Exception) -> None:
        """So that only the culprit goes. A policy with state must not see a step twice."""
        for request in batch:
            if len(batch) == 1 or request.session.actor.is_stateful:
                self._blame(request.peer, failure)
            elif not request.peer.is_gone:
                self._try([request])
        if not any(request.peer.is_gone for request in batch):
            problem = "The policy failed on %d requests together, and served each alone"
            client_log.warning(problem, len(batch), exc_info=failure)

    def _act(self, batch: Batch) -> tuple[np.ndarray, Arrays]:
        if self._run.act_delay_s:
            time.sleep(self._run.act_delay_s)
        first = batch[0]
        if len(batch) == 1:
            return first.session.actor.act(*first.session.inputs(first.rows))
        inputs, keys = zip(*(x.session.inputs(x.rows) for x in batch), strict=True)
        return first.session.actor.act(join_arrays(inputs), np.concatenate(keys))

    def _reply(self, request: Request[Client], chunk: np.ndarray, notes: Arrays) -> None:
        self._send(request, chunk)
        request.session.acted(request.group, request.rows, notes)

    def _holds_back(self) -> bool:
        """Whether to wait for a fuller batch, which is only worth it while others may yet ask."""
        rows, wanted = sum(x.rows.count for x in self._requests), self._config.mini_infer_batch_size
        if self._run.is_repeatable or not 0 < rows < (wanted or np.inf):
            return False
        wait_s = max(_BATCH_WAIT_S if wanted else 0, _WAIT_SHARE * self._act_s)
        self._batch_due_at = self._batch_due_at or self._now + wait_s
        # One that has been away for long is in no hurry, and a second group is meant to overlap.
        since, waiting = self._now - 2 * wait_s - self._act_s, {x.peer for x in self._requests}
        others = (peer for peer in self._stepping() if peer not in waiting)
        # Past that, a row is still worth waiting for as long as its share of a call would take.
        worth_until = max(peer.heard_at for peer in waiting) + min(wait_s, self._act_s / rows)
        is_early = self._now < max(self._batch_due_at, worth_until)
        return is_early and any(peer.heard_at > since for peer in others)

    def _stepping(self) -> list[Peer[Client]]:
        return [peer for peer in self._peers.values() if peer.session and peer.session.is_stepping]

    def _end_overdue(self) -> None:
        timeout = self._config.feedback_wait_timeout
        if timeout is None and not self._run.lacks_episodes:
            return
        for peer in self._stepping():
            if not isinstance(peer.session, Session):
                continue  # A guest owes no feedback.
            silence = self._now - peer.heard_at
            is_hoarding = silence > self._hoard_s and peer.session.has_tickets
            is_missed = is_hoarding and self._has_takers(peer)
            if is_missed or silence > (timeout or np.inf):
                self._hoard_s *= 1 + is_missed  # In case that all clients are so slow.
                problem = f"sent no feedback for {silence:.0f} s"
                self._dismiss(peer, problem, messages.FEEDBACK_TIMEOUT)

    def _has_takers(self, silent: Peer[Client]) -> bool:
        """Whether another client could play the episodes that the run waits for."""
        resting = {request.peer for request in self._requests}
        players = (peer for peer in self._peers.values() if isinstance(peer.session, Session))
        others = (peer for peer in players if peer is not silent)
        return any(peer in resting or peer.heard_at > self._now - self._hoard_s for peer in others)
