import json
import re
import shutil
import signal
import subprocess
from time import sleep

import imageio_ffmpeg
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import BIN, PLUGINS, relay, until

from plugrl_env_client.recorder.files import safe_name

VIDEO = "--recorder.record-video"


def frames_of(file, fps=30):
    output = "-f", "rawvideo", "-pix_fmt", "rgb24", "-"
    command = imageio_ffmpeg.get_ffmpeg_exe(), "-i", file, *output
    done = subprocess.run(command, capture_output=True, check=True)
    about = re.search(rb"Video: h264 .* yuv420p.*, (\d+)x(\d+).*, (\d+) fps", done.stderr)
    width, height, rate = map(int, about.groups())
    assert rate == fps
    return np.frombuffer(done.stdout, np.uint8).reshape(-1, height, width, 3)


def recorded(shell, name="a"):
    rows = [row for row in shell.episodes(name) if "recording" in row]
    folders = [shell.path(name) / row["recording"] for row in rows]
    assert sorted(folders) == sorted(shell.path(name).glob("rollout/*/sampled/*/*"))
    assert not shell.path(f"{name}/.staging").exists()
    return list(zip(rows, folders, strict=True))


def test_the_layout_of_one_episode_in_three(shell, dummy_port):
    flags = "--num-envs 4 --num-procs 2 --num-episodes 7 --recorder.episode-freq 3 --exp-name a"
    client = shell.client(dummy_port, f"screen-v1 {flags} --recorder.metric-window 2").wait()
    takes, process = recorded(shell), "a/rollout/proc_000"
    assert [row["episode"] for row, _ in takes] == [4, 10]
    for (row, folder), number in zip(takes, (3, 6), strict=True):
        assert folder.parts[-2:] == (f"ep_{number:06d}", f"env_{row['env']:03d}")
        assert sorted(path.name for path in folder.iterdir()) == ["obs"]
        for end, time in ("first", 0), ("last", row["length"]):
            assert np.load(folder / f"obs/{end}/states/k%2Ft.npy").tolist() == [
                row["episode"],
                time,
            ]
            assert np.unique(Image.open(folder / f"obs/{end}/images/camera.png")) == [20 * time]
            assert (folder / f"obs/{end}/text.txt").read_text() == "task 0"
        info = json.loads((folder / "obs/last/info.json").read_text(), parse_constant=pytest.fail)
        assert info["success"] is True and info["k"] == row["episode"] and info["nan"] is None

    listed = shell.rows(f"{process}/metrics/episode_metrics.jsonl")
    assert [
        (x["completed_episode"], x["episode_return"], x["episode_success"]) for x in listed
    ] == [(number, row["return"], True) for number, (row, _) in zip((3, 6), takes, strict=True)]
    described = shell.rows(f"{process}/metrics/obs_stats.jsonl")[0]["last"]["states"]["k/t"]
    assert described == {"shape": [2], "dtype": "float64", "mean": 5, "std": 1, "min": 4, "max": 6}
    assert shell.json(f"{process}/manifest.json")["total_processes"] == 2
    own = [row["return"] for row in shell.rows("a/episodes.jsonl") if row["process"] == 0]
    summary = shell.json(f"{process}/summary.json")
    assert summary["completed_episodes"] == 7
    assert summary["mean_return"] == pytest.approx(np.mean(own[-2:]))
    assert not shell.path("a/rollout/proc_001").exists()

    tasks = shell.json("a/summary.json")["tasks"]
    assert {name: (x["episodes"], x["success_rate"]) for name, x in tasks.items()} == {
        "task 0": (7, 1),
        "task 1": (7, 0),
    }
    assert "task 1" in client.out and "50.0% (26.8% to 73.2%)" in client.out
    assert all(word in client.out for word in ("stepping", "rendering", "waiting", "recording"))


@pytest.mark.parametrize(
    ("size", "padded"),
    [((84, 84, 1), (84, 84)), ((210, 160, 3), (210, 160)), ((101, 99, 3), (102, 100))],
)
def test_every_slot_is_filmed_from_its_reset_to_its_final_frame(shell, dummy_port, size, padded):
    shape = "--env.height {} --env.width {} --env.channels {}".format(*size)
    flags = f"{shape} --num-envs 6 --num-episodes 8 {VIDEO} --recorder.record-trajectory"
    shell.client(dummy_port, f"screen-v1 {flags} --exp-name a").wait()
    takes = recorded(shell)
    assert len(takes) == 8
    for row, folder in takes:
        times, frames = np.arange(row["length"] + 1), frames_of(folder / "images/camera.mp4")
        assert frames.shape == (len(times), *padded, 3)
        np.testing.assert_allclose(frames[:, :80, :80].mean((1, 2, 3)), 20 * times, atol=4)
        with np.load(folder / "trajectory.npz") as steps:
            np.testing.assert_array_equal(steps["images/camera"].max((1, 2, 3)), 20 * times)
            np.testing.assert_array_equal(steps["states/k%2Ft"][:, 1], times)
            np.testing.assert_array_equal(steps["actions"][:, 0], steps["rewards"])
            assert steps["rewards"].sum() == pytest.approx(row["return"]) and len(
                steps["text"]
            ) == len(times)
            assert steps["terminated"].nonzero()[0] == [row["length"] - 1]


