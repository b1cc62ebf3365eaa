import base64
import contextlib
import html
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from scipy import stats
from support import Shell

from plugrl.report import media, report
from plugrl.report.curves import MOST_POINTS, Curve, band_of, read_curves
from plugrl.report.runs import read_runs
from plugrl.report.settings import experiment_of
from plugrl_protocol.errors import PlugRLError

ODD = "_$x^$ 日本語 #%41 \"'><img src=x onerror=document.title=1><script>document.title=1<\\script>"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Evaluation `a` with both sides' files and videos, and `b` with the client's."""
    with contextlib.closing(Shell(tmp_path_factory.mktemp("made"))) as shell:
        server = shell.server("dummy-policy dummy --exp-name a")
        common = f"screen-v1 --runner.seed 1 --num-episodes 10 --env.keys {shlex.quote(ODD[:30])}"
        more = {"a": "--recorder.record-video --recorder.episode-freq 5"}
        more["b"] = "--runner.first-episode 3 --num-envs 2 --recorder.episode-freq 10"
        for client in [
            shell.client(server.port, f"{common} --exp-name {x} {more[x]}") for x in more
        ]:
            client.wait()
        server.stop()
        return shell.path("")


@pytest.fixture
def runs(made, shell, monkeypatch):
    monkeypatch.chdir(shell.folder)
    return shutil.copytree(made, shell.path(""))


def page_of(*folders):
    report([*map(str, folders), "--output", "page.html"])
    return Path("page.html").read_text(encoding="utf-8")


def table(page, name):
    body = re.search(rf'<table id="{name}".*?</table>', page, re.S)[0]
    rows = [re.findall(r"<t[dh]\b.*?</t[dh]>", row, re.S) for row in body.split("<tr")[2:]]
    return [[html.unescape(re.sub("<.*?>", "", cell)).strip() for cell in row] for row in rows]


def estimate(values, style):
    ends = stats.ttest_1samp(values, 0).confidence_interval()
    return f"{np.mean(values):{style}} ({ends.low:{style}} to {ends.high:{style}})"


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def test_the_table_has_the_right_intervals_for_each_task(runs, shell, capsys):
    before = {path: path.read_bytes() for path in runs.rglob("*") if path.is_file()}
    report(["runs/a"])
    assert capsys.readouterr().out == "runs/a/report.html\n"
    assert all(path.read_bytes() == content for path, content in before.items())
    page = (runs / "a/report.html").read_text()
    returns, lengths = np.array(shell.episodes("a", "return", "length")).T
    wilson = stats.binomtest(5, 10).proportion_ci(method="wilson")
    success = f"50.0% ({wilson.low:.1%} to {wilson.high:.1%})"
    whole, even, odd = table(page, "results")
    assert whole == ["a", "10", estimate(returns, ".2f"), success, f"{lengths.mean():.1f}"]
    assert even[:3] == ["task 0", "5", estimate(returns[::2], ".2f")]
    assert odd[:3] == ["task 1", "5", estimate(returns[1::2], ".2f")]
    stepping = shell.json("a/summary.json")["timing"]["env_step_s"]
    assert table(page, "time")[0][2].startswith(f"{stepping:.2f} s")
    assert f"Episode 4, return {returns[4]:.2f}, success" in page
    assert f"Episode 9, return {returns[9]:.2f}, failure" in page
    assert page.count("<video") == 2 and "whole of training" not in page


def test_shared_episodes_are_paired_by_id(runs, shell):
    rows = shell.rows("b/episodes.jsonl")[::-1]
    changed = [x | {"return": x["episode"] ** 1.5, "success": x["episode"] > 3} for x in rows]
    write_rows(runs / "b/episodes.jsonl", changed)
    a, b = (np.array(shell.episodes(name, "return", "success")) for name in "ab")
    returns, success = (b[:7] - a[3:]).T
    page = page_of("runs/a", "runs/b")
    expected = ["b", "a", "7", estimate(returns, "+.2f"), estimate(success * 100, "+.1f")]
    assert table(page, "pairs") == [expected]
    assert ["client --num-envs", "1", "2"] in table(page, "differing")
    assert page.count('src="data:image/png') == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda config: config.update(seed=2),
        lambda config: config.update(env_id="other-v1"),
        lambda config: config["server"].update(training=True),
        lambda config: config.update(seed=None),
        lambda config: config["settings"]["env"].update(length=6),
        lambda config: config["settings"]["runner"].update(max_episode_steps=3),
    ],
)
def test_other_episodes_are_not_paired(runs, change):
    edit(runs / "b/client_config.json", change)
    page = page_of("runs/a", "runs/b")
    assert 'id="pairs"' not in page and len(table(page, "results")) == 6


def test_evaluations_with_no_id_in_common_are_not_paired(runs, shell):
    write_rows(runs / "a/episodes.jsonl", shell.episodes("a")[:3])
    assert "Not paired: <bdi>a</bdi>, <bdi>b</bdi>" in page_of("runs/a", "runs/b")


def test_a_killed_run_is_scored_from_its_whole_rows(runs):
    file = runs / "a/episodes.jsonl"
    rows = '{"episode":0,"return":2.5,"length":null}\r\n\n{"episode":1,"return":null}\n{"episo'
    file.write_bytes(content := rows.encode("utf-8-sig"))
    page = page_of("runs/a")
    assert table(page, "results") == [["a", "1", "2.50", "-", "-"]]
    assert "was killed" in page and "unknown: 1." in page and 'id="time"' not in page
    assert file.read_bytes() == content
    (runs / "a/summary.json").unlink()
    file.unlink()
    assert table(page_of("runs/a"), "results") == [["a", "0", "-", "-", "-"]]
    (runs / "a/client_config.json").unlink()
    assert "Only the server's files" in page_of("runs/a")


def test_many_rows_make_a_small_page(runs):
    line = '{"episode":%d,"return":%d,"length":1,"recording":"rollout/gone"}\n'
    (runs / "b/episodes.jsonl").write_text("".join(line % (i, i % 2) for i in range(100_000)))
    page = page_of("runs/b")
    assert table(page, "results")[0][1:3] == ["100,000", "0.50 (0.50 to 0.50)"]
    assert "not shown: 100,000 of 100,000" in page and len(page) < 100_000


def test_a_thinned_curve_is_still_a_mean_over_episodes(tmp_path):
    cycle = [(1, 10.0), (0, None), (3, 2.0)] * MOST_POINTS
    keys = ("env_steps", "rollout/episodes", "rollout/reward", "rollout/success")
    rows = [dict(zip(keys, (i, *x, None), strict=True)) for i, x in enumerate(cycle)]
    write_rows(tmp_path / "metrics.jsonl", rows)
    (curve,) = read_curves(tmp_path / "metrics.jsonl").values()
    assert curve.values.tolist() == [4.0] * MOST_POINTS and curve.steps[1] == 4.5


def test_a_band_covers_only_the_steps_that_all_runs_reach():
    runs = [([0, 10, 20], [0, 10, 0]), ([5, 15], [1, 21]), ([0, 40], [3, 3])]
    curves = [Curve(*np.array(run, float)) for run in runs]
    band = band_of(curves)
    np.testing.assert_allclose(band.mean, [[5, 10, 15], [3, 8, 29 / 3]])
    assert band.steps[[0, -1]].tolist() == [5, 15]
    edges = [np.interp([5, 7, 10, 15], band.steps, edge) for edge in (band.low, band.high)]
    np.testing.assert_allclose(edges, [[1, 3, 3, 3], [5, 7, 11, 21]])
    assert not band_of([*curves, Curve(np.array([99]), np.array([1]))]).steps.size


def test_videos_beyond_the_budget_are_linked(runs, shell, monkeypatch):
    folder = (runs / "a").rename(runs / ODD)
    small, large = sorted(folder.rglob("*.mp4"), key=lambda path: path.stat().st_size)
    monkeypatch.setattr(media, "BUDGET_MB", (large.stat().st_size + 1) / 1e6)
    page = page_of(folder)
    (link,) = re.findall('<a href="(.*?)"', page)
    assert re.fullmatch(r"[\w%/.~-]+", link) and (shell.folder / unquote(link)).samefile(large)
    assert base64.b64encode(small.read_bytes()).decode() in page and "<script" not in page


def test_a_row_cannot_bring_in_files_from_outside_its_run(runs, shell):
    inside = shell.episodes("a")[4]["recording"]
    paths = [f"../a/{inside}", str(runs / "a" / inside)]
    write_rows(
        runs / "b/episodes.jsonl", [{"episode": 0, "return": 0, "recording": x} for x in paths]
    )
    assert "<video" not in page_of("runs/b")


def test_only_an_earlier_report_is_replaced(runs, capsys):
    for _ in range(2):
        report([str(path) for path in sorted(runs.iterdir())])
    first, second = capsys.readouterr().out.split()
    assert first != second and first.startswith("runs/report-")
    report(["runs/b", "--output", first])
    assert "<h1>b</h1>" in (runs.parent / first).read_text()
    (runs / "b/report.html").write_text("mine")
    with pytest.raises(PlugRLError, match="is not a report"):
        report(["runs/b"])
    assert (runs / "b/report.html").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("episodes.jsonl", b"\xff\n"),
        ("episodes.jsonl", b'{"episode":0,"return":"high"}\n'),
        ("summary.json", b'{"format_version":1}'),
        ("client_config.json", b"{"),
        ("server_config.json", b'{"format_version":1,"settings":[]}'),
    ],
)
def test_a_damaged_file_is_named(runs, name, content):
    (runs / "a" / name).write_bytes(content)
    with pytest.raises(PlugRLError, match=f"^runs/a/{name} is damaged.*$"):
        report(["runs/a"])


def test_mistakes_get_one_line(runs, shell, monkeypatch):
    assert "runs is not a run" in shell.start("plugrl report runs").error()
    with pytest.raises(PlugRLError, match="does not exist"):
        report(["runs/c"])
    with pytest.raises(PlugRLError, match="Name a run folder"):
        report([])
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(PlugRLError, match="uv sync --extra report"):
        report(["runs/a"])


def test_help_imports_no_matplotlib():
    command = [sys.executable, "-X", "importtime", "-c", "import plugrl.cli as c; c.main()"]
    done = subprocess.run([*command, "report", "--help"], capture_output=True, text=True)
    assert "--output" in done.stdout and "tyro" in done.stderr and "matplotlib" not in done.stderr


@pytest.mark.slow
def test_seeds_of_one_setting_make_a_band(shell, monkeypatch):
    monkeypatch.chdir(shell.folder)
    flags = {"s0": "--seed 0", "s1": "--seed 1", "other": "--algo.learning-rate 0.0001"}
    for name, more in flags.items():
        shell.run(f"plugrl train classic-v1 --algo.global-steps 16384 --exp-name {name} {more}")
    page = page_of(*map(shell.path, flags))
    assert "<bdi>s0</bdi>, <bdi>s1</bdi> (mean of 2 runs)" in page
    assert "averages over the whole of training" in page and 'id="pairs"' not in page
    assert [row[0] for row in table(page, "differing")] == ["server --algo.learning-rate"]

    plot = base64.b64decode(re.search('"Mean return against.*?base64,(.*?)"', page)[1]).decode()

    def heights(style):
        paths = re.findall(rf'<path [^>]*?\bd="([^"]*)"[^>]*{style}', plot)
        return np.array([re.findall(r"[ML] \S+ (\S+)", path) for path in paths], float)

    rewards = np.array(
        [[x["rollout/reward"] for x in shell.rows(f"{n}/metrics.jsonl")] for n in flags]
    )
    drawn = np.polyfit(rewards[:2].ravel(), heights("stroke-opacity: 0.5").ravel(), 1)
    expected = np.polyval(drawn, np.array([rewards[:2].mean(axis=0), rewards[2]]))
    np.testing.assert_allclose(heights("stroke-width: 1.8"), expected, atol=0.01)


@pytest.mark.slow
def test_the_page_alone_plays_its_videos_offline_and_keeps_text_as_text(runs, shell):
    write_rows(
        runs / "a/episodes.jsonl", [x | {"task": f"{ODD}{x['task']}"} for x in shell.episodes("a")]
    )
    edit(runs / "a/client_config.json", lambda config: config["settings"]["env"].update(name=ODD))
    page_of((runs / "a").rename(runs / ODD), "runs/b")
    shutil.rmtree(runs)
    url, requests, complaints = (shell.folder / "page.html").as_uri(), [], []
    chromium = shutil.which("chromium") or pytest.fail("Install chromium")
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        # Without the page's content policy, which would hide a lapse in escaping.
        for bypass_csp in (True, False):
            page = browser.new_page(offline=True, bypass_csp=bypass_csp)
            page.on("request", lambda request: requests.append(request.url))
            page.on("console", lambda message: complaints.append(message.text))
            page.goto(url)
            assert page.title() == "2 runs · PlugRL report" and not page.locator("script").count()
            labels = page.locator("#results td:first-child").all_inner_texts()
            assert labels[:3] == [ODD, f"{ODD}task 0", f"{ODD}task 1"]
            assert ODD in page.inner_text("#differing") and ODD[:30] in page.inner_text(".clips")
            assert page.evaluate("[...document.images].map(x => x.naturalWidth > 0)") == [True] * 4
            play = """videos => Promise.all(videos.map(video => new Promise((done, fail) => {
                video.onended = () => done([video.videoWidth, video.currentTime > 0]);
                video.play().catch(fail);
            })))"""
            assert page.locator("video").evaluate_all(play) == [[32, True]] * 2
    assert {x for x in requests if not x.startswith("data:")} == {url} and not complaints


def test_tracking_and_saving_make_no_other_experiment(runs):
    shutil.copytree(runs / "a", runs / "again")
    changes = {"track": {"enabled": True}, "keep_checkpoints": 0, "max_connections": 9}
    edit(runs / "again/server_config.json", lambda config: config["settings"].update(changes))
    first, again = read_runs([runs / "a", runs / "again"])
    assert experiment_of(first) == experiment_of(again)
