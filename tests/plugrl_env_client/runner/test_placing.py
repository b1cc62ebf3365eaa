"""Where workers run, as far as that needs no cluster."""

import re
import sys
from pathlib import Path

import pytest

from plugrl_env_client.config import RunnerConfig, WorkerOptions
from plugrl_env_client.runner.cluster.luggage import Arrivals, Piece
from plugrl_env_client.runner.reports import Progress, Recording, Report
from plugrl_protocol.errors import PlugRLError

SPY = """
import os, sys
from plugrl_env_client.envs.probe_env import ProbeConfig, ProbeEnv
from plugrl_env_client.utils.registration import register_env, register_env_config

register_env_config("spy-v1")(ProbeConfig)

@register_env("spy-v1", max_episode_steps=2)
class Spy(ProbeEnv):
    def __init__(self, config, **kwargs):
        super().__init__(config, **kwargs)
        seen = [os.environ[x] for x in ("MUJOCO_EGL_DEVICE_ID", "CUDA_VISIBLE_DEVICES")]
        os.write(1, f"sees {kwargs['process_id']} {' '.join(seen)}\\n".encode())
"""


@pytest.mark.parametrize(
    ("flags", "seen"),
    [
        ("--num-procs 3", ["0 3 3", "1 1 1", "2 3 3"]),
        ("--runner.start-method inline", ["0 3 3"]),
    ],
)
def test_workers_take_the_gpus_in_turn_and_need_no_ray(shell, dummy_port, flags, seen):
    (shell.folder / "spy.py").write_text(SPY)
    (shell.folder / "ray.py").write_text("raise SystemExit('Ray was imported')")
    line = f"spy.py --render-gpus 3 1 --runner.pass-proc-id {flags}"
    client = shell.client(dummy_port, line, CUDA_VISIBLE_DEVICES="0", PYTHONPATH=str(shell.folder))
    assert sorted(re.findall("sees (.*)", client.wait().out)) == seen


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ({"render_gpus": (0, -1)}, "numbers of GPUs"),
        ({"ray_gpus": 1}, "--ray-gpus needs --ray-address"),
        ({"ray_address": "head"}, "takes HOST:PORT"),
        ({"ray_address": "ray://head:10001"}, "takes HOST:PORT"),
        ({"ray_address": "local", "ray_cpus": 0}, "--ray-cpus must be from"),
        ({"ray_address": "local", "ray_gpus": -1}, "--ray-gpus must be from"),
        ({"ray_address": "local", "ray_gpus": 1.5}, "whole number"),
        ({"ray_address": "local", "render_gpus": (0,)}, "Ray chooses the GPUs"),
        ({"ray_address": "local", "runner": RunnerConfig(start_method="inline")}, "Choose one"),
        ({"ray_address": "local"}, "ray is not installed; run `uv sync --extra ray`"),
    ],
)
def test_flags_that_cannot_work_are_refused(monkeypatch, flags, problem):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(PlugRLError, match=problem):
        WorkerOptions(**flags)


def test_a_recording_that_cannot_be_written_whole_is_dropped_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (run := tmp_path / "runs/a").mkdir(parents=True)
    arrivals = Arrivals("a")
    for name in "kept/file", "kept/file", "lost/file", "lost/file/below-a-file":
        arrivals.add(Piece(Path(name), b"xy"))
    kept, lost = (Recording(name, staged=Path(name)) for name in ("kept", "lost"))
    arrivals.claim(Report(0, [], [kept, lost], Progress()))
    assert (kept.staged / "file").read_bytes() == b"xyxy" and kept.problem is None
    assert lost.staged is None and lost.problem and not (run / "lost").exists()
