"""Remote envs for Stable-Baselines3."""

import time
from typing import Any

import numpy as np

from plugrl.remote import RemoteVectorEnv, last_info, observation_at

try:
    from stable_baselines3.common.monitor import Monitor
    from stable_baselines3.common.vec_env import VecEnv
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}; install plugrl[sb3]", name=error.name) from None


class RemoteVecEnv(VecEnv):
    """Takes the arguments of `RemoteVectorEnv`. Its infos have what `Monitor` would add."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.envs = envs = RemoteVectorEnv(*args, **kwargs, autoreset_mode="SameStep")
        self._began = time.monotonic()
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)

    def reset(self) -> Any:
        options = next(filter(None, self._options), None)
        observation, _ = self.envs.reset(seed=self._seeds[0], options=options)
        self._reset_seeds()
        self._reset_options()
        return observation

    def step_async(self, actions: np.ndarray) -> None:
        self.envs.send(actions)

    def step_wait(self) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        observation, outcome = self.envs.receive()
        done = outcome.ended
        infos: list[dict[str, Any]] = [{} for _ in done]
        for row in done.nonzero()[0].tolist():
            infos[row] = last_info(outcome, row) | {
                "terminal_observation": observation_at(outcome.final, row),
                "TimeLimit.truncated": not outcome.terminated[row],
            }
            if not np.isnan(outcome.lengths[row]):
                infos[row]["episode"] = {
                    "r": float(outcome.returns[row]),
                    "l": int(outcome.lengths[row]),
                    "t": time.monotonic() - self._began,
                }
        return observation, outcome.rewards.astype(np.float32), done, infos

    def close(self) -> None:
        self.envs.close()

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self.envs, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        raise NotImplementedError("Remote envs take their settings from their clients' flags")

    def env_method(self, method_name: str, *args: Any, **kwargs: Any) -> list[Any]:
        raise NotImplementedError("The methods of remote envs cannot be called")

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]
