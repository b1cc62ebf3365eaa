import numpy as np
import pytest

from plugrl_env_client.recorder import video
from plugrl_env_client.recorder.take import Take
from plugrl_protocol.observation import Observation


@pytest.mark.parametrize("size", [1, 20_000])
def test_a_trajectory_widens_to_the_type_that_steps_bring(tmp_path, size):
    take, rows = Take(tmp_path, 30), [np.ones((1, size), int), np.full((1, size), 0.75)]
    for row in rows:
        take.add_step(Observation({}, {"x": row}), {})
    take.finish()
    with np.load(tmp_path / "trajectory.npz") as steps:
        np.testing.assert_array_equal(steps["states/x"], np.concatenate(rows))
    assert [path.name for path in tmp_path.iterdir()] == ["trajectory.npz"]


@pytest.mark.parametrize("side", [2, 500])
def test_an_encoder_that_stalls_is_ended(tmp_path, monkeypatch, side):
    (program := tmp_path / "ffmpeg").write_text("#!/bin/sh\nexec sleep 100\n")
    program.chmod(0o755)
    monkeypatch.setattr(video, "find_ffmpeg", lambda: program)
    monkeypatch.setattr(video, "STALL_S", 0.3)
    take = Take(tmp_path / "take", 30)
    take.add_frames({"camera": np.zeros((side, side, 3), np.uint8)})
    take.finish()
    assert take.is_done and "did nothing" in take.problem
