"""Policy and algorithm plugins, and those in `examples/`."""

import re
import shutil
import sys
from dataclasses import dataclass

import pytest
from snippets import ROOT

from plugrl_protocol.errors import PlugRLError
from plugrl_server import registry
from plugrl_server.policy.configs import DummyPolicyConfig, PolicyConfig

PID, REINFORCE = (ROOT / "examples" / x for x in ("pid_policy.py", "reinforce_algorithm.py"))
OWN_NETWORK = """
from dataclasses import dataclass
from plugrl_server.algorithm.on_policy_algorithm import PPOConfig
from plugrl_server.policy.actor_critic import ActorCritic
from plugrl_server.policy.configs import CategoricalConfig
from plugrl_server.registry import register_algorithm, register_policy

class Stubborn(ActorCritic):
    def choose(self, *args):
        actions, notes = super().choose(*args)
        return actions * 0, notes

@register_policy("stubborn-policy")
class StubbornConfig(CategoricalConfig):
    network = staticmethod(Stubborn)

@register_algorithm("stubborn-ppo", quick={"global_steps": 128, "buffer_size": 128})
class StubbornPPO(PPOConfig):
    policy_class = StubbornConfig
"""


def install(folder, policies, algorithms):
    """As a package with entry points."""
    (info := folder / "site" / "mine-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1\n")
    lines = []
    for group, files in {"policies": policies, "algorithms": algorithms}.items():
        lines += [f"[plugrl.{group}]", *(f"{file.stem} = {file.stem}" for file in files)]
        for file in files:
            shutil.copy(file, info.parent)
    (info / "entry_points.txt").write_text("\n".join(lines))
    return {"PYTHONPATH": str(info.parent), "COLUMNS": "200"}


def test_a_policy_file_has_its_flags_and_plays(shell):
    helped = shell.start(f"plugrl-run-server {PID} eval --help")
    servers = {
        "good": shell.server(f"{PID} eval"),
        "bad": shell.server(f"{PID} eval --policy.kd -1"),
    }
    flags = "gym-v1 --env.name CartPole-v1 --num-envs 2 --runner.seed 0 --exp-name"
    for client in [shell.client(x.port, f"{flags} {name}") for name, x in servers.items()]:
        client.wait()
    assert shell.json("good/summary.json")["mean_return"] == 500
    assert shell.json("bad/summary.json")["mean_return"] < 20
    assert "--policy.kp" in helped.wait().out and "Gain on the pole's angle" in helped.out


@pytest.mark.slow
def test_entry_points_are_listed_with_their_flags_and_a_broken_one_is_skipped(shell):
    (broken := shell.folder / "broken.py").write_text("import no_such_library")
    site = install(shell.folder, [broken, PID], [REINFORCE])
    lines = [
        "plugrl-run-server",
        "plugrl-run-server pid-policy eval",
        "plugrl train probe-v1 reinforce",
    ]
    listing, policy, train = [shell.start(f"{line} --help", **site) for line in lines]
    assert re.search(r"pid-policy +Balances CartPole", listing.wait().out)
    assert re.search(r"reinforce +The plain policy gradient", listing.out)
    assert "Skip loading policy module broken: ModuleNotFoundError" in listing.err
    assert "--policy.ki" in policy.wait().out
    assert "--algo.gamma" in train.wait().out and "Discount for each chunk" in train.out
    assert re.search(r"algorithm:.*reinforce,\s+or", train.out, re.DOTALL)


