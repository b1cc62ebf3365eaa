"""`python-policy`."""

import contextlib
import http.client
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
from snippets import python_in
from support import PLUGINS, WAIT_S, PlainClient, relay, until

from plugrl_protocol import messages
from plugrl_protocol.errors import PlugRLError, Refusal
from plugrl_protocol.observation import Observation
from plugrl_protocol.spaces import ActionSpace
from plugrl_server.policy.base import ENV, START, EnvDescription
from plugrl_server.policy.configs import CallableConfig, PythonPolicyConfig

STALL, RAISE, EXIT, COMPLAIN, NAN, ALONE = range(1, 7)
BOX, CHOICE = ActionSpace.assumed(2, discrete=False), ActionSpace.assumed(3, discrete=True)


def serve(shell, name):
    return shell.server(f"python-policy eval --policy.target sample_callables:{name}")


def ask_together(shell, stack, port, orders):
    """Clients whose requests, one for each order, all arrive while the policy is busy."""
    blocker = stack.enter_context(PlainClient(port))
    blocker.ask([0], STALL)
    until((shell.folder / "stalled").exists)
    clients = [stack.enter_context(PlainClient(port)) for _ in orders]
    for client, order in zip(clients, orders, strict=True):
        client.ask([0, 1], order)
        assert client.socket.ping().wait(WAIT_S)  # And so its request has been read.
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=WAIT_S)) as web:
        web.request("GET", "/healthz")
        assert web.getresponse().status == 200
    (shell.folder / "go").touch()
    blocker.receive()
    return clients


def answers(client):
    return client.receive()["data"]["action"].tolist()


def test_clients_share_a_call_are_heard_during_it_and_fail_alone(shell):
    server = serve(shell, "obey")
    with contextlib.ExitStack() as stack:
        clients = ask_together(shell, stack, server.port, [10, 11, 12])
        assert [answers(x) for x in clients] == [[[[order, 6]] * 2] for order in (10, 11, 12)]

        good, *bad, nan = ask_together(shell, stack, server.port, [10, RAISE, EXIT, COMPLAIN, NAN])
        assert answers(good) == [[[10, 2]] * 2]
        for client in bad:  # The close is the first that they hear.
            assert client.closing() == (messages.SERVER_ERROR, messages.FAULT)
        assert "not finite" in nan.socket.recv(WAIT_S)
        assert nan.closing()[0] == messages.REFUSED

        clients = ask_together(shell, stack, server.port, [10, ALONE])
        assert [answers(x) for x in clients] == [[[[order, 2]] * 2] for order in (10, ALONE)]
        server.expect(r"(?s)failed on 2 requests together.*MemoryError: too many rows")
    assert server.stop().err.count('raise KeyError("a secret of the model")') == 1
    assert 'sys.exit("a secret' in server.err and 'raise PlugRLError("a secret' in server.err


def test_a_stateful_callable_is_not_asked_twice(shell):
    server = serve(shell, "obey_with_state")
    with contextlib.ExitStack() as stack:
        for client in ask_together(shell, stack, server.port, [10, RAISE]):
            assert client.closing()[0] == messages.SERVER_ERROR
        with PlainClient(server.port) as client:
            assert client.infer([0], value=10).tolist() == [[[10, 1]]]


