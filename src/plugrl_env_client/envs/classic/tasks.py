"""The five classic control tasks, each as plain functions of one env's state.

`kernels` compiles every function here, so they keep to floats and tuples.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import cos, pi, sin

import numpy as np

State = tuple[float, ...]
Outcome = tuple[State, float, bool]
"""The next state, the reward, and whether the episode terminated."""


@dataclass(frozen=True)
class Task:
    advance: Callable[[State, float], Outcome]
    """One env step, from a state and an action."""
    observe: Callable[[State], State]
    start: tuple[tuple[float, float], ...]
    """The range from which each number of the first state is drawn uniformly."""


def clip(value: float, low: float, high: float) -> float:
    """Unlike `min` and `max`, this never hides a NaN."""
    return low if value < low else high if value > high else value


def wrap(angle: float) -> float:
    """The same direction, from -pi to pi."""
    return angle - 2 * pi * np.floor(angle / (2 * pi) + 0.5)


def sine_and_cosine(angle: float) -> tuple[float, float]:
    """For the angles of a standing pole, Taylor series exact to rounding beat the library calls."""
    if abs(angle) > 0.25:
        return sin(angle), cos(angle)
    a2 = angle * angle
    a4 = a2 * a2
    # In pairs of terms, which the processor works out side by side.
    sine = (1 - a2 * (1 / 6)) + a4 * (
        (1 / 120 - a2 * (1 / 5040)) + a4 * (1 / 362880 - a2 * (1 / 39916800))
    )
    cosine = (1 - a2 * (1 / 2)) + a4 * (
        (1 / 24 - a2 * (1 / 720)) + a4 * (1 / 40320 - a2 * (1 / 3628800))
    )
    return angle * sine, cosine


def whole_state(state: State) -> State:
    return state


def cart_pole(state: State, action: float) -> Outcome:
    """A 1 kg cart pushed with 10 N, under a uniform pole of 0.1 kg and 1 m; Euler steps."""
    position, speed, angle, spin = state
    dt, half_length, pole_share = 0.02, 0.5, 0.1 / 1.1
    sine, cosine = sine_and_cosine(angle)
    push = (2 * action - 1) * (10 / 1.1) + pole_share * half_length * spin * spin * sine
    spin_rate = (9.8 * sine - push * cosine) / (half_length * (4 / 3 - pole_share * cosine**2))
    speed_rate = push - pole_share * half_length * cosine * spin_rate
    position, angle = position + dt * speed, angle + dt * spin
    fell = (abs(position) > 2.4) | (abs(angle) > 12 * pi / 180)
    return (position, speed + dt * speed_rate, angle, spin + dt * spin_rate), 1.0, fell


def acrobot_rates(state: State, torque: float) -> State:
    """Solve M q'' = f for two links of unit mass, length and inertia, with the elbow driven."""
    shoulder, elbow, shoulder_spin, elbow_spin = state
    bend, coupling = cos(elbow), 0.5 * sin(elbow)
    m11, m12, m22 = 3.5 + bend, 1.25 + 0.5 * bend, 1.25
    forearm_weight = 0.5 * 9.8 * sin(shoulder + elbow)
    weight = 1.5 * 9.8 * sin(shoulder) + forearm_weight
    f1 = coupling * elbow_spin * (elbow_spin + 2 * shoulder_spin) - weight
    f2 = torque - coupling * shoulder_spin**2 - forearm_weight
    scale = 1 / (m11 * m22 - m12 * m12)
    return shoulder_spin, elbow_spin, (m22 * f1 - m12 * f2) * scale, (m11 * f2 - m12 * f1) * scale


def moved(state: State, rates: State, dt: float) -> State:
    a, b, c, d = state
    return a + dt * rates[0], b + dt * rates[1], c + dt * rates[2], d + dt * rates[3]


def acrobot(state: State, action: float) -> Outcome:
    """One Runge-Kutta step, until the tip is a link's length above the shoulder."""
    dt, torque = 0.2, action - 1
    k1 = acrobot_rates(state, torque)
    k2 = acrobot_rates(moved(state, k1, dt / 2), torque)
    k3 = acrobot_rates(moved(state, k2, dt / 2), torque)
    k4 = acrobot_rates(moved(state, k3, dt), torque)
    end = moved(moved(moved(moved(state, k1, dt / 6), k2, dt / 3), k3, dt / 3), k4, dt / 6)
    shoulder, elbow = wrap(end[0]), wrap(end[1])
    raised = cos(shoulder) + cos(shoulder + elbow) < -1
    state = shoulder, elbow, clip(end[2], -4 * pi, 4 * pi), clip(end[3], -9 * pi, 9 * pi)
    return state, 0.0 if raised else -1.0, raised


def observe_acrobot(state: State) -> State:
    shoulder, elbow, shoulder_spin, elbow_spin = state
    return cos(shoulder), sin(shoulder), cos(elbow), sin(elbow), shoulder_spin, elbow_spin


def pendulum(state: State, action: float) -> Outcome:
    """A uniform rod of unit mass and length, upright at angle 0, under a gravity of 10."""
    angle, spin = state
    dt, torque = 0.05, clip(action, -2.0, 2.0)
    cost = wrap(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
    spin = clip(spin + dt * (15 * sin(angle) + 3 * torque), -8.0, 8.0)
    return (angle + dt * spin, spin), -cost, False


def observe_pendulum(state: State) -> State:
    angle, spin = state
    return cos(angle), sin(angle), spin


def drive(state: State, thrust: float, goal: float) -> tuple[State, bool]:
    """Move a car along the hill sin(3 x), with a wall on its left; has it reached `goal`?"""
    position, speed = state
    speed = clip(speed + thrust - 0.0025 * cos(3 * position), -0.07, 0.07)
    position = clip(position + speed, -1.2, 0.6)
    if position == -1.2 and speed < 0:
        speed = 0.0
    return (position, speed), position >= goal and speed >= 0


def mountain_car(state: State, action: float) -> Outcome:
    state, arrived = drive(state, 0.001 * (action - 1), 0.5)
    return state, -1.0, arrived


def continuous_mountain_car(state: State, action: float) -> Outcome:
    """The engine clips the action, but the fuel bill does not."""
    state, arrived = drive(state, 0.0015 * clip(action, -1.0, 1.0), 0.45)
    return state, 100.0 * arrived - 0.1 * action**2, arrived


_VALLEY = ((-0.6, -0.4), (0.0, 0.0))
TASKS = {
    "CartPole-v1": Task(cart_pole, whole_state, ((-0.05, 0.05),) * 4),
    "Acrobot-v1": Task(acrobot, observe_acrobot, ((-0.1, 0.1),) * 4),
    "Pendulum-v1": Task(pendulum, observe_pendulum, ((-pi, pi), (-1.0, 1.0))),
    "MountainCar-v0": Task(mountain_car, whole_state, _VALLEY),
    "MountainCarContinuous-v0": Task(continuous_mountain_car, whole_state, _VALLEY),
}
