"""What goes to the device, and what is compiled, once a run is under way."""

import re

import jax
import numpy as np
import pytest
import synthetic

slow = pytest.mark.slow
CASES = [x if x == "mlp" else pytest.param(x, marks=slow) for x in synthetic.CASES]


@pytest.fixture
def compiled():
    names = []

    def count(event, seconds, fun_name="", **_):
        names.extend([fun_name] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(count)
    yield names
    jax.monitoring.unregister_event_duration_listener(count)


@pytest.fixture
def uploads(capfd):
    """The transfer guard's line for each array that a call sends to the device."""

    def of(call, *args):
        capfd.readouterr()
        with jax.transfer_guard_host_to_device("log_explicit"):
            call(*args)
        return re.findall(r"host-to-device transfer: (.*)", capfd.readouterr().err)

    return of


@pytest.mark.parametrize("case", CASES)
def test_nothing_compiles_after_the_first_updates(compiled, case):
    learner = synthetic.build(case)
    for number in range(2):
        synthetic.update(learner, number)
    assert compiled
    compiled.clear()
    for number in range(2, 6):
        synthetic.update(learner, number)
    assert not compiled


@pytest.mark.parametrize("case", CASES[:-1])
def test_acting_sends_only_observations_and_keys(uploads, compiled, case):
    learner, rng = synthetic.build(case), np.random.default_rng(0)
    synthetic.update(learner, 0)
    compiled.clear()
    for rows in range(33, 65):
        seen, keys = synthetic.observe(learner, rng, rows), np.zeros(rows, np.uint32)
        assert len(uploads(learner.model.act, seen, keys)) == 2
    assert len(compiled) <= 2  # Another size of batch is padded to a known one.


@slow
def test_images_go_up_as_bytes_and_once_for_all_epochs(uploads):
    learner, batches = synthetic.build("cnn"), []
    acting = uploads(lambda: batches.append(synthetic.collect(learner, 0)))
    learning = uploads(learner.update, batches[0], 0)
    images = [re.findall(r"(\w+)\[\d+,36,36,3\]", " ".join(lines)) for lines in (acting, learning)]
    assert images == [["uint8"], ["uint8", "uint8"]]  # What was seen, and what came next.


@slow
def test_a_longer_run_compiles_no_more(shell):
    def compilations(updates):
        line = f"plugrl train classic-v1 --algo.train-itrs {updates}"
        return shell.run(line, JAX_LOG_COMPILES="1").err.count("Compiling ")

    assert compilations(3) == compilations(30) > 0
