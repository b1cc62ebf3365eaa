"""The contract that every built-in family keeps, checked through the real command."""

from dataclasses import dataclass

import numpy as np
import pytest
from PIL import Image

import plugrl_env_client.envs  # noqa: F401
from plugrl_env_client.utils.registration import FAMILIES

EPISODES = 4


@dataclass
class Case:
    uid: str
    limit: int
    flags: str = ""
    terminates: bool = True
    """Whether random actions end some episodes before the limit."""
    task: tuple[str, str] | None = ("name", "")
    """The flag that names the task, and one of the right names."""
    is_slow: bool = True

    @property
    def args(self):
        flags = self.flags
        if self.uid == "libero-v1":
            from libero_assets import libero_assets

            flags += f" --env.assets-dir {libero_assets()}"
        return (
            f"{self.uid} {flags} --env.max-episode-steps {self.limit} --total-episodes {EPISODES}"
        )


CASES = [
    Case("dummy-v1", 6, "--env.terminated-prob 0.15 --env.img-width 32", task=None, is_slow=False),
    Case("classic-v1", 20, task=("name", "Acrobot-v1")),
    Case("gym-v1", 14, task=None),
    Case("mujoco-v1", 18, "--env.name Hopper-v5", task=("name", "Walker2d-v5")),
    Case("d4rl-v1", 18, task=("name", "walker2d-expert-v2")),
    Case("atari-v1", 135, task=("name", "PongNoFrameskip-v4")),
    Case("boids-v1", 6, terminates=False, task=None),
    Case("robomimic-v1", 3, "--env.name lift-img", terminates=False, task=("name", "square")),
    Case("libero-v1", 3, "--env.task-id 1", False, task=("task-suite-name", "libero_goal")),
]


def param(case, is_slow):
    reason = FAMILIES[case.uid].missing()
    marks = [pytest.mark.skipif(reason is not None, reason=reason or "")]
    marks += [pytest.mark.slow, pytest.mark.timeout(600)] * is_slow
    return pytest.param(case, id=case.uid, marks=marks)


def test_no_family_is_left_out():
    built_in = {x.uid for x in FAMILIES.values() if x.module.startswith("plugrl_env_client.")}
    # The probe has no randomness or pictures, and its episodes depend on their slots by design.
    assert built_in - {case.uid for case in CASES} == {"probe-v1"}


def ends(shell, name):
    """Each episode's outcome, with the states and the pictures that it began and ended with."""
    found = []
    for row in shell.episodes(name):
        folder = shell.path(name) / row["recording"] / "obs"
        seen = {str(x.relative_to(folder)): np.load(x) for x in folder.rglob("*.npy")}
        seen |= {str(x.relative_to(folder)): np.array(Image.open(x)) for x in folder.rglob("*.png")}
        found.append(
            seen | {key: row[key] for key in ("episode", "return", "length", "terminated")}
        )
    return found


@pytest.mark.parametrize("case", [param(case, case.is_slow) for case in CASES])
def test_a_family_repeats_in_any_layout_ends_rightly_and_is_filmed(shell, dummy_port, case):
    import imageio_ffmpeg

    def play(name, flags):
        recording = "--recorder.episode-freq 1 --recorder.no-thread0-only"
        line = f"{case.args} --exp-name {name} {recording} {flags}"
        client = shell.client(dummy_port, line, DISPLAY="", HOME=str(home), closed_stdin=True)
        assert client.popen.wait(550) == 0, client.err
        assert "warning" not in client.err.lower() and "Traceback" not in client.err
        return ends(shell, name)

    (home := shell.folder / "home").mkdir()
    spread = "--num-envs 2 --num-procs 2"
    first = spread if FAMILIES[case.uid].env_class.rows_interact else ""
    filmed = play("filmed", f"{first} --runner.seed 7 --recorder.record-video")
    again = play("again", f"{spread} --runner.seed 7")
    assert [episode["episode"] for episode in filmed] == list(range(EPISODES))
    for one, other in zip(filmed, again, strict=True):
        assert any(key.startswith("last/") for key in other)
        np.testing.assert_equal({key: one[key] for key in other}, other)
    with pytest.raises(AssertionError):
        np.testing.assert_equal(play("other", f"{spread} --runner.seed 8"), again)

    assert all(x["terminated"] or x["length"] == case.limit for x in filmed)
    assert {x["terminated"] for x in filmed} == {False, case.terminates}
    for row in shell.episodes("filmed"):
        videos = list((shell.path("filmed") / row["recording"]).glob("images/*.mp4"))
        counts = {imageio_ffmpeg.count_frames_and_secs(video)[0] for video in videos}
        assert counts == {row["length"] + 1}
    assert {x.name for x in home.iterdir()} <= {".cache"}
    assert {x.name for x in shell.folder.iterdir() if x.suffix not in (".out", ".err")} == {
        "home",
        "runs",
    }


@pytest.mark.parametrize("case", [param(case, False) for case in CASES if case.task])
def test_a_wrong_task_name_lists_the_right_ones(shell, dummy_port, case):
    flag, right = case.task
    error = shell.client(dummy_port, f"{case.uid} --env.{flag} nonsense").error()
    assert "nonsense" in error and right in error
