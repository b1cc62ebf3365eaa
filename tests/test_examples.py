"""The envs in `examples/`, through the commands that their users run."""

import datetime
import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from plugrl_env_client.utils import registration
from plugrl_protocol.errors import PlugRLError

EXAMPLES = Path(__file__).parents[1] / "examples"
CATCH, TRADING = EXAMPLES / "catch_env.py", EXAMPLES / "trading_env.py"


@pytest.fixture
def trading(monkeypatch, tmp_path):
    """Builds the trading env in this process, unregistered, over the text of a price file."""
    monkeypatch.setattr(registration, "register_env", lambda uid: lambda env_class: env_class)
    names = runpy.run_path(str(TRADING))

    def build(text, **config):
        (tmp_path / "prices.csv").write_text(text, "utf-8", newline="")
        config = {"prices": str(tmp_path / "prices.csv"), "days": 3, "window": 1} | config
        return names["TradingEnv"](names["TradingConfig"](**config))

    return build


def price_lines(*closes):
    first = datetime.date(2024, 1, 1)
    return [f"{first + datetime.timedelta(day)},{close}" for day, close in enumerate(closes)]


def price_file(*closes):
    return "\n".join(["Date,Close", *price_lines(*closes)])


def test_catch_runs_as_a_script_and_shows_its_episodes(shell, dummy_port):
    flags = "--num-envs 3 --num-episodes 30 --runner.seed 0 --recorder.episode-freq 30"
    shell.run(f"python {CATCH} catch-v1 --server-port {dummy_port} {flags} --exp-name catch")
    outcomes = set(shell.episodes("catch", "return", "success", "length", "terminated"))
    assert outcomes == {(1, True, 24, True), (-1, False, 24, True)}
    first, last = (
        np.array(Image.open(next(shell.path("catch").rglob(f"{when}/images/screen.png"))))
        for when in ("first", "last")
    )
    assert first.shape == last.shape == (64, 64, 3)
    ball_heights = [
        (frame == (255, 214, 102)).all(2).nonzero()[0].mean() for frame in (first, last)
    ]
    assert ball_heights[0] < 8 and ball_heights[1] > 50


def test_trading_runs_on_a_price_file(shell, dummy_port):
    (shell.folder / "prices.csv").write_text(price_file(100, 100, 110, 99, 120))
    flags = "--env.prices prices.csv --env.days 3 --env.window 1 --exp-name trade"
    shell.client(dummy_port, f"{TRADING} {flags}").wait()
    rows = shell.episodes("trade", "length", "terminated", "buy_and_hold")
    assert rows == [(3, False, pytest.approx(19.9))]


@pytest.mark.parametrize(
    "text",
    [
        price_file(100, 101, 111.1, 99.99, 119.988),
        "\r\n".join(
            ["\ufeffDATE, close ", *price_lines(100, 101, 111.1, 99.99, 119.988)[::-1], ","]
        ),
    ],
    ids=["plain", "newest first from a spreadsheet"],
)
def test_a_position_earns_the_next_unseen_change_less_costs(trading, text):
    env = trading(text)
    observation, _ = env.reset(seed=0)
    days = []
    for action in (2, 0, 0):
        seen = observation.states["changes"].item()
        observation, rewards, *_ = env.step(np.array([action]))
        days.append((seen, rewards.item()))
    np.testing.assert_allclose(days, [(1, 10 - 0.1), (10, 10 - 0.2), (-10, -20)])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Date;Close", "line 1: expected Date and Close, split by commas"),
        (price_file(1, 2, 3), "has 3 prices, and an episode needs 5"),
        (price_file(1, "null", 3), "line 3.*2024-01-02,null"),
        (price_file(1, 0, 3), "line 3"),
        (price_file(1, "2,5", 3), "line 3: expected 2 cells"),
        (price_file(1, 2) + "\n2024-01-01,3", "line 4.*a new date"),
        ("Date,Close\n01/02/2024,1", "line 2.*like 2024-01-31"),
    ],
)
def test_a_price_file_that_could_be_misread_is_refused(trading, text, message):
    with pytest.raises(PlugRLError, match=message):
        trading(text)


@pytest.mark.slow
def test_ppo_trades_better_than_chance_and_than_holding(shell, dummy_port):
    shell.run(f"plugrl train {TRADING} --algo.global-steps 61440 --exp-name run")
    episodes = "--num-envs 100 --total-episodes 200 --runner.seed 1"
    shell.run(f"plugrl eval runs/run {episodes} --exp-name score")
    shell.client(dummy_port, f"{TRADING} {episodes} --exp-name random").wait()
    trained, held = np.mean(shell.episodes("score", "return", "buy_and_hold"), axis=0)
    assert trained > max(held, shell.json("random/summary.json")["mean_return"]) + 30


@pytest.mark.slow
def test_a_policy_trains_on_catch_and_is_filmed(shell):
    shell.run(f"plugrl train {CATCH} --algo.global-steps 256 --algo.buffer-size 256 --exp-name run")
    flags = "--total-episodes 2 --recorder.episode-freq 1 --recorder.record-video"
    shell.run(f"plugrl eval runs/run {flags} --exp-name film")
    assert len(list(shell.path("film").rglob("images/screen.mp4"))) == 2
