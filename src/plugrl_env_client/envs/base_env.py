"""What an env plugin subclasses."""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from gymnasium import Space
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from plugrl_protocol.observation import Observation

__all__ = [
    "Action",
    "BaseEnv",
    "BaseEnvConfig",
    "BoolArray",
    "ImageArray",
    "IndexArray",
    "Observation",
    "RewardArray",
    "StateArray",
    "StepResult",
    "TextArray",
]

Action = NDArray[Any]
BoolArray = NDArray[np.bool_]
ImageArray = NDArray[np.uint8]
IndexArray = NDArray[np.int64]
RewardArray = NDArray[np.floating[Any]]
StateArray = NDArray[Any]
TextArray = NDArray[np.str_]
StepResult = tuple[Observation, RewardArray, BoolArray, BoolArray, dict[str, Any]]


@dataclass
class BaseEnvConfig:
    """The env's settings."""

    max_episode_steps: int | None = None
    """Truncate episodes after this many env steps, in place of the env's own limit."""


class BaseEnv(VectorEnv):
    """A batch of envs that never resets by itself.

    A subclass sets `single_action_space`, and writes `reset` and either `step` or `step_rows`.
    It may also write `render_rows`.
    """

    metadata: dict[str, Any] = {"autoreset_mode": AutoresetMode.DISABLED}  # noqa: RUF012

    extra: ClassVar[str] = ""
    """The extra that installs the modules in `requires`."""
    requires: ClassVar[tuple[str, ...]] = ()
    """Modules that the env imports once it is built."""
    simulators: ClassVar[tuple[str, ...]] = ()
    """Distributions whose versions can change a score, and so go into the summary."""
    truncates: ClassVar[bool] = False
    """Whether the env applies `config.max_episode_steps` itself. If not, a wrapper does."""
    resets_lazily: ClassVar[bool] = False
    """Whether even its first reset may name only some rows, which spares idle ones a start."""
    rows_interact: ClassVar[bool] = False
    """Whether the rows share a world, so that their number is part of the task."""
    render_flag: ClassVar[str] = "render"
    """The config's switch for `render_rows`, which the recorder turns on in order to film."""
    is_trusted: ClassVar[bool] = False
    """Hold this very class to the contract on its first step alone, to save time."""

    min_group_size: int = 8
    """The fewest rows whose step takes long enough to be worth a message of their own."""
    task_period: int = 1
    """Ids that are equal modulo this are of one task. A slot then keeps to a task while it can."""
    reference_returns: tuple[float, float] | None = None
    """The returns that count as 0 and as 100 in a `normalized_score`."""
    defer_images: bool = False
    """Set by the runner, which then calls `render_rows` for just the frames that it needs."""

    def __init__(
        self,
        config: Any,
        num_envs: int = 1,
        process_id: int | None = None,
        total_processes: int | None = None,
    ) -> None:
        self.config = config
        self.num_envs = num_envs
        self.process_id = process_id
        self.total_processes = total_processes
        self.all_rows: IndexArray = np.arange(num_envs)

    @functools.cached_property
    def action_space(self) -> Space[Any]:  # type: ignore[override]
        return batch_space(self.single_action_space, self.num_envs)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Restart the rows in `options["reset_indices"]`, or all, and return the whole batch.

        This one only seeds `np_random`, as Gymnasium's does for those who call it from theirs.
        """
        self.seed_rngs(seed)
        return Observation({}, {}), {}

    def step(self, actions: Action) -> StepResult:
        return self.step_rows(self.all_rows, actions)

    def step_rows(self, rows: IndexArray, actions: Action) -> StepResult:
        """Step only `rows`. The actions and all results have one entry for each of them.

        An env that writes this must also accept empty `reset_indices`.
        """
        raise NotImplementedError

    def render_rows(self, rows: IndexArray) -> dict[str, ImageArray]:
        """Draw `rows` as they are now. It must change nothing, a shared generator included."""
        return {}

    def snapshot_rows(self, rows: IndexArray) -> np.ndarray:
        """The little that `render_snapshots` needs in order to draw `rows` later as they are now.

        With these two, the recorder draws an episode only once it knows that it will keep it.
        """
        raise NotImplementedError

    def render_snapshots(self, snapshots: np.ndarray) -> dict[str, ImageArray]:
        raise NotImplementedError

    def images(self, rows: IndexArray) -> dict[str, ImageArray]:
        """What an env with `render_rows` puts in an observation: nothing, if the runner draws."""
        return {} if self.defer_images else self.render_rows(rows)

    def seed_rngs(self, seed: int | None) -> None:
        """Reseed `self.np_random`, unless `seed` is None."""
        if seed is not None:
            self._np_random, self._np_random_seed = seeding.np_random(int(seed))

    def starting_rows(
        self, seed: int | None, options: dict[str, Any] | None
    ) -> tuple[IndexArray, IndexArray]:
        """Read the arguments of `reset`: the rows to restart, and a seed for each."""
        self.seed_rngs(seed)
        options = options or {}
        rows = reset_indices(options, self.all_rows)
        if options.get("episode_seeds") is None:
            # `integers` would take longer than a whole step of a cheap env.
            bits = self.np_random.bit_generator.random_raw(len(rows)).view(np.uint32)
            return rows, bits[: len(rows)].astype(np.int64)
        seeds = np.asarray(options["episode_seeds"]).astype(np.int64)
        if seeds.shape != rows.shape:
            raise ValueError(f"Got {seeds.size} episode_seeds for {len(rows)} restarted rows")
        return rows, seeds


def reset_indices(options: dict[str, Any] | None, all_rows: IndexArray) -> IndexArray:
    chosen = (options or {}).get("reset_indices")
    return all_rows if chosen is None else all_rows[np.asarray(chosen, np.int64)]