def test_a_stateful_callable_follows_each_env_through_episodes_and_reconnects(shell):
    server = serve(shell, "Witness")
    flags = "probe-v1 --num-envs 3 --num-episodes 12 --runner.groups 2"
    with relay(server.port, cut_after=[3]) as cut, relay(server.port, features=[]) as plain:
        for client in [shell.client(port, flags) for port in (cut, plain)]:
            client.wait()
    until(lambda: sum("forgotten" in row for row in shell.rows("witness.jsonl")) == 3)
    seen, gone = set(), set()
    for row in shell.rows("witness.jsonl"):
        gone |= set(row.get("forgotten", ()))
        if "env" in row:
            assert (row["t"], row["start"]) == (2 * row["count"], row["t"] == 0)
            assert row["env"] not in gone and (row["start"] or row["env"] in seen)
            assert row["text"] == "probe"
            seen.add(row["env"])
    assert seen == gone and len(seen) == 9


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lean", "Smooth"])
def test_the_docs_callables_balance_cartpole_without_jax(shell, name):
    (shell.folder / "mine.py").write_text("\n".join(python_in("own-policy.md")))
    (shell.folder / "jax.py").write_text("raise SystemExit('JAX was imported')")
    target = f"python-policy eval --policy.target mine.py:{name}"
    port = shell.server(target, PYTHONPATH=str(shell.folder)).port
    shell.client(port, "classic-v1 --num-envs 8 --runner.seed 0 --exp-name score").wait()
    assert shell.json("score/summary.json")["mean_return"] > 400


@pytest.mark.slow
def test_a_wrong_shape_ends_our_client_with_one_line(shell):
    (shell.folder / "flat.py").write_text("def act(seen):\n    return seen['states']['a']")
    server = shell.server("python-policy eval --policy.target flat:act")
    line = shell.client(server.port, "probe-v1 --num-envs 2").error()
    assert "shape [2, 3], not [2, horizon, 3]" in line and "actions[:, None]" in line
    assert "Traceback" not in server.stop().err


@dataclass
class Given(CallableConfig):
    name = "given"
    call: Any = None

    def make(self):
        return self.call


def states(dtype=np.float32, shape=(2, 4)):
    return Observation({}, {"obs": np.ones(shape, dtype)})


def act(call, space, observation=None, **flags):
    observation = observation or states()
    policy = Given(call=call, **flags).start(None)
    actor = policy.actor_for(EnvDescription("env", observation, space))
    inputs = actor.inputs.select(observation) | {ENV: np.array([7, 9]), START: np.ones(2, bool)}
    return actor.act(inputs, np.array([3, 4], np.uint32))[0]


@pytest.mark.parametrize(
    ("space", "result", "message"),
    [
        (BOX, None, r"shape \[\], not \[2, horizon, 2\]"),
        (BOX, {"actions": np.zeros((2, 1, 2))}, r"shape \[\]"),
        (BOX, np.zeros((1, 2, 2)), r"shape \[1, 2, 2\]"),
        (BOX, np.zeros((2, 0, 2)), r"shape \[2, 0, 2\]"),
        (BOX, np.zeros((2, 1, 3)), r"shape \[2, 1, 3\]"),
        (BOX, np.full((2, 1, 2), np.inf), "not finite"),
        (BOX, np.full((2, 1, 2), "1"), "not finite numbers"),
        (BOX, np.full((2, 1, 2), 1j), "not finite numbers"),
        (CHOICE, [0, 1], r"actions\[:, None\]"),
        (CHOICE, [[0], [3]], "not one of 3"),
        (CHOICE, [[0], [0.5]], "not one of 3"),
        (None, np.zeros(2), r"not \[2, horizon, \.\.\.\]"),
    ],
)
def test_a_wrong_result_is_refused(space, result, message):
    with pytest.raises(Refusal, match=message):
        act(lambda observation: result, space)


@pytest.mark.parametrize(
    ("space", "result", "dtype"),
    [
        (CHOICE, [[True, False, True], [False, True, True]], np.int64),
        (CHOICE, [[2.0, 1.0, 0.0], [0.0, 1.0, 2.0]], np.int64),
        (BOX, np.arange(12, dtype=np.float16).reshape(2, 3, 2), np.float32),
        (BOX, np.arange(12).reshape(2, 3, 2), np.float32),
        (None, np.arange(6).reshape(2, 3), np.int64),
    ],
)
def test_a_chunk_is_cut_to_the_horizon_and_typed_for_the_env(space, result, dtype):
    chunk = act(lambda observation: result, space, action_horizon=2)
    assert chunk.dtype == dtype
    np.testing.assert_array_equal(chunk.swapaxes(0, 1), np.array(result)[:, :2])


