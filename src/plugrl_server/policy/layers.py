"""An MLP and a CNN, as pure functions over a flat dict of named arrays."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Tensors = dict[str, Any]

CNN_FEATURES = 512
# Channels, kernel size and stride of each layer, as in DQN (Mnih et al., 2015).
_CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_SMALLEST_UNPADDED = 36
_LARGEST_SIDE = 128


def _layer(rng: np.random.Generator, name: str, shape: Sequence[int], gain: float) -> Tensors:
    """Orthogonal weights and zero biases. NumPy makes them, so every device starts alike."""
    rows, columns = math.prod(shape[:-1]), shape[-1]
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q *= gain * np.sign(np.diag(r))
    weight = (q if rows >= columns else q.T).reshape(shape).astype(np.float32, order="C")
    return {f"{name}.weight": weight, f"{name}.bias": np.zeros(columns, np.float32)}


def _dense(params: Tensors, name: str, x: jax.Array) -> jax.Array:
    # A GPU's default keeps 10 bits, which would show in probability ratios and between devices.
    return jnp.dot(x, params[f"{name}.weight"], precision="highest") + params[f"{name}.bias"]


def init_mlp(
    rng: np.random.Generator,
    name: str,
    sizes: Sequence[int],
    last_gain: float,
    gain: float = 2**0.5,
) -> Tensors:
    params: Tensors = {}
    for index, shape in enumerate(itertools.pairwise(sizes)):
        is_last = index == len(sizes) - 2
        params |= _layer(rng, f"{name}.{index}", shape, last_gain if is_last else gain)
    return params


def mlp(
    params: Tensors, name: str, x: jax.Array, activation: Callable[[Any], Any] = jnp.tanh
) -> jax.Array:
    x, index = _dense(params, f"{name}.0", x), 1
    while f"{name}.{index}.weight" in params:
        x, index = _dense(params, f"{name}.{index}", activation(x)), index + 1
    return x


def init_cnn(rng: np.random.Generator, name: str, image_shape: Sequence[int]) -> Tensors:
    params: Tensors = {}
    inputs = image_shape[-1]
    for index, (outputs, kernel, _) in enumerate(_CONVOLUTIONS):
        params |= _layer(rng, f"{name}.{index}", (kernel, kernel, inputs, outputs), math.sqrt(2))
        inputs = outputs
    image = jax.ShapeDtypeStruct((1, *image_shape), np.uint8)
    size = jax.eval_shape(lambda image: _convolve(params, name, image), image).size
    return params | _layer(rng, f"{name}.out", (size, CNN_FEATURES), math.sqrt(2))


def cnn(params: Tensors, name: str, image: jax.Array) -> jax.Array:
    """uint8 `[n, h, w, c]` to `[n, CNN_FEATURES]`."""
    return jax.nn.relu(_dense(params, f"{name}.out", _convolve(params, name, image)))


def _convolve(params: Tensors, name: str, image: jax.Array) -> jax.Array:
    x = image.astype(jnp.float32) / 255
    # The dense layer grows with the area, so a large image is averaged down first.
    if (factor := math.ceil(max(x.shape[1:3]) / _LARGEST_SIDE)) > 1:
        window = (1, factor, factor, 1)
        x = jax.lax.reduce_window(x, 0.0, jax.lax.add, window, window, "SAME") / factor**2
    padding = "VALID" if min(x.shape[1:3]) >= _SMALLEST_UNPADDED else "SAME"
    for index, (_, _, stride) in enumerate(_CONVOLUTIONS):
        weight, layout = params[f"{name}.{index}.weight"], ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(x, weight, (stride, stride), padding, None, None, layout)
        x = jax.nn.relu(x + params[f"{name}.{index}.bias"])
    return x.reshape(len(x), -1)
