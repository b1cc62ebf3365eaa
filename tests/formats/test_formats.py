"""Run folders as released versions wrote them, less their TensorBoard files. Never rewrite one."""

import shutil
from pathlib import Path


def test_format_1_is_scored_resumed_and_reported(shell):
    shutil.copytree(Path(__file__).with_name("format-1"), shell.path("old"))
    rows = shell.rows("old/episodes.jsonl")

    shell.run("plugrl eval runs/old --seed 0 --total-episodes 5 --exp-name scores")
    assert shell.episodes("scores", "length") == [(16,), (17,), (59,), (10,), (12,)]

    flags = "--num-envs 2 --algo.buffer-size 64 --algo.global-steps 192"
    shell.run(f"plugrl train classic-v1 --exp-name old --resume {flags}")
    assert [row["step"] for row in shell.rows("old/metrics.jsonl")] == [64, 128, 192]
    assert shell.rows("old/episodes.jsonl")[: len(rows)] == rows

    shell.run("plugrl report runs/old")
    assert "CartPole-v1" in shell.path("old/report.html").read_text()
