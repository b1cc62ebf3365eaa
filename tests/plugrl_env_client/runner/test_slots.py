import jax.numpy as jnp
import numpy as np
import pytest

from plugrl_env_client.runner.reports import Reporter
from plugrl_env_client.runner.slots import Slots
from plugrl_protocol.rows import Rows


@pytest.mark.parametrize(
    ("threshold", "infos", "expected"),
    [
        (None, [{}, {}], np.nan),
        (1, [{}, {}], 1),
        (2, [{}, {}], 0),
        (1, [{}, {"success": False}], 0),
        (2, [{"success": [True]}, {"success": [False]}], 1),
        (2, [{}, {"success": jnp.array([True])}], 1),
        (1, [{}, {"success": "yes"}], 1),
    ],
)
def test_info_decides_success_and_the_threshold_only_in_its_absence(threshold, infos, expected):
    slots, row = Slots(1, threshold, Reporter(0, None)), Rows.span(0, 1)
    slots.start(row.ids, row.ids, row.ids)
    for reward, info in zip((1.0, 0.0), infos, strict=True):
        endings = slots.record(
            row, np.array([reward]), np.array([not reward]), np.array([False]), info
        )
    np.testing.assert_equal(endings.success, [expected])
