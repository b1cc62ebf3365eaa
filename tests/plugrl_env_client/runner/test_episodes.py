"""What a client records."""

import numpy as np
import pytest
from support import PLUGINS, relay, until

from plugrl_protocol.seeds import EpisodeSeeds


def test_the_files_of_a_run(shell, dummy_port):
    client = shell.client(dummy_port, "PROBE-v1 --num-envs 3 --num_episodes 7 --exp-name a").wait()
    assert "Server metadata: {" in client.out and "runs/a" in client.out and "7/7" in client.err
    rows, summary = shell.episodes("a"), shell.json("a/summary.json")
    assert [row["episode"] for row in rows] == list(range(7))
    for row in rows:
        assert row["return"] == row["length"] == 3 + 2 * row["env"]
        assert (row["terminated"], row["success"], row["process"]) == (True, None, 0)
    lengths = [row["length"] for row in rows]
    assert (summary["episodes"], summary["errors"], summary["env_steps"]) == (7, 0, sum(lengths))
    assert summary["mean_return"] == pytest.approx(np.mean(lengths))
    assert summary["success_rate"] is None
    timing = summary["timing"]
    assert summary["steps_per_second"] == pytest.approx(sum(lengths) / timing["collect_time_s"])
    config = shell.json("a/client_config.json")
    assert config["format_version"] == 1 and config["seed"] == config["settings"]["runner"]["seed"]
    assert "Server metadata" in shell.path("a/logs/client.log").read_text()


@pytest.mark.parametrize(
    "env",
    [
        "dummy-v1 --env.img-width 8 --env.terminated-prob 0.1",
        pytest.param("classic-v1", marks=pytest.mark.slow),
    ],
)
def test_the_layout_changes_no_episode(shell, dummy_port, env):
    layouts = {
        "one": "--total-episodes 11",
        "many": "--total-episodes 11 --num-envs 32",
        "groups": "--total-episodes 11 --num-envs 5 --runner.groups 3 --no-reuse-feedback-obs",
        "procs": "--total-episodes 11 --num-envs 2 --num-procs 3",
        "alone": "--runner.first-episode 6 --num-episodes 1",
    }
    for name, flags in layouts.items():
        shell.client(dummy_port, f"{env} {flags} --runner.seed 4 --exp-name {name}").wait()
    expected = shell.episodes("one", "episode", "return", "length")
    assert len(expected) == 11 and len({row[1] for row in expected}) > 5
    for name in ("many", "groups", "procs"):
        assert shell.episodes(name, "episode", "return", "length") == expected
    assert shell.episodes("alone", "episode", "return", "length") == [expected[6]]
    assert all(episode % 3 == p for episode, p in shell.episodes("procs", "episode", "process"))


@pytest.mark.parametrize("envs", [1, 7, 64])
def test_long_episodes_count_as_much_as_short_ones(shell, dummy_port, envs):
    flags = f"luck-v1 --num-envs {envs} --num-episodes 20 --runner.seed 1 --exp-name a"
    shell.client(dummy_port, flags).wait()
    wins = (EpisodeSeeds(1)(np.arange(20)) % 2 == 0).tolist()
    expected = [(won, won, 5 if won else 100) for won in wins]
    assert shell.episodes("a", "success", "terminated", "length") == expected
    assert shell.json("a/summary.json")["success_rate"] == np.mean(wins)


@pytest.mark.parametrize("features", [None, (), ("reuse-feedback-obs",), ("env-groups",)])
def test_an_env_that_steps_all_rows_finishes_its_plan(shell, features):
    with relay(shell.server("dummy-policy dummy --policy.action-dim 3").port, features) as port:
        shell.client(port, "whole-v1 --num-envs 5 --num-episodes 13 --exp-name a").wait()
    rows = shell.episodes("a")
    assert [row["id"] for row in rows] == [row["episode"] for row in rows] == list(range(13))
    assert all(row["return"] == row["length"] == 3 + 2 * (row["env"] % 3) for row in rows)
    assert list(rows[0])[7:] == ["id", "label", "task"]
    assert shell.json("a/summary.json")["env_steps"] == sum(row["length"] for row in rows)


