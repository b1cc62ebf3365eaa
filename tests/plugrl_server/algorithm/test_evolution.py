"""Worked examples of the evolutionary algorithms, and of what they stand on."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("jax")

import cmaes

from plugrl_protocol.observation import Observation
from plugrl_protocol.spaces import ActionSpace
from plugrl_server.algorithm import ars, erl, openes
from plugrl_server.algorithm.base import Transitions
from plugrl_server.algorithm.evolution_algorithm import (
    ARSConfig,
    CMAConfig,
    ERLConfig,
    OpenESConfig,
)
from plugrl_server.algorithm.generation import JOB, Generation
from plugrl_server.policy.base import STATE, TICKET, EnvDescription
from plugrl_server.policy.model import Model
from plugrl_server.policy.spec import PolicySpec
from plugrl_server.serving.buffer import GenerationBuffer


def learner_of(config, size=1, **policy):
    """For an env of `size` numbers and one action. Its first generation is planned."""
    flags, space = config.policy_class(**policy), ActionSpace((1,), (-1.0,), (1.0,), False)
    env = EnvDescription("env", Observation({}, {"x": np.zeros((1, size))}), space)
    spec = PolicySpec.for_env(flags, config, env)
    network = spec.kind.network(spec)
    learner = config.learner(Model(network, network.init(0), True, True), 0)
    learner.plan(0)
    return learner


def generation(returns, lengths=1, mean=0.0, variance=1.0, transitions=None):
    moments = np.array([mean]), np.array([variance])
    return Generation(np.array(returns, float), np.array(lengths), 10, *moments, transitions)


def played(jobs, slots, states, rewards, ended):
    jobs, seen, ended = np.array(jobs), {STATE: np.array(states, np.float32)}, np.array(ended)
    notes, steps = {JOB: jobs, "action": np.zeros((len(jobs), 1))}, np.full(len(jobs), 2)
    rewards = np.array(rewards, np.float32)
    return Transitions(seen, notes, rewards, seen, ended, ended & False, steps, np.array(slots))


def test_openes_ranks_share_ties_and_give_the_gradient():
    fitness = np.array([7.0, 3, -100, 3])  # Ranks 3, 1.5, 0 and 1.5.
    assert openes.centred_ranks(fitness).tolist() == [0.5, 0, -0.5, 0]
    # The first pair differs by a whole rank, over 4 members x 0.5, and the second by none.
    assert openes.gradient(np.array([[1.0, -2], [5, 5]]), fitness, 0.5).tolist() == [0.5, -1]
    assert not openes.centred_ranks(np.full(6, 500.0)).any()


def test_openes_steps_towards_the_better_of_a_pair_and_decays_without_one():
    learner = learner_of(OpenESConfig(population_size=2), hidden_dims=())
    start, (plus, minus) = learner.centre, learner.ask(np.random.default_rng([0, 0]))
    assert (plus + minus) / 2 == pytest.approx(start)
    learner.update(generation([1, 2]), 0)
    # Adam's first step is the learning rate in each weight.
    assert learner.centre - start == pytest.approx(0.01 * np.sign(minus - start), rel=1e-4)

    learner = learner_of(OpenESConfig(population_size=2, learning_rate=1e-3), hidden_dims=())
    learner.update(generation([5, 5]), 0)
    assert learner.centre == pytest.approx(start - 1e-3 * np.sign(start), rel=1e-3)


def test_ars_steps_along_the_pairs_with_the_best_members():
    # Pairs (9, 1), (4, 6) and (1, 9). The first and last are best, and deviate by 4.
    fitness = np.array([9.0, 4, 1, 1, 6, 9])
    assert ars.step(np.eye(3), fitness, top=2).tolist() == [1, 0, -1]
    assert not ars.step(np.eye(3), np.ones(6), top=2).any()


def test_fitness_is_averaged_less_the_alive_bonus_and_statistics_are_merged():
    config = ARSConfig(population_size=2, episodes_per_member=2, alive_bonus=1, learning_rate=0.1)
    learner = learner_of(config)
    jobs = learner.plan(3)
    assert jobs.tickets == range(12, 16)
    assert jobs.seed_number(np.arange(12, 16)).tolist() == [6, 7, 6, 7]
    start, direction = learner.centre, learner.directions[0]
    # Fitnesses 1 and 3: the first earned more only by living longer.
    metrics = learner.update(generation([10, 12, 4, 6], [10, 10, 2, 2], mean=1, variance=4), 0)
    assert metrics == {"train/mean_fitness": 2, "train/best_fitness": 3}
    assert learner.centre == pytest.approx(start - 0.1 * 2 * direction)
    learner.update(generation([0] * 4, mean=5, variance=2), 10)
    assert [x.item() for x in learner.model.weights.moments] == [3, 7, 20]


@pytest.mark.parametrize(("size", "kind"), [(3, cmaes.CMA), (1000, cmaes.SepCMA)])
def test_cma_es_follows_an_unbroken_search_uphill_and_ignores_ties(size, kind):
    learner = learner_of(CMAConfig(population_size=8, sigma=0.1), size, hidden_dims=())
    search, rng = (
        kind(learner.centre.astype(float), 0.1, population_size=8),
        np.random.default_rng(0),
    )
    for _ in range(4):
        members = learner.ask(rng)
        assert (learner.tell(members, np.full(8, -500.0)) == search.mean).all()
        search.tell([(x, -x[0]) for x in members])
        assert (learner.tell(members, members[:, 0]) == search.mean).all()
    assert search.mean[0] > 0.2


def test_cma_es_weighs_its_better_half_and_draws_from_its_covariance():
    learner = learner_of(CMAConfig(population_size=4, sigma=0.1), hidden_dims=())
    members = np.array([[0, 0.1], [-0.1, 0], [0.1, 0], [0, -0.1]])
    # The weights are as log 2.5 to log 1.25.
    mean = learner.tell(members, np.array([3.0, 1, 4, 2]))
    assert mean == pytest.approx([0.08042, 0.01958], abs=1e-5)
    learner.state |= {"_sigma": 2.0, "_C": np.array([[1, 0.5], [0.5, 4]])}
    learner.config.population_size = 20_000
    drawn = learner.ask(np.random.default_rng(0))
    assert np.cov(drawn.T) == pytest.approx(np.array([[4, 2], [2, 16]]), rel=0.05)


def test_erl_keeps_elites_and_mutates_a_share_of_tournament_winners():
    count, config = 1000, ERLConfig(sigma=0.01, elites=2)
    members = np.arange(count)[:, None] * np.ones(50)
    bred = erl.breed(members, np.arange(count), config, np.random.default_rng(0))
    assert len(bred) == count - 1 and (bred[:2] == members[[-1, -2]]).all()
    parents = bred[2:].round()
    assert parents.mean() == pytest.approx(0.75 * count, rel=0.03)  # The best of three.
    noise = (bred[2:] - parents)[bred[2:] != parents]
    assert (len(noise) / parents.size, noise.std()) == pytest.approx((0.1, 0.01), rel=0.05)


def test_erl_takes_in_its_learner_and_forgets_an_update_that_is_broken_off(monkeypatch):
    config = ERLConfig(population_size=3, elites=1, buffer_size=16, batch_size=4, update_ratio=0.5)
    unbroken, broken = (learner_of(config, hidden_dims=()) for _ in range(2))
    broken._update._block = unbroken._update._block  # Compiled once.

    def rows(first):
        numbers = np.arange(first, first + 10)
        return played([0] * 10, [0] * 10, numbers[:, None], numbers, [False] * 10)

    def interrupt(*_):
        raise KeyboardInterrupt

    champion, last = unbroken.state.members[[1, -1]]
    for learner in unbroken, broken:
        metrics = learner.update(generation([1, 9, 2], transitions=rows(0)), 0)
    assert (metrics["train/gradient_steps"], metrics["train/learner_fitness"]) == (5, 2)
    members = unbroken.state.members
    assert (members[0] == champion).all() and (members[-1] != last).any()
    assert (members[-1] == unbroken.actor.flatten(unbroken.state.params)).all()
    assert (unbroken.centre == last).all()  # It beat the earlier champion, 2 to 1.

    second = generation([9, 1, 2], transitions=rows(10))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(broken, "serve", interrupt)
        broken.update(second, 10)
    for learner in unbroken, broken:
        learner.plan(1)
        learner.update(second, 10)
        assert learner.replay.rows()[:, 0].tolist() == list(range(4, 20))
        assert (learner.centre == champion).all()
    assert (broken.state.members == unbroken.state.members).all()


@pytest.mark.parametrize("size", [3, 17])
def test_a_row_acts_as_its_member_whatever_else_is_in_the_batch(size):
    learner = learner_of(OpenESConfig(population_size=256, episodes_per_member=2, sigma=0.1), size)
    learner.plan(1)
    rng, members = np.random.default_rng(0), learner.ask(np.random.default_rng([0, 1]))
    states = rng.standard_normal((512, size), np.float32)

    def act(jobs):
        inputs = {STATE: states[jobs], TICKET: 512 + jobs}
        return learner.actor.act(inputs, np.zeros(len(jobs), np.uint32))[0]

    whole = act(np.arange(512))
    for count in 1, 13, 100:
        jobs = rng.permutation(512)[:count]
        assert (act(jobs) == whole[:, jobs]).all()
    model = learner.model
    layers = learner.actor.unflatten(members[7].astype(np.float32))
    model.weights = model.weights._replace(params=model.weights.params | layers)
    alone = model.act({STATE: states[14:16]}, np.zeros(2, np.uint32))[0]
    assert whole[:, 14:16] == pytest.approx(alone, abs=1e-6)


@given(st.lists(st.integers(1, 6), min_size=1, max_size=5), st.randoms())
def test_a_generation_is_its_whole_episodes_in_any_order_and_after_any_losses(lengths, random):
    rng = np.random.default_rng(0)
    episodes = [np.exp(rng.normal(0, 5, (n, 3))).astype(np.float32) for n in lengths]

    def gather(choose, losses):
        buffer, count = GenerationBuffer(keeps_transitions=True), len(lengths)
        buffer.expect(count)
        done, slots = [0] * count, list(range(count))
        while going := [job for job in range(count) if done[job] < lengths[job]]:
            assert not buffer.is_full
            job = choose(going)
            if losses and choose([False, True]):
                done[job], slots[job], losses = 0, max(slots) + 1, losses - 1
            row, done[job] = episodes[job][done[job]], done[job] + 1
            ended = done[job] == lengths[job]
            buffer.add((0, 0), played([job], [slots[job]], [row[1:]], row[:1], [ended]))
            if choose([False, True]):
                buffer.settle()
        assert buffer.is_full
        return buffer.take()

    plain, rows = gather(min, 0), np.concatenate(episodes)
    shuffled = gather(random.choice, 3)
    for name in "returns", "lengths", "mean", "variance":
        assert (getattr(plain, name) == getattr(shuffled, name)).all()
    assert (shuffled.transitions.reward == rows[:, 0]).all() and len(shuffled) == len(rows)
    assert shuffled.returns == pytest.approx([x[:, 0].sum() for x in episodes])
    assert shuffled.lengths.tolist() == [2 * n for n in lengths]
    assert shuffled.mean == pytest.approx(rows[:, 1:].mean(0, float))
    assert shuffled.variance == pytest.approx(rows[:, 1:].var(0, float))


def test_long_episodes_take_no_more_memory_than_short_ones():
    buffer, jobs = GenerationBuffer(keeps_transitions=False), np.arange(64)
    buffer.expect(64)
    tracemalloc.start()
    for step in range(500):  # 12 MB of states.
        buffer.add((0, 0), played(jobs, jobs, np.ones((64, 100)), jobs, [step == 499] * 64))
        buffer.settle()
    returns, (_, peak) = buffer.take().returns, tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2e6 and (returns == 500 * jobs).all()


def test_kept_transitions_take_little_memory_in_small_messages():
    buffer = GenerationBuffer(keeps_transitions=True)
    buffer.expect(1)
    tracemalloc.start()
    for step in range(2000):
        buffer.add((0, 0), played([0], [0], [[1.0]], [step], [step == 1999]))
        buffer.settle()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 5e5 and buffer.take().transitions.reward.tolist() == list(range(2000))
