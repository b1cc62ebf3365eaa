"""The two ways to run a MuJoCo task's rows: on whole arrays, or through Gymnasium's envs."""

import functools
from collections.abc import Sequence
from typing import Any, Protocol

import mujoco
import numpy as np

from plugrl_env_client.envs.base_env import BoolArray, IndexArray, RewardArray
from plugrl_env_client.envs.mujoco.physics import Fields, Physics, stop_profiling
from plugrl_env_client.envs.mujoco.tasks import Task
from plugrl_env_client.envs.plain_envs import PlainEnvs
from plugrl_protocol.seeds import start_noise

Outcome = tuple[np.ndarray, RewardArray, BoolArray, dict[str, np.ndarray]]
"""Observations, rewards, `terminated` and info."""


class Batch(Protocol):
    """Rows of one task, with float64 observations and no time limit. A pose is `qpos`, `qvel`."""

    observation_size: int

    def restart(self, rows: IndexArray, seeds: IndexArray, poses: np.ndarray | None) -> np.ndarray:
        """Start `rows` in `poses`, or else as their seeds say, and return their observations."""

    def step(self, rows: IndexArray, actions: np.ndarray) -> Outcome: ...

    def poses(self, rows: IndexArray) -> np.ndarray: ...


class ArrayBatch:
    def __init__(self, task: Task, model: mujoco.MjModel, substeps: int, num_envs: int) -> None:
        self._task, self._model = task, model
        self._physics = Physics(model, num_envs, substeps, task.derived)
        self._duration = model.opt.timestep * substeps
        self._places = np.zeros((num_envs, 2))
        no_rows = np.arange(0)
        self.observation_size = self.restart(no_rows, no_rows, None).shape[1]

    def restart(self, rows: IndexArray, seeds: IndexArray, poses: np.ndarray | None) -> np.ndarray:
        fields = self._physics.restart(rows, self._starts(seeds) if poses is None else poses)
        self._places[rows] = self._task.locate(fields, self._model)
        return self._observe(fields)

    def step(self, rows: IndexArray, actions: np.ndarray) -> Outcome:
        task = self._task
        fields = self._physics.step(rows, actions)
        places = task.locate(fields, self._model)
        velocities = (places - self._places.take(rows, 0)) / self._duration
        self._places[rows] = places

        terms = {
            "reward_forward": task.speed_reward * velocities[:, 0],
            "reward_ctrl": -task.control_cost * task.effort(actions),
        }
        terminated = np.zeros(len(rows), bool)
        if task.healthy:
            terminated = ~task.healthy(fields)
            terms["reward_survive"] = task.healthy_reward * (~terminated | task.pays_for_fall)
        if task.contact_cost:
            terms["reward_contact"] = -task.contact_cost(fields)
        rewards = functools.reduce(np.add, terms.values())
        info = self._motion(fields["qpos"], velocities) | terms
        return self._observe(fields), rewards, terminated, info

    def poses(self, rows: IndexArray) -> np.ndarray:
        return self._physics.poses(rows)

    def _starts(self, seeds: IndexArray) -> np.ndarray:
        nq, nv = self._model.nq, self._model.nv
        noise = start_noise(seeds, nq + 2 * nv)
        poses = 2 * noise[:, : nq + nv] - 1
        if self._task.normal_start_speeds:  # The Box-Muller transform.
            poses[:, nq:] = np.sqrt(-2 * np.log(noise[:, nq + nv :])) * np.cos(
                np.pi * poses[:, nq:]
            )
        poses *= self._task.start_spread
        poses[:, :nq] += self._model.qpos0
        return poses

    def _observe(self, fields: Fields) -> np.ndarray:
        return np.concatenate([fields["qpos"][:, self._task.axes :], *self._task.sense(fields)], 1)

    def _motion(self, qpos: np.ndarray, velocities: np.ndarray) -> dict[str, np.ndarray]:
        info = {"x_position": qpos[:, 0], "x_velocity": velocities[:, 0]}
        if self._task.axes == 2:
            info["y_position"], info["y_velocity"] = qpos[:, 1], velocities[:, 1]
            info["distance_from_origin"] = np.hypot(qpos[:, 0], qpos[:, 1])
        if self._task.reports_height:
            info["z_distance_from_origin"] = qpos[:, 1] - self._model.qpos0[1]
        return info


class GymnasiumBatch:
    def __init__(self, envs: Sequence[Any]) -> None:
        """`envs` are unwrapped instances of Gymnasium's `MujocoEnv`."""
        self._envs, self._plain = envs, PlainEnvs(envs)
        self.observation_size: int = envs[0].observation_space.shape[0]

    def restart(self, rows: IndexArray, seeds: IndexArray, poses: np.ndarray | None) -> np.ndarray:
        self._plain.reset(rows, seeds)
        if poses is not None:
            for row, pose in zip(rows, poses, strict=True):
                env = self._envs[row]
                set_pose(env, pose)
                self._plain.observations[row] = env._get_obs()
        return self._observe(rows)

    def step(self, rows: IndexArray, actions: np.ndarray) -> Outcome:
        stop_profiling()
        rewards, terminated, _, info = self._plain.step(rows, actions)
        return self._observe(rows), rewards, terminated, info

    def poses(self, rows: IndexArray) -> np.ndarray:
        return np.array([self._envs[row].state_vector() for row in rows])

    def _observe(self, rows: IndexArray) -> np.ndarray:
        observations = np.array([self._plain.observations[row] for row in rows])
        return observations.reshape(len(rows), *self._envs[0].observation_space.shape)


def set_pose(env: Any, pose: np.ndarray) -> None:
    """Put one of Gymnasium's envs in a pose, with nothing left over from the one before."""
    mujoco.mj_resetData(env.model, env.data)
    env.set_state(pose[: env.model.nq], pose[env.model.nq :])
