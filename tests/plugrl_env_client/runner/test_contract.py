import numpy as np
import pytest

from plugrl_env_client.envs.base_env import Observation
from plugrl_env_client.runner import info
from plugrl_env_client.runner.contract import Contract
from plugrl_protocol.errors import PlugRLError

STATE, IMAGE, FLAGS = np.zeros((2, 3)), np.zeros((2, 4, 4, 3), np.uint8), np.zeros(2, bool)
GOOD = Observation({"eye": IMAGE}, {"arm": STATE}, ("a", "b")), [0, 1.5], FLAGS, [0, 1], None


def changed(place, value):
    return (*GOOD[:place], value, *GOOD[place + 1 :])


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (GOOD[:4], "(Observation, rewards, terminated, truncated, info), not a tuple of 4"),
        (changed(0, STATE), "an Observation must come first, not float64 of shape (2, 3)"),
        (changed(0, Observation(IMAGE, {})), "images must be a dict by name"),
        (
            changed(0, Observation({"eye": IMAGE / 1}, {})),
            "'eye' must be uint8 [2, h, w, c]: float64",
        ),
        (changed(0, Observation({"eye": IMAGE[0]}, {})), "uint8 [4, 4, 3]"),
        (changed(0, Observation({}, {"arm": STATE[0]})), "'arm' must be 2 rows of numbers"),
        (changed(0, Observation({}, {"arm": STATE.astype(object)})), "object [2, 3]"),
        (changed(0, Observation({}, {"arm": np.array([[0], [1e39]])})), "row 1 has 1e+39"),
        (changed(0, Observation({}, {}, ["one"])), "text must be 2 strings"),
        (changed(1, 1.0), "rewards must be numbers of shape (2,), not a float"),
        (changed(1, STATE), "not float64 of shape (2, 3)"),
        (changed(1, [np.nan, 0]), "rewards must be finite as float32, but row 0 has nan"),
        (changed(2, np.array([0.5, 0])), "terminated must be booleans"),
        (changed(3, None), "truncated must be booleans"),
    ],
)
def test_a_breach_is_named_with_what_was_expected(result, expected):
    Contract("my-v1").step(GOOD, 2)
    with pytest.raises(PlugRLError, match="my-v1 broke the env contract in what step") as error:
        Contract("my-v1").step(result, 2)
    assert expected in str(error.value)


def test_only_the_scalars_of_an_info_reach_a_row():
    loop = {}
    loop["loop"] = loop
    given = {
        "batched": np.array([1, 2]),
        "shared": np.float32(0.5),
        "column": np.array([[1], [2]]),
        "listed": ["x", None],
        "masked": np.array([7, 8]),
        "_masked": np.array([True, False]),
        'a"b': 2**70,
        "return": 3,
        "short": np.arange(3),
        "ragged": [[1], [1, 2]],
        "nested": loop,
        "thing": object(),
    }
    row = {key: x[0] for key, x in info.scalars(given, 2, np.array([1])).items()}
    assert row == {
        "batched": 2,
        "shared": 0.5,
        "column": 2,
        "listed": None,
        "masked": None,
        "a_b": 2**70,
    }
    whole = info.of_row(given, 2, 1)
    assert (whole["batched"], whole["short"], whole["ragged"]) == (2, [0, 1, 2], [1, 2])
