"""Four virtual CPU devices against the machine's own, which may be a GPU."""

import re

import numpy as np
import pytest
import synthetic

pytestmark = pytest.mark.slow
FOUR = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_force_host_platform_device_count=4"}


@pytest.mark.parametrize("case", synthetic.CASES)
def test_an_update_on_four_devices_equals_that_on_one(shell, case):
    dump = {"XLA_FLAGS": f"{FOUR['XLA_FLAGS']} --xla_dump_to=compiled"}
    shell.run(f"python {synthetic.__file__} one.npz {case}", NVIDIA_TF32_OVERRIDE="0")
    shell.run(f"python {synthetic.__file__} four.npz {case}", **FOUR | dump)
    one, four = (np.load(shell.folder / f"{name}.npz")[case] for name in ("one", "four"))
    assert np.linalg.norm(one - four) < 1e-3 * np.linalg.norm(one)

    compiled = "".join(
        x.read_text() for x in shell.folder.glob("compiled/*after_optimizations.txt")
    )
    # Gradients are summed over the devices; of a population's 256 padded rows, each takes 64.
    assert re.search(
        r"(?s)num_partitions=4.*f32\[1,64,2\]" if case == "population" else "all-reduce", compiled
    )


@pytest.mark.parametrize("algorithm", ["ppo", "openes"])
def test_a_run_moves_between_devices(shell, algorithm):
    def train(steps, flags="", **where):
        line = f"plugrl train classic-v1 {algorithm} --exp-name a --algo.global-steps {steps}"
        return shell.run(f"{line} {flags}", **where)

    assert "runs on 4 x cpu" in train(20_000, **FOUR).out
    train(60_000, "--resume")
    train(200_000, "--resume", **FOUR)
    for name, where in {"one": {}, "four": FOUR}.items():
        shell.run(f"plugrl eval runs/a --exp-name {name} --seed 1", **where)
    assert shell.episodes("one", "return") == shell.episodes("four", "return")
    assert shell.json("one/summary.json")["mean_return"] > 150
