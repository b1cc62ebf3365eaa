"""Draws a flock from above."""

import numpy as np

from plugrl_env_client.envs.base_env import ImageArray

SIZE = 480
_BACKGROUND, _MARK = (16, 20, 32), (255, 255, 255)
_ARROWHEAD = np.array([1.3, -0.9 + 0.7j, -0.9 - 0.7j])
"""A boid that heads along x, in the torus's units."""
_LEAST_SCALE = 1.5
"""The fewest pixels to a unit of that shape, so that boids show on a wide torus too."""
_PRIMARIES = np.array([0, 1, 2]) * 2 * np.pi / 3


def draw(poses: np.ndarray, side: float, marked: np.ndarray) -> ImageArray:
    """For each of the `marked` boids, the whole flock with a ring around that one.

    `poses` is `[n, 3]`: x, y and heading. y points up, and a boid's hue is its heading.
    """
    from PIL import Image, ImageDraw  # Every command imports every family.

    x, y, headings = poses.T
    scale = SIZE / side
    zoom = max(scale, _LEAST_SCALE)
    centres = scale * (x + 1j * (side - y))
    corners = centres[:, None] + zoom * np.exp(-1j * headings)[:, None] * _ARROWHEAD
    colours = (165 + 90 * np.cos(headings[:, None] - _PRIMARIES)).astype(int)
    picture = Image.new("RGB", (SIZE, SIZE), _BACKGROUND)
    pen = ImageDraw.Draw(picture)
    outlines = corners.astype(complex).view(float)
    for outline, colour in zip(outlines.tolist(), colours.tolist(), strict=True):
        pen.polygon(outline, tuple(colour))

    frames, radius = np.empty((len(marked), SIZE, SIZE, 3), np.uint8), 2 * zoom + 2
    for frame, centre in zip(frames, centres[marked].tolist(), strict=True):
        own, (left, top) = picture.copy(), (centre.real - radius, centre.imag - radius)
        ImageDraw.Draw(own).ellipse((left, top, left + 2 * radius, top + 2 * radius), None, _MARK)
        frame[:] = np.asarray(own)
    return frames
