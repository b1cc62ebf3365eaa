"""When checkpoints are saved, which are kept, and which are refused."""

import contextlib
import http.client
import random
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest
from support import PlainClient, Shell, until

from plugrl_protocol.errors import PlugRLError
from plugrl_server import checkpoints
from plugrl_server.checkpoints import ABOUT, LEARNER, MODEL, Checkpoint

PPO = "gaussian-policy ppo --algo.buffer-size 8 --algo.update-epochs 1 --exp-name s"
OLD = next(Path(__file__).parents[1].rglob(f"format-1/checkpoints/*/{ABOUT}")).parent
ENVS = list(range(8))


def play(client, updates=1, reward=1.0):
    """Each round is an update's worth of episodes."""
    for _ in range(updates):
        client.infer(ENVS)
        client.feedback(ENVS, ended=ENVS, reward=reward)


def steps(shell):
    return sorted(int(path.name) for path in checkpoints.steps_in(shell.path("s/checkpoints")))


def saved(shell, step):
    return [shell.path(f"s/checkpoints/{step}/{name}").read_bytes() for name in (MODEL, LEARNER)]


def faulty(shell, fault, flags=""):
    return shell.start(f"python -m faulty_server {PPO} {flags} --port 0", FAULT=fault)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A run that was stopped by a signal after its first update."""
    with contextlib.closing(Shell(tmp_path_factory.mktemp("sound"))) as shell:
        server = shell.server(PPO)
        with PlainClient(server.port) as client:
            play(client)
            client.infer(ENVS)
            assert steps(shell) == []
            server.stop()
            assert client.closing() == (1001, "")
        assert steps(shell) == [8]
        yield shell


@pytest.mark.slow
@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT])
def test_in_mid_update_healthz_answers_and_a_signal_saves_the_one_before(shell, sound, signum):
    server = faulty(shell, "endless")
    with PlainClient(server.port) as client:
        play(client, 2)
        server.expect("an endless update begins")
        web = http.client.HTTPConnection("127.0.0.1", server.port, timeout=5)
        with contextlib.closing(web):
            web.request("GET", "/healthz")
            assert web.getresponse().status == 200
        server.popen.send_signal(signum)
        assert server.popen.wait(15) == 128 + signum and "Traceback" not in server.err
    assert steps(shell) == [8] and saved(shell, 8) == saved(sound, 8)


@pytest.mark.slow
def test_a_fatal_error_saves_the_last_whole_update(shell, sound):
    server = faulty(shell, "raise")
    with PlainClient(server.port) as client:
        play(client, 2)
        assert client.closing() == (1011, "Internal server error.")
    assert "ZeroDivisionError" in server.wait(1).err
    assert steps(shell) == [8] and saved(shell, 8) == saved(sound, 8)


@pytest.mark.slow
def test_the_clock_saves_and_an_update_that_is_not_finite_changes_nothing(shell, sound):
    server = faulty(shell, "nan", "--save-every-seconds 0.3")
    with PlainClient(server.port) as client:
        play(client, 2)
        until(lambda: 16 in steps(shell))
        assert abs(client.infer(ENVS)).max() <= 1
    assert "was not finite" in server.err and saved(shell, 16) == saved(sound, 8)


@pytest.mark.slow
def test_the_latest_and_the_best_are_kept_through_a_resume(shell):
    flags = "--algo.save-interval 1 --keep-checkpoints 2"
    server = shell.server(f"{PPO} {flags}")
    with PlainClient(server.port) as client:
        for reward in 0, 1, 1, 1, 0, 0, 0, 0:
            play(client, reward=reward)
        client.infer(ENVS)
    server.stop()
    assert steps(shell) == [32, 56, 64]
    best = checkpoints.find(shell.path("s/best"))
    assert (best.step, best.mean_return) == (32, 1)

    server = shell.server(f"{PPO} {flags} --resume --algo.global-steps 80")
    with PlainClient(server.port) as client:
        play(client, 2, reward=9)  # Too few episodes to go by.
    server.wait()
    assert steps(shell) == [32, 72, 80]


@pytest.mark.slow
@pytest.mark.parametrize("is_ours", [True, False])
def test_overwrite_clears_the_best_link_but_not_a_folder_of_that_name(shell, is_ours):
    (best := shell.path("s/best")).parent.mkdir(parents=True)
    best.symlink_to("8") if is_ours else shutil.copytree(OLD, best)
    with PlainClient(shell.server("dummy-policy dummy --exp-name s --overwrite").port) as client:
        client.infer([0])
    assert not best.is_symlink() and (best / MODEL).exists() != is_ours


def test_pruning_spares_what_it_did_not_mark(tmp_path):
    old = checkpoints.find(shutil.copytree(OLD, tmp_path / OLD.name))
    (tmp_path / "7").mkdir()
    for step in range(1000, 1005):
        new = Checkpoint("ppo", old.policy, step, 1, step, is_prunable=step != 1001)
        new.save(tmp_path, {MODEL: b"weights"})
        checkpoints.prune(tmp_path, 1, tmp_path / "best")
    assert {path.name for path in tmp_path.iterdir()} == {OLD.name, "7", "1001", "1004"}


def test_no_flipped_bit_changes_what_a_checkpoint_says(tmp_path):
    whole = Checkpoint("ppo", checkpoints.find(OLD).policy, 8, 1, 8, 1e-7)
    whole.save(tmp_path, {MODEL: b"weights"})
    content = (file := whole.path / ABOUT).read_bytes()
    for at, byte in enumerate(content):
        file.write_bytes(content[:at] + bytes([byte ^ 1]) + content[at + 1 :])
        try:
            assert checkpoints.find(tmp_path) == whole
        except PlugRLError as error:
            assert str(whole.path) in str(error)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "harm"), [(MODEL, "flip"), (LEARNER, "flip"), (LEARNER, "lose"), (ABOUT, "lose")]
)
def test_a_damaged_checkpoint_is_refused_by_name(shell, sound, name, harm):
    shutil.copytree(sound.path("s"), shell.path("s"), symlinks=True)
    content = (file := shell.path(f"s/checkpoints/8/{name}")).read_bytes()
    file.unlink()
    if harm == "flip":
        file.write_bytes(content[:-4] + bytes([content[-4] ^ 1]) + content[-3:])
    error = shell.server(f"{PPO} --resume").error()
    assert f"runs/s/checkpoints/8/{name} is damaged" in error


@pytest.mark.slow
def test_a_resume_under_other_flags_is_refused_by_name(sound):
    error = sound.server(f"{PPO} --resume --policy.hidden-dims 8").error()
    assert "runs/s/checkpoints/8 was saved with --policy.hidden-dims (64, 64)" in error


@pytest.mark.slow
def test_a_full_disk_does_not_end_training(shell):
    server = shell.server(f"{PPO} --algo.save-interval 1")

    def allow(size):
        resource.prlimit(server.popen.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    with PlainClient(server.port) as client:
        play(client)
        until(lambda: steps(shell) == [8])
        allow(4000)  # The metrics outgrow this too.
        play(client, 12)
        server.expect("Cannot save a checkpoint at step 104")
        assert {path.name for path in shell.path("s/checkpoints").iterdir()} == {"8"}
        allow(resource.RLIM_INFINITY)
        play(client)
        until(lambda: steps(shell) == [8, 112])
        assert [row["update"] for row in shell.rows("s/metrics.jsonl")] == list(range(1, 15))
        allow(20_000)
        play(client)
        client.infer(ENVS)
    server.popen.terminate()
    assert server.wait(1).err.endswith("the latest is runs/s/checkpoints/112\n")


@pytest.mark.slow
def test_after_each_kill_resume_goes_on_and_the_client_rejoins(shell):
    # Updates are so small that much of the time goes to saving and pruning.
    args = f"{PPO.replace('gaussian', 'categorical')} --algo.save-interval 1"
    server, moments, step = shell.server(args), random.Random(0), 0
    port = server.port
    client = shell.client(port, "luck-v1 --num-envs 4 --num-episodes 100000000")
    for kills in range(1, 4):
        until(lambda step=step: max(steps(shell), default=0) > step)
        time.sleep(moments.uniform(0, 0.3))
        server.popen.kill()
        server.wait(-signal.SIGKILL)
        for step in steps(shell):
            whole = checkpoints.find(shell.path(f"s/checkpoints/{step}"))
            assert whole.step == step and whole.read(MODEL) and whole.read(LEARNER)
        last = f"--algo.global-steps {step + 80}" * (kills == 3)
        server = shell.server(f"{args} --resume {last}", port)
        server.expect(f"Loaded categorical-policy from runs/s/checkpoints/{step}\n")
    server.wait()
    assert "another run" not in client.wait().err
    assert [row["step"] for row in shell.rows("s/metrics.jsonl")] == list(range(8, step + 81, 8))
    assert len(steps(shell)) <= 4 and not shell.path("s/checkpoints/.partial").exists()


@pytest.mark.slow
def test_a_config_that_lacks_a_field_is_named_and_hides_no_checkpoint(shell, sound):
    shutil.copytree(sound.path("s"), shell.path("s"), symlinks=True)
    shell.path("s/server_config.json").write_text('{"format_version": 1}')
    assert "runs/s/server_config.json is damaged" in shell.server(f"{PPO} --resume").error()
    assert checkpoints.find(shell.path("s")).step == 8