def test_failures_only_in_every_process(shell, dummy_port):
    flags = "--recorder.failures-only --recorder.no-thread0-only --recorder.no-record-obs-stats"
    line = f"screen-v1 --num-procs 3 --num-envs 2 --num-episodes 2 {VIDEO} {flags} --exp-name a"
    shell.client(dummy_port, f"{line} --recorder.no-record-episode-metrics").wait()
    takes = recorded(shell)
    assert [row["episode"] for row, _ in takes] == [1, 3, 5] and len(shell.episodes("a")) == 6
    assert all(len(frames_of(x / "images/camera.mp4")) == row["length"] + 1 for row, x in takes)
    assert not list(shell.path("a").glob("rollout/*/metrics"))


def test_the_tiled_video_shows_all_envs(shell, dummy_port):
    flags = "--num-envs 3 --recorder.record-full-rollout --recorder.video-fps 5 --exp-name a"
    shell.client(dummy_port, f"screen-v1 {flags}").wait()
    file = shell.path("a/rollout/proc_000/videos/full/images/camera.mp4")
    tiles = frames_of(file, fps=5)[:, 16::32, 16::32, 0].reshape(-1, 4)
    np.testing.assert_allclose(tiles, 20 * np.minimum(np.arange(8)[:, None], [5, 6, 7, 0]), atol=4)
    assert not recorded(shell)


@pytest.mark.parametrize("env", ["classic-v1", "mujoco-v1 --env.name Hopper-v5"])
@pytest.mark.slow
def test_filming_a_simulator_changes_neither_what_is_sent_nor_the_results(shell, env):
    # Given an image, this server would build a CNN and then refuse the second client.
    policy = "gaussian-policy" if "mujoco" in env else "categorical-policy"
    port = shell.server(f"{policy} eval --policy.action-horizon 3").port
    line = f"{env} --num-envs 5 --env.max-episode-steps 4 --runner.seed 0"
    shell.client(port, f"{line} {VIDEO} --exp-name a").wait()
    shell.client(port, f"{line} --exp-name plain").wait()
    assert shell.episodes("a", "return") == shell.episodes("plain", "return")
    for _, folder in recorded(shell):  # The fifth is drawn from snapshots.
        frames = frames_of(folder / "images/env.mp4").astype(float)
        assert len(frames) == 5 and frames.std() > 5
        for end, frame in ("first", frames[0]), ("last", frames[-1]):
            assert np.abs(frame - Image.open(folder / f"obs/{end}/images/env.png")).mean() < 4
    assert shell.json("a/summary.json")["timing"]["render_s"] > 0


def test_a_broken_episode_is_filmed_anew_and_a_resume_adds_to_the_folder(shell, dummy_port):
    line = f"screen-v1 --num-envs 2 {VIDEO} --exp-name a --num-episodes"
    with relay(dummy_port, cut_after=(1,)) as port:
        shell.client(port, f"{line} 2").wait()
    shell.client(dummy_port, f"{line} 3 --resume").wait()
    counts = [len(frames_of(folder / "images/camera.mp4")) for _, folder in recorded(shell)]
    assert counts == [6, 7, 8]
    assert shell.json("a/rollout/proc_000/summary.json")["completed_episodes"] == 3
    assert shell.json("a/summary.json")["tasks"]["task 0"]["episodes"] == 2
    shell.client(dummy_port, f"{line} 1 --overwrite").wait()
    assert len(recorded(shell)) == 1


def test_odd_keys_stay_inside_the_run(shell, dummy_port):
    keys = "--env.keys ../../../../../../up /abs 手腕 a/b a%2Fb 'x y:z' .."
    shell.client(
        dummy_port, f"screen-v1 {keys} {VIDEO} --exp-name '-a b'".replace("name '", "name='")
    ).wait()
    ((_, folder),) = recorded(shell, "-a b")
    assert len(list(folder.glob("images/*.mp4"))) == len(list(shell.folder.rglob("*.mp4"))) == 7
    assert (folder / "images/手腕.mp4").exists()


@given(st.text(max_size=300), st.text(max_size=300))
def test_each_key_gets_one_safe_name_of_its_own(key, other):
    name = safe_name(key)
    assert (
        name and name[0] not in ".-" and not set(name) & set("/\\\0:") and len(name.encode()) <= 200
    )
    assert (name == safe_name(other)) == (key == other)


