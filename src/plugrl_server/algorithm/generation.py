"""What is kept of a generation's episodes."""

from dataclasses import dataclass

import numpy as np

from plugrl_server.algorithm.base import Transitions

JOB = "job"
"""The note that says which of the generation's episodes a transition is from."""


@dataclass(slots=True)
class Generation:
    """One whole episode for each job."""

    returns: np.ndarray
    lengths: np.ndarray
    """In env steps."""
    count: int
    """Of all the transitions."""
    mean: np.ndarray
    variance: np.ndarray
    """Of the states that were acted on."""
    transitions: Transitions | None
    """In the order of their jobs, for an algorithm that needs them."""

    def __len__(self) -> int:
        return self.count