def test_the_callable_sees_the_observation_as_the_env_gave_it():
    image, grid = np.ones((2, 3, 5, 3), np.uint8), np.arange(12, dtype=np.int16).reshape(2, 2, 3)

    def call(observation, seeds, action_space):
        np.testing.assert_array_equal(observation["images"]["a/b"], image, strict=True)
        np.testing.assert_array_equal(observation["states"]["grid"], grid, strict=True)
        assert observation["text"].tolist() == ["left", "right"] and action_space == CHOICE
        return seeds[:, None] - 3

    observation = Observation({"a/b": image}, {"grid": grid}, ["left", "right"])
    assert act(call, CHOICE, observation).tolist() == [[0, 1]]


def test_arguments_are_found_behind_a_module_that_passes_them_on():
    class Module:
        def __call__(self, *args, **keywords):
            return self.forward(*args, **keywords)

        def forward(self, observation, env_ids):
            return env_ids[:, None]

    class Wrapper:
        def __call__(self, observation, env_ids):
            return self.forward(env_ids)

        def forward(self, x):
            return x[:, None]

    assert act(Module(), None).tolist() == act(Wrapper(), None).tolist() == [[7, 9]]


def test_only_alike_clients_share_a_batch_and_none_may_change_its_form():
    policy = Given(call=len).start(None)
    forms = [(states(), BOX), (states(shape=(9, 4)), BOX), (states(), CHOICE), (states(int), BOX)]
    first, more_rows, *others = (policy.actor_for(EnvDescription("env", *x)) for x in forms)
    assert first is more_rows and len({first, *others}) == 3
    for actor, observation, message in [
        (first, states(shape=(2, 2, 2)), "does not fit"),
        (first, Observation({}, {"obs": np.full((2, 4), np.nan)}), "state obs is not finite"),
        (first, Observation({}, states().states, "x" * 20_000), "text is longer"),
        (others[1], states(), "changed from int64 to float32"),
    ]:
        with pytest.raises(Refusal, match=message):
            actor.inputs.select(observation)


def test_a_restarted_policy_is_the_same_only_if_it_says_so():
    def call(observation):
        raise NotImplementedError

    def fingerprints():
        return {Given(call=call).start(None).fingerprint() for _ in range(2)}

    assert len(fingerprints()) == 2
    call.policy_id = "v1"
    assert len(before := fingerprints()) == 1
    call.policy_id = "v2"
    assert fingerprints() != before


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("", "must be MODULE:NAME or FILE.py:NAME"),
        ("mine.py", "must be MODULE:NAME or FILE.py:NAME"),
        ("absent.py:act", "There is no policy file"),
        ("absent:act", "No module named 'absent'"),
        ("unloadable.py:act", r"ZeroDivisionError.*unloadable.py:1"),
        ("sample_callables:absent", "has no absent"),
        ("sample_callables:STALL", "int, which cannot be called"),
        ("sample_callables:NeedsWeights", "without arguments.*'weights'"),
        ("sample_callables:needs_more", "on request env_ids.*'temperature'"),
    ],
)
def test_a_bad_target_is_named(monkeypatch, tmp_path, target, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(PLUGINS)])
    (tmp_path / "unloadable.py").write_text("1 / 0")
    with pytest.raises(PlugRLError, match=message):
        PythonPolicyConfig(target=target).start(None)


@pytest.mark.slow
def test_pretended_updates_take_envs_that_observe_different_things(shell):
    target = "--policy.target sample_callables:obey"
    server = shell.server(f"python-policy dummy {target} --algo.fake-learn-freq 3 --exp-name s")
    with PlainClient(server.port, size=4) as one, PlainClient(server.port, size=5) as other:
        for client in (one, other, one):
            client.infer([0, 1])
            client.feedback([0, 1])
        assert one.infer([0, 1]).shape == (1, 2, 2)
    server.stop()
    assert [row["step"] for row in shell.rows("s/metrics.jsonl")] == [3, 6]
