"""Four virtual CPU devices against the machine's own, which may be a GPU."""

import re

import numpy as np
import pytest
import synthetic
from machines import needs_no_gpu
from safetensors.numpy import load_file

from plugrl_protocol.common.processes import usable_cores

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
        r"(?s)num_partitions=4.*f32\[64,1,.*all-gather" if case == "population" else "all-reduce",
        compiled,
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


@needs_no_gpu
@pytest.mark.skipif(usable_cores() < 2, reason="One core stays one device")
def test_a_cpu_shares_out_gradient_steps_of_middle_size_and_still_repeats(shell):
    def weights(name, flags=""):
        line = "plugrl train classic-v1 --algo.batch-size 1025 --algo.buffer-size 4100"
        dump = f"--xla_dump_to={name} --xla_dump_hlo_module_re=.*descend"
        done = shell.run(f"{line} --algo.train-itrs 1 --exp-name {name} {flags}", XLA_FLAGS=dump)
        assert "runs on cpu" in done.out
        [compiled] = shell.folder.glob(f"{name}/*after_optimizations.txt")
        assert ("all-reduce" in compiled.read_text()) == (not flags)
        saved = load_file(shell.path(f"{name}/checkpoints/4100/model.safetensors"))
        return np.concatenate([x.ravel() for x in saved.values()])

    two, again, one = weights("a"), weights("b"), weights("c", "--policy.cpu-threads 1")
    assert (two == again).all()
    np.testing.assert_allclose(two, one, atol=1e-4)