def test_what_cannot_be_filmed_is_said_before_the_first_episode(shell, dummy_port):
    missing = shell.client(dummy_port, f"screen-v1 {VIDEO}", IMAGEIO_FFMPEG_EXE="/no/ffmpeg")
    assert "need ffmpeg" in missing.error()
    line = f"probe-v1 {VIDEO} --recorder.episode-freq"
    assert "nothing to film" in shell.client(dummy_port, f"{line} 100").error()
    assert "episode-freq of 1 or more" in shell.client(dummy_port, f"{line} 0").error()
    assert not list(shell.folder.rglob("episodes.jsonl"))


def test_a_failed_encoder_costs_only_the_videos(shell, dummy_port):
    line = f"screen-v1 --env.width 999 --num-envs 6 --num-episodes 9 {VIDEO} --exp-name a"
    client = shell.client(dummy_port, line, IMAGEIO_FFMPEG_EXE=shutil.which("false")).wait()
    assert client.err.count("ffmpeg exited with 1") == 1 and len(recorded(shell)) == 9
    assert shell.json("a/summary.json")["recording_errors"] == 9
    assert not list(shell.folder.rglob("*.mp4"))


def on_a_small_disk(shell, size, line):
    """Runs a client whose `runs/` is a file system of its own, and then copies that out."""
    script = f"mount -t tmpfs -o size={size} none runs && {BIN}/plugrl-run-env-client {line}"
    shell.path("").mkdir()
    if subprocess.run(
        ["unshare", "-rm", "mount", "-t", "tmpfs", "none", shell.path("")]
    ).returncode:
        pytest.skip("needs a mount namespace")
    command = ["unshare", "-rm", "sh", "-c", f"{script}; code=$?; cp -r runs kept; exit $code"]
    variables = {"PYTHONPATH": PLUGINS, "TMPDIR": shell.folder, "PATH": "/usr/bin:/bin"}
    done = subprocess.run(command, cwd=shell.folder, env=variables, capture_output=True, text=True)
    (shell.folder / "kept").rename(shell.path(""))
    assert "Traceback" not in done.stderr
    return done


def test_recordings_that_fill_the_disk_lose_no_row(shell, dummy_port):
    flags = (
        "--env.noisy --env.width 200 --num-envs 6 --num-episodes 60 --recorder.record-trajectory"
    )
    done = on_a_small_disk(
        shell, "2m", f"screen-v1 {flags} {VIDEO} --server-port {dummy_port} --exp-name a"
    )
    assert done.returncode == 0 and "Results are not affected" in done.stderr
    assert len(shell.episodes("a")) == 60 and 0 < len(recorded(shell)) < 60


def test_rows_that_a_full_disk_refuses_are_kept_elsewhere(shell, dummy_port):
    line = f"probe-v1 --num-envs 99 --num-episodes 2000 --server-port {dummy_port} --exp-name a"
    done = on_a_small_disk(shell, "64k", line)
    (spare,) = shell.folder.glob("plugrl-*.jsonl")
    assert done.returncode == 1 and str(spare) in done.stderr
    with shell.path("a/episodes.jsonl").open("ab") as file:
        file.write(spare.read_bytes())
    assert shell.episodes("a", "episode") == [(i,) for i in range(2000)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--num-episodes 500 --num-envs 4 --env.length 15",
        f"--env.length 10000 {VIDEO}",
    ],
)
def test_memory_stays_flat(shell, dummy_port, flags):
    # Either case records about 100 MB of frames.
    line = f"screen-v1 --env.height 64 --env.width 64 {flags} --recorder.record-trajectory"
    client, sizes = shell.client(dummy_port, f"{line} --exp-name a"), []
    until(lambda: shell.path("a/episodes.jsonl").exists())
    while client.popen.poll() is None:
        command = ["ps", "-o", "rss=", "-s", str(client.popen.pid)]
        sizes.append(sum(map(int, subprocess.run(command, capture_output=True).stdout.split())))
        sleep(0.1)
    client.wait()
    assert sum(row["length"] for row, _ in recorded(shell)) > 7500
    assert max(sizes) - sizes[0] < 48 * 1024, "more than the writer's queue"


def test_ctrl_c_leaves_only_whole_recordings(shell, dummy_port):
    line = f"screen-v1 --num-envs 3 --num-episodes 999999 {VIDEO} --recorder.record-full-rollout"
    client = shell.client(dummy_port, f"{line} --recorder.episode-freq 50 --exp-name a")
    until(lambda: list(shell.path("a").glob("rollout/*/sampled/*")))
    client.popen.send_signal(signal.SIGINT)
    assert "Traceback" not in client.wait(130).err
    for row, folder in recorded(shell):
        assert len(frames_of(folder / "images/camera.mp4")) == row["length"] + 1
    until(lambda: not client.has_descendants())