@pytest.mark.slow
def test_the_example_algorithm_learns_resumes_and_is_scored_without_its_file(shell):
    flags = "--num-envs 16 --exp-name run"
    shell.run(f"plugrl train classic-v1 {REINFORCE} {flags} --algo.global-steps 32768")
    site = install(shell.folder, [], [REINFORCE])
    shell.run(
        f"plugrl train classic-v1 reinforce {flags} --algo.global-steps 65536 --resume", **site
    )
    rows = shell.rows("run/metrics.jsonl")
    assert [row["step"] for row in rows] == list(range(4096, 65537, 4096))
    assert rows[0]["rollout/reward"] < 30 and isinstance(rows[-1]["losses/policy"], float)
    shell.run("plugrl eval runs/run --total-episodes 32 --seed 0 --exp-name score")
    assert shell.json("score/summary.json")["mean_return"] > 300


@pytest.mark.slow
def test_a_network_of_ones_own_is_trained_and_scored(shell):
    (shell.folder / "stubborn.py").write_text(OWN_NETWORK)
    trained = shell.run("plugrl train classic-v1 stubborn.py quick --exp-name run")
    assert shell.json("run/server_config.json")["policy"] == "stubborn-policy"
    without = shell.start("plugrl eval runs/run")
    loaded = shell.start("""python -c 'import plugrl; plugrl.load_policy("runs/run")'""")
    shell.run(f"{trained.out.split('Score it with: ')[1]} --seed 0 --exp-name score")
    assert max(shell.episodes("score", "length")) <= (11,)  # It always pushes left.
    assert "holds a stubborn-policy; name its file with --policy.plugin" in without.error()
    assert "import the plugin that registers it first" in loaded.wait(1).err


@pytest.fixture
def policies(monkeypatch, tmp_path):
    """A registry with only the plugins of this test."""
    fresh = registry.Registry("policy", "no.such.group")
    monkeypatch.setattr(registry, "register_policy", fresh.register)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    yield fresh
    sys.modules.pop("a_plugin", None)


HEAD = """
from dataclasses import dataclass
from plugrl_server.policy.configs import CallableConfig
from plugrl_server.registry import register_policy
"""
TWO = """
@register_policy("one", default={"gain": 2}, long={"action_horizon": 8})
@dataclass
class One(CallableConfig):
    gain: int = 1
@register_policy("two")
class Two(One): pass
"""


def test_a_file_with_several_is_chosen_from_by_name(policies, tmp_path):
    (tmp_path / "a_plugin.py").write_text(HEAD + TWO)
    long = policies.find("a_plugin.py:one")["long"]
    assert (long.name, long.gain, long.action_horizon) == ("one", 2, 8)
    assert policies.find("a_plugin.py:two")["default"].gain == 1
    assert "Variants: long." in policies.listing()


@pytest.mark.parametrize(
    ("text", "word", "message"),
    [
        ("", "", "registers no policy: use @register_policy"),
        (TWO, "", "registers one, two; name one as a_plugin.py:<name>"),
        (TWO, ":three", "registers one, two"),
        (TWO.replace("@dataclass", ""), "", "One needs @dataclass"),
        (TWO.replace("(CallableConfig)", ""), "", "must inherit from a class of .*policy.configs"),
        (
            TWO.replace("@dataclass", "@dataclass(kw_only=True)").replace(" = 1", ""),
            "",
            "gain needs",
        ),
        ("def broken(:", "", "SyntaxError.*line 5"),
    ],
)
def test_a_faulty_file_gets_one_line(policies, tmp_path, text, word, message):
    (tmp_path / "a_plugin.py").write_text(HEAD + text)
    with pytest.raises(PlugRLError, match=message):
        policies.find(f"a_plugin.py{word}")


def test_a_name_is_replaced_only_on_request_whichever_is_imported_first(policies):
    @dataclass
    class Mine(PolicyConfig):
        pass

    policies.register("dummy-policy")(DummyPolicyConfig)
    with pytest.raises(PlugRLError, match=r"already registered by plugrl_server.*override=True"):
        policies.register("dummy-policy")(Mine)
    policies.register("dummy-policy", override=True)(Mine)
    policies.register("dummy-policy")(DummyPolicyConfig)
    assert isinstance(policies.find("dummy-policy")["default"], Mine)
