"""Remote envs for Stable-Baselines3."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from plugrl.remote import RemoteVectorEnv, last_info


class RemoteVecEnv(VecEnv):
    """Takes the arguments of `RemoteVectorEnv`. Its infos have what `Monitor` would add."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.envs = envs = RemoteVectorEnv(*args, **kwargs)
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)

    def reset(self) -> Any:
        observation, _ = self.envs.reset(seed=self._seeds[0], options=self._options[0])
        self._reset_seeds()
        self._reset_options()
        return observation

    def step_async(self, actions: np.ndarray) -> None:
        self.envs.send(actions)

    def step_wait(self) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        observation, outcome = self.envs.receive()
        done = outcome.terminated | outcome.truncated
        infos: list[dict[str, Any]] = [{} for _ in done]
        for row in done.nonzero()[0].tolist():
            infos[row] = last_info(outcome, row) | {
                "terminal_observation": self.envs.observation_at(outcome.final, row),
                "TimeLimit.truncated": not outcome.terminated[row],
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
        return [wrapper_class.__name__ == "Monitor" for _ in self._get_indices(indices)]
