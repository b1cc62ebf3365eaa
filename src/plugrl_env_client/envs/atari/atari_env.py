"""Atari 2600 games on the Arcade Learning Environment."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from plugrl_env_client.envs.base_env import (
    Action,
    BaseEnv,
    BaseEnvConfig,
    ImageArray,
    IndexArray,
    Observation,
    StepResult,
)
from plugrl_env_client.envs.inputs import checked_floats, checked_rows
from plugrl_env_client.utils.registration import register_env, register_env_config
from plugrl_protocol.common.flags import require_at_least


@register_env_config("atari-v1")
@dataclass
class AtariConfig(BaseEnvConfig):
    name: str = "BreakoutNoFrameskip-v4"
    """A game, as in PongNoFrameskip-v4, or as in ALE/Pong-v5 for sticky actions."""
    noop_max: int = 30
    """Start a game with 1 to this many frames of doing nothing, or with none if 0."""
    fire_on_reset: bool = True
    """Press FIRE for one step before each episode, in games that have that action."""
    episodic_life: bool = False
    """End an episode at each lost life. The slot's next episode goes on with the same game."""
    render: bool = False
    """Add the image `env`, the whole screen in colour, to observations."""

    def __post_init__(self) -> None:
        require_at_least(0, self, "noop_max", prefix="env.")


@register_env("atari-v1")
class AtariEnv(BaseEnv):
    """Atari 2600 games, seen as stacks of four small grey frames."""

    extra = "atari"
    requires = ("ale_py", "numba")
    simulators = ("ale-py",)
    truncates = is_trusted = True

    def __init__(self, config: AtariConfig | None = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(config := config or AtariConfig(), *args, **kwargs)

        from plugrl_env_client.envs.atari.game import Game, registered_settings
        from plugrl_env_client.envs.atari.screens import Screens

        settings = registered_settings(config.name)
        if config.max_episode_steps:
            settings = settings | {"max_num_frames_per_episode": 0}
        self._games = [Game(settings, config.noop_max, config.episodic_life) for _ in self.all_rows]
        self._screen_shape = self._games[0].ale.getScreenDims()
        self._screens = Screens(self.num_envs, *self._screen_shape)
        self._actions = self._games[0].actions
        self.single_action_space = Discrete(len(self._actions))
        self._limit = config.max_episode_steps or np.inf
        self._elapsed = np.zeros(self.num_envs, np.int64)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        rows, seeds = self.starting_rows(seed, options)
        for row, episode_seed in zip(rows.tolist(), seeds.tolist(), strict=True):
            game, pair = self._games[row], self._screens.pairs[row]
            if game.is_between_lives and seed is None:
                game.show(pair)
            else:
                game.start(episode_seed, pair)
            if self.config.fire_on_reset:
                game.fire(pair)
        self._screens.restart(rows)
        self._elapsed[rows] = 0
        return self._observe(self.all_rows), {}

    def step_rows(self, rows: IndexArray, actions: Action) -> StepResult:
        rows = checked_rows(rows, self.num_envs)
        outcomes = np.empty((len(rows), 5), np.int64)
        choices = self._checked_choices(actions, len(rows))
        for outcome, row, choice in zip(outcomes, rows.tolist(), choices, strict=True):
            game = self._games[row]
            result = game.step(self._actions[choice], self._screens.pairs[row])
            outcome[:] = *result, game.lives, game.score
        self._screens.push(rows)
        self._elapsed[rows] = elapsed = self._elapsed[rows] + 1
        rewards, terminated, out_of_frames, lives, scores = outcomes.T
        truncated = (out_of_frames > 0) | (elapsed >= self._limit)
        info = {"lives": lives, "score": scores}
        return self._observe(rows), rewards.astype(np.float64), terminated > 0, truncated, info

    def render_rows(self, rows: IndexArray) -> dict[str, ImageArray]:
        if not self.config.render:
            return {}
        rows = checked_rows(rows, self.num_envs)
        frames = np.empty((len(rows), *self._screen_shape, 3), np.uint8)
        for frame, row in zip(frames, rows, strict=True):
            self._games[row].ale.getScreenRGB(frame)
        return {"env": frames}

    def _checked_choices(self, actions: Action, count: int) -> list[int]:
        choices = checked_floats("actions", actions, (count,)).tolist()
        for choice in choices:
            if choice not in range(len(self._actions)):
                raise ValueError(f"Action {choice:g} is not in {self.single_action_space}")
        return list(map(int, choices))

    def _observe(self, rows: IndexArray) -> Observation:
        return Observation(self._screens.images(rows) | self.images(rows), {}, self.config.name)
