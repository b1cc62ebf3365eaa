"""The rules of boids-v1 over all pairs of boids, for `xp` as either NumPy or `jax.numpy`."""


def sense(xp, x, y, heading):
    """Each boid's observation and reward."""
    side = 10 * len(x) ** 0.5
    dx, dy = x - x[:, None], y - y[:, None]
    dx, dy = dx - side * xp.round(dx / side), dy - side * xp.round(dy / side)
    squares = dx * dx + dy * dy
    near = (squares < 10**2) & ~xp.eye(len(x), dtype=bool)
    close = near & (squares < 2**2)
    count = near.sum(1)
    share = 1 / xp.maximum(count, 1)
    cos, sin = xp.cos(heading), xp.sin(heading)

    def ahead_and_left(mask, east, north, scale):
        east, north = scale * (mask * east).sum(1), scale * (mask * north).sum(1)
        return cos * east + sin * north, cos * north - sin * east

    cohesion = ahead_and_left(near, dx, dy, share / 10)
    alignment = ahead_and_left(near, cos, sin, share)
    separation = ahead_and_left(close, dx, dy, -1 / 2)
    observation = xp.stack([*cohesion, *alignment, *separation, count / 6], 1)
    return observation, alignment[0] + 0.5 * xp.minimum(count / 6, 1) - close.any(1)


def step(xp, x, y, heading, actions):
    """The next `(x, y, heading)`, the observations and the rewards."""
    side = 10 * len(x) ** 0.5
    heading = heading + 0.2 * xp.clip(actions[:, 0], -1, 1)
    x, y = (x + xp.cos(heading)) % side, (y + xp.sin(heading)) % side
    return (x, y, heading), *sense(xp, x, y, heading)


def flocking_rule(observations):
    """Actions that turn with the neighbours, a little towards them, and away from the closest."""
    return observations[:, 1:2] + 3 * observations[:, 3:4] + 3 * observations[:, 5:6]