@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
def test_a_users_own_file_runs_in_workers(shell, dummy_port, method):
    flags = f"--runner.start-method {method} --runner.pass-proc-id --runner.use-env-lock"
    line = f"whole-v1 --num-procs 2 --num-envs 2 --server-port {dummy_port} --exp-name a {flags}"
    shell.run(f"python {PLUGINS / 'sample_envs.py'} {line}", PYTHONPATH="")
    assert shell.episodes("a", "episode", "worker") == [(0, 0), (1, 1), (2, 0), (3, 1)]


@pytest.mark.parametrize("flag", ["--runner.max-episode-steps", "--env.max-episode-steps"])
def test_time_limit_and_replanning(shell, dummy_port, flag):
    flags = f"probe-v1 --num-envs 3 {flag} 5 --runner.replan-steps 2 --exp-name a"
    shell.client(dummy_port, flags).wait()
    assert shell.episodes("a", "length", "terminated") == [(3, True), (5, True), (5, False)]
    assert shell.json("a/summary.json")["timing"]["infer_calls"] == 3


def test_results_are_refused_resumed_or_replaced_but_never_lost(shell, dummy_port):
    def client(flags):
        return shell.client(dummy_port, f"dummy-v1 --env.img-width 8 --num-envs 3 {flags}")

    client("--num-episodes 4 --exp-name a").wait()
    first = shell.episodes("a")
    assert "--resume, --overwrite" in client("--exp-name a").error()
    assert "--env.state-dim was 10" in client("--exp-name a --resume --env.state-dim 4").error()
    shell.client(dummy_port, "whole-v1 --env.fault shape --exp-name a --overwrite").error()
    assert shell.episodes("a") == first

    client("--num-episodes 9 --exp-name a --resume").wait()
    summary = shell.json("a/summary.json")
    client(f"--num-episodes 9 --exp-name b --runner.seed {summary['seed']}").wait()
    assert shell.episodes("a", "episode", "return") == shell.episodes("b", "episode", "return")
    for key in ("episodes", "env_steps", "mean_return", "mean_return_ci95"):
        assert summary[key] == pytest.approx(shell.json("b/summary.json")[key])

    client("--num-episodes 2 --exp-name a --overwrite").wait()
    assert len(shell.episodes("a")) == 2


@pytest.mark.parametrize(("procs", "signum"), [(1, 2), (2, 2), (2, 15)])
@pytest.mark.slow
def test_a_signal_leaves_whole_results_and_no_process(shell, dummy_port, procs, signum):
    flags = f"probe-v1 --num-procs {procs} --num-episodes 1000000000 --exp-name a"
    client = shell.client(dummy_port, flags)
    until(lambda: shell.has_rows("a/episodes.jsonl"))
    assert "in use by a running client" in shell.client(dummy_port, f"{flags} --resume").error()
    client.popen.send_signal(signum)
    assert "Traceback" not in client.wait(128 + signum).err
    assert shell.json("a/summary.json")["episodes"] == len(shell.episodes("a")) > 0
    until(lambda: not client.has_descendants())


def test_workers_do_not_outlive_a_killed_parent(shell, dummy_port):
    client = shell.client(
        dummy_port, "probe-v1 --num-procs 2 --num-episodes 999999999 --exp-name a"
    )
    until(lambda: shell.has_rows("a/episodes.jsonl"))
    assert client.has_descendants()
    client.popen.kill()
    until(lambda: not client.has_descendants())


@pytest.mark.parametrize("filmed", [False, True])
def test_nothing_is_simulated_or_drawn_that_is_not_used(shell, dummy_port, filmed):
    video = "--recorder.record-video --recorder.episode-freq 2" * filmed
    shell.client(dummy_port, f"easel-v1 --num-envs 5 --num-episodes 3 --exp-name a {video}").wait()
    expected = [f"reset {k} 0" for k in range(3)]
    for k, t in ((i, j) for i in range(3) for j in range(8 + i)):
        expected += [f"step {k} {t}"] * (t > 0)
        expected += [f"draw {k} {t}"] * (t % 4 == 0 or t == 7 + k or (filmed and k == 1))
    work = (shell.folder / "work.txt").read_text().splitlines()
    assert sorted(work) == sorted(expected)
    assert shell.episodes("a", "normalized_score") == [(10,), (15,), (20,)]
    assert shell.json("a/summary.json")["normalized_score"] == 15
