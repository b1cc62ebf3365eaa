"""What the tests of faults share."""

from support import PLUGINS

FRAIL = f"{PLUGINS / 'frail_env.py'}"
KEYS = "episode", "return", "length"


def assert_whole(shell, name):
    """The summary and every recording, with its two lines, go with the rows one to one."""
    rows, run = shell.episodes(name), shell.path(name)
    assert shell.json(f"{name}/summary.json")["episodes"] == len(rows)
    recorded = [row for row in rows if "recording" in row]
    folders = sorted(run / row["recording"] for row in recorded)
    assert folders == sorted(run.glob("rollout/*/sampled/*/*"))
    assert {folder.parent for folder in folders} == set(run.glob("rollout/*/sampled/*"))
    assert all((folder / "obs/last/info.json").exists() for folder in folders)
    for file in ("episode_metrics", "obs_stats"):
        files = run.glob(f"rollout/*/metrics/{file}.jsonl")
        listed = [row["episode"] for path in files for row in shell.rows(path)]
        assert sorted(listed) == [row["episode"] for row in recorded]
    assert not (run / ".staging").exists()
    return [row["episode"] for row in recorded]


def count_rows(shell, name):
    file = shell.path(f"{name}/episodes.jsonl")
    return file.read_bytes().count(b"\n") if file.exists() else 0
