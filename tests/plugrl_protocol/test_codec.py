import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from plugrl_protocol import codec
from plugrl_protocol.codec import pack, unpack
from plugrl_protocol.errors import ProtocolError

DTYPES = st.one_of(
    hnp.boolean_dtypes(),
    hnp.integer_dtypes(),
    hnp.unsigned_integer_dtypes(),
    hnp.floating_dtypes(),
    hnp.unicode_string_dtypes(min_len=1, endianness="<"),
)


def test_an_array_has_the_bytes_that_the_protocol_gives():
    assert pack(np.array([1, 2], np.uint8)).hex() == (
        "84c40b5f5f6e6461727261795f5fc3c40464617461c4020102c4056474797065a37c7531c40573686170659102"
    )


@given(hnp.arrays(DTYPES, hnp.array_shapes(min_dims=0, min_side=0)))
def test_arrays_survive_in_any_order_of_bytes_and_axes(array):
    for sent in (array, array.T):
        received = unpack(pack({"x": sent}))["x"]
        assert received.dtype == sent.dtype
        np.testing.assert_array_equal(received, sent)


def test_a_large_strided_array_survives():
    array = np.arange(2**16).reshape(256, 256)[::2].T
    np.testing.assert_array_equal(unpack(pack(array)), array)


def test_scalars_keep_their_type():
    received = unpack(pack([np.float32(1.5), np.bool_(True)]))
    assert received == [1.5, True] and [type(x) for x in received] == [np.float32, np.bool_]


@pytest.mark.parametrize(
    ("dtype", "shape", "data"),
    [
        ("|O", [1], bytes(8)),
        ("<c8", [1], bytes(8)),
        ("|V8", [1], bytes(8)),
        ("<f3", [1], bytes(3)),
        ("<f4", [2**40], bytes(4)),
        ("<f4", [2**40], None),
        ("<f4", [1], bytes(8)),
        ("<f4", "x", bytes(4)),
    ],
)
def test_a_bad_array_header_is_refused(dtype, shape, data):
    header = {b"__ndarray__": True, b"dtype": dtype, b"shape": shape, b"data": data}
    with pytest.raises(ProtocolError):
        unpack(msgpack.packb(header))


def test_values_are_counted_exactly_in_every_msgpack_format(monkeypatch):
    lengths = 1, 2, 4, 8, 16, 40, 300, 70_000
    values = [None, True, 0.5, *(sign * 2**bits for bits in (0, 7, 9, 17, 33) for sign in (1, -1))]
    for n in lengths:  # Filled with bytes that would read as headers.
        values += "\u0700" * n, "a" * n, b"\xdd" * n, msgpack.ExtType(1, b"\xdd" * n)
    message = [*values, [0] * 70_000, {"a": [1]}, dict.fromkeys("abcdefghijklmnopq"), [2, 3]]
    count = 1 + len(message) + 70_000 + 3 + 34 + 2
    for frame in pack(message), msgpack.packb(message, use_single_float=True):
        monkeypatch.setattr(codec, "MAX_VALUES", count)
        assert unpack(frame) == message
        monkeypatch.setattr(codec, "MAX_VALUES", count - 1)
        with pytest.raises(ProtocolError, match="values outside its arrays"):
            unpack(frame)
