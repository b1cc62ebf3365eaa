import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from plugrl_protocol import openpi
from plugrl_protocol.codec import pack, unpack
from plugrl_protocol.errors import PlugRLError, ProtocolError
from plugrl_protocol.observation import Observation

KEYS = st.sampled_from(["obs", "images", "states", "text", b"raw", *openpi.LIBERO])
SHAPES = array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=2)
LEAVES = st.one_of(
    arrays(st.sampled_from(["u1", ">f4", "?", "<U2"]), SHAPES),
    st.none() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text() | st.binary(),
)
VALUES = st.recursive(LEAVES, lambda x: st.lists(x) | st.dictionaries(KEYS, x), max_leaves=4)


@given(st.dictionaries(KEYS, VALUES, max_size=3))
def test_any_map_is_a_batch_of_one_or_a_protocol_error(message):
    try:
        observation = openpi.read_request(unpack(pack(message)))
    except ProtocolError:
        return
    assert all(x.dtype == np.uint8 and x.ndim == 4 for x in observation.images.values())
    parts = [*observation.images.values(), *observation.states.values(), observation.texts(1)]
    assert {len(x) for x in parts} == {1}


def test_an_env_without_text_leaves_the_prompt_to_the_server():
    states = {"obs": np.zeros((2, 3))}
    for text in None, "", ["", ""]:
        assert openpi.flat_keys(Observation({}, states, text)) == {"obs": "states.obs"}
    assert openpi.flat_keys(Observation({}, states, ["", "go"]))["prompt"] == "text"


@pytest.mark.parametrize(("image", "state"), [("wrist", "wrist"), ("wrist", "prompt")])
def test_no_part_hides_another_of_its_name(image, state):
    images, states = {image: np.zeros((1, 2, 2, 3), "u1")}, {state: np.zeros((1, 2))}
    with pytest.raises(PlugRLError, match=f"two parts named '{state}'.*--openpi.keys"):
        openpi.flat_keys(Observation(images, states, "lift it"))
