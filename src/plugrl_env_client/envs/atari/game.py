"""One emulator, played by the rules of Gymnasium's `AtariPreprocessing`."""

import itertools
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from ale_py import Action, ALEInterface, LoggerMode, roms

from plugrl_protocol.errors import unknown_name

FRAME_SKIP = 4
_NOOP, _FIRE = Action.NOOP.value, Action.FIRE.value


def registered_settings(name: str) -> dict[str, Any]:
    """The keyword arguments with which ale-py registers `name`."""
    # Its other names skip a random number of frames, which leaves no two frames to pool.
    known = {
        uid: spec.kwargs
        for uid, spec in gym.registry.items()
        if spec.entry_point == "ale_py.env:AtariEnv" and uid.endswith(("NoFrameskip-v4", "-v5"))
    }
    if name not in known:
        raise unknown_name("atari-v1 game", name, known)
    return known[name]


class Game:
    """ALE takes a seed only when it loads a ROM, which costs as much as hundreds of steps.

    So the ROM is loaded once, and all that is random, the no-ops and sticky actions, is drawn here.
    """

    def __init__(self, settings: dict[str, Any], noop_max: int, episodic_life: bool) -> None:
        ALEInterface.setLoggerMode(LoggerMode.Error)
        self.ale = ale = ALEInterface()
        ale.setFloat("repeat_action_probability", 0.0)
        ale.setInt("max_num_frames_per_episode", settings["max_num_frames_per_episode"])
        ale.setInt("random_seed", 0)
        ale.loadROM(roms.get_rom_path(settings["game"]))
        self._loaded = ale.cloneState(include_rng=True)
        self._stickiness = settings["repeat_action_probability"]
        self._noop_max, self._episodic_life = noop_max, episodic_life
        self._sticks: Iterator[bool] = itertools.repeat(False)
        self._held = _NOOP
        self.actions: list[int] = [action.value for action in ale.getMinimalActionSet()]
        self.score = self.lives = 0
        self.is_between_lives = False

    def start(self, seed: int, pair: np.ndarray) -> None:
        """Begin the game that Gymnasium's env begins from `seed`."""
        ale = self.ale
        noop_seed, sticky_seed = np.random.SeedSequence(seed).generate_state(2).tolist()
        # Either call alone leaves traces of the last game: a reset in Assault, a restore in Qbert.
        ale.restoreState(self._loaded)
        ale.reset_game()
        if self._stickiness:
            self._sticks = _sticks(sticky_seed, self._stickiness)
        self._held, self.score, self.is_between_lives = _NOOP, 0, False
        if self._noop_max:
            for _ in range(np.random.default_rng(noop_seed).integers(1, self._noop_max + 1)):
                self._frame(_NOOP)
        self.lives = ale.lives()
        self.show(pair)

    def show(self, pair: np.ndarray) -> None:
        """Put the present screen alone in `pair`."""
        self.ale.getScreenGrayscale(pair[0])
        pair[1] = 0

    def fire(self, pair: np.ndarray) -> None:
        if _FIRE in self.actions:
            self.step(_FIRE, pair)

    def step(self, action: int, pair: np.ndarray) -> tuple[int, bool, bool]:
        """Returns the reward, `terminated` and `truncated`, and puts two screens in `pair`."""
        ale, score = self.ale, self.score
        self.is_between_lives = False
        for frame in range(FRAME_SKIP):
            self._frame(action)
            lives, self.lives = self.lives, ale.lives()
            is_over = ale.game_over()
            # Some games run on for a moment with no life left, which is not worth an episode.
            if is_over or (self._episodic_life and 0 < self.lives < lives):
                self.is_between_lives = not is_over
                # Gymnasium reads no screen here, and pools its last result with its newest screen.
                terminated = not is_over or ale.game_over(with_truncation=False)
                return self.score - score, terminated, ale.game_truncated()
            if frame == FRAME_SKIP - 2:
                np.maximum(pair[0], pair[1], out=pair[0])
                ale.getScreenGrayscale(pair[1])
        ale.getScreenGrayscale(pair[0])
        return self.score - score, False, False

    def _frame(self, action: int) -> None:
        if not next(self._sticks):
            self._held = action
        self.score += self.ale.act(self._held)


def _sticks(seed: int, probability: float) -> Iterator[bool]:
    """Whether each frame repeats the last one's action, as ALE draws that from `seed`."""
    twister = np.random.RandomState(seed)
    while True:
        # Every other draw is for the second player.
        draws = twister.randint(2**32, size=1024, dtype=np.uint32)[::2]
        yield from (draws < probability * 2**32).tolist()
