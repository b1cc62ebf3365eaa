"""Many simulations of one MuJoCo model."""

from collections.abc import Sequence

import mujoco
import numpy as np

from plugrl_env_client.envs.base_env import IndexArray

Fields = dict[str, np.ndarray]
"""Arrays of `MjData` by name, batch first."""

# MuJoCo packs a state in this order. With the solver's warm start in it, a row steps exactly as
# if it had an `MjData` to itself.
_STATE = sum(
    int(getattr(mujoco.mjtState, f"mjSTATE_{part}"))
    for part in ("QPOS", "QVEL", "ACT", "WARMSTART", "CTRL")
)
# Work that pays only for scenes with many robots or bodies of many geoms, and that changes no
# result for one robot. Older versions of MuJoCo have no islands to disable.
_NEEDLESS = sum(
    int(getattr(mujoco.mjtDisableBit, f"mjDSBL_{work}", 0))
    for work in ("ISLAND", "MIDPHASE", "SENSOR")
)


def stop_profiling() -> None:
    """Each new `MjData` makes MuJoCo time its stages, which takes up to a quarter of a step."""
    if mujoco.get_mjcb_time() is None:  # A user's own clock stays.
        mujoco.set_mjcb_time(None)


class Physics:
    """Keeps a short row of numbers for each simulation, and runs them all through one `MjData`.

    So the memory in use stays within the processor's cache for any number of simulations.
    Results have `qpos`, `qvel` and the `derived` fields, which MuJoCo leaves as they were before
    the last substep's integration.
    """

    def __init__(
        self, model: mujoco.MjModel, num_envs: int, substeps: int, derived: Sequence[str]
    ) -> None:
        model.opt.disableflags |= _NEEDLESS
        self._model, self._data, self._substeps = model, mujoco.MjData(model), substeps
        self._views = {name: getattr(self._data, name) for name in derived}
        self._states = np.zeros((num_envs, mujoco.mj_stateSize(model, _STATE)))
        self._states[:, : model.nq] = model.qpos0

    def poses(self, rows: IndexArray) -> np.ndarray:
        """`qpos` then `qvel`."""
        return self._states[rows, : self._model.nq + self._model.nv]

    def restart(self, rows: IndexArray, poses: np.ndarray) -> Fields:
        model, data = self._model, self._data
        states = np.zeros((len(rows), self._states.shape[1]))
        states[:, : poses.shape[1]] = poses
        derived = self._blank(len(rows))
        # Clears the contact forces, and lets MuJoCo repeat warnings that it has given once.
        mujoco.mj_resetData(model, data)
        for i, state in enumerate(states if derived else ()):
            mujoco.mj_setState(model, data, state, _STATE)
            mujoco.mj_forward(model, data)
            self._collect(derived, i)
        return self._keep(rows, states) | derived

    def step(self, rows: IndexArray, controls: np.ndarray) -> Fields:
        model, data, substeps = self._model, self._data, self._substeps
        load, step, save = mujoco.mj_setState, mujoco.mj_step, mujoco.mj_getState
        states = self._states.take(rows, 0)
        states[:, -model.nu :] = controls
        derived = self._blank(len(rows))
        forces = "cfrc_ext" in derived
        stop_profiling()
        for i, state in enumerate(states):
            load(model, data, state, _STATE)
            step(model, data, substeps)
            save(model, data, state, _STATE)
            if forces:
                mujoco.mj_rnePostConstraint(model, data)
            if derived:
                self._collect(derived, i)
        return self._keep(rows, states) | derived

    def _blank(self, count: int) -> Fields:
        return {name: np.empty((count, *view.shape)) for name, view in self._views.items()}

    def _collect(self, derived: Fields, i: int) -> None:
        for name, view in self._views.items():
            derived[name][i] = view

    def _keep(self, rows: IndexArray, states: np.ndarray) -> Fields:
        self._states[rows] = states
        nq, nv = self._model.nq, self._model.nv
        return {"qpos": states[:, :nq], "qvel": states[:, nq : nq + nv]}
