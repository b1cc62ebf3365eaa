"""What a real server says of JAX as it starts, on made-up machines."""

import pytest
from machines import Machine, needs_no_gpu
from support import PlainClient

pytestmark = needs_no_gpu
slow = pytest.mark.slow


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.fixture
def serve(shell, machine):
    return lambda flags="", **more: shell.server(
        f"gaussian-policy ppo {flags}", **machine.variables | more
    )


def test_a_card_with_a_cpu_only_install_is_said_loudly_and_in_the_metadata(machine, serve):
    machine.card(count=2)
    server = serve()
    with PlainClient(server.port) as client:
        assert client.metadata["device"] == "cpu"
    assert "The policy runs on cpu" in server.out
    [warning] = server.err.splitlines()
    assert warning.startswith("warning: JAX RUNS ON THE CPU: this machine has 2 x NVIDIA A100")
    assert "CPU-only; run `uv sync --extra cuda`" in warning


@slow
def test_train_says_it_too(shell, machine):
    machine.card("470.57.02")
    training = shell.start("plugrl train classic-v1", **machine.variables)
    training.expect("ON THE CPU.* update the NVIDIA driver to 525 or later and run `uv sync")
    training.expect("The policy runs on cpu")


def test_a_gpu_install_that_fails_to_start_is_an_error_with_its_cause(shell, machine, serve):
    machine.card()
    machine.cuda_build(12)
    error = serve(LD_LIBRARY_PATH="/nowhere").error()
    assert "CUDA 12 build did not start on NVIDIA A100 (driver 570.86.10)" in error
    assert "(Unable to load cuDNN. libcudnn.so.9)" in error
    assert "LD_LIBRARY_PATH" in error and "--policy.device cpu" in error
    assert not any(shell.path("").rglob("*.json"))


@slow
@pytest.mark.parametrize(
    ("builds", "smi", "problem"),
    [
        ([12], "echo 'T4, 470.57.02'", "too old for its CUDA 12 build; update the NVIDIA driver"),
        ([13], "echo 'T4, 570.86'", "to 580 or later, run `uv sync --extra cuda` for the CUDA 12"),
        ([13], "echo 'T4, 580.65.06'", "its CUDA 13 build did not start on T4"),
        ([12, 13], "echo 'T4, 580.65.06'", "CUDA 12 and CUDA 13 builds are both installed"),
        ([12], "echo 'Driver/library version mismatch'; exit 18", "version mismatch; reboot"),
        ([12], None, "no NVIDIA card is in sight"),
    ],
)
def test_why_a_cuda_build_does_not_start(machine, serve, builds, smi, problem):
    for cuda in builds:
        machine.cuda_build(cuda)
    if smi:
        machine.program("nvidia-smi", smi)
    assert problem in serve().error()


@slow
def test_another_makers_plugin_that_fails_is_an_error_too(machine, serve):
    machine.plugin("raise RuntimeError('no ROCm here')")
    assert "a backend did not start (no ROCm here)" in serve().error()


@pytest.mark.parametrize("version", ["0.4.30", pytest.param("99.0", marks=slow)])
def test_jax_and_jaxlib_mismatched(machine, serve, version):
    machine.package("jaxlib", version)
    error = serve().error()
    assert "mismatched" in error and f"not {version}; run `uv sync --extra server`" in error


@slow
def test_a_cuda_plugin_of_another_version(machine, serve):
    machine.cuda_build(13, "0.7.2")
    error = serve().error()
    assert "needs jax-cuda13-plugin==" in error and "'jax[cuda13]'" in error


@slow
def test_a_jax_that_cannot_be_imported(machine, serve):
    machine.module("jaxlib", "raise ImportError('undefined symbol')")
    assert "cannot be imported (undefined symbol); run `uv sync --reinstall" in serve().error()


@slow
@pytest.mark.parametrize(
    ("has_card", "flags", "variables", "problem"),
    [
        (False, "--policy.device cuda", {}, "no NVIDIA card is in sight"),
        (True, "--policy.device gpu", {}, "the install is CPU-only"),
        (True, "--policy.device cuda", {"CUDA_VISIBLE_DEVICES": "-1"}, "DEVICES=-1 hides"),
        (True, "", {"JAX_PLATFORMS": "cuda"}, "the install is CPU-only"),
    ],
)
def test_asking_for_a_gpu_in_vain(machine, serve, has_card, flags, variables, problem):
    if has_card:
        machine.card()
    assert problem in serve(flags, **variables).error()


@slow
def test_the_cpu_can_be_chosen_over_a_broken_gpu_install(machine, serve):
    machine.program("nvidia-smi", f"touch {machine.folder}/asked; echo 'T4, 470.57.02'")
    machine.cuda_build(12)
    chosen = serve("--policy.device cpu")
    assert chosen.port and not chosen.err and not (machine.folder / "asked").exists()
    hidden = serve(JAX_PLATFORMS="cpu")
    assert hidden.port
    [warning] = hidden.err.splitlines()
    assert "JAX_PLATFORMS=cpu hides" in warning


@pytest.mark.parametrize(
    ("setting", "expected"),
    [(None, False), pytest.param("", False, marks=slow), pytest.param("true", True, marks=slow)],
)
def test_no_preallocation_unless_the_user_sets_it(machine, serve, monkeypatch, setting, expected):
    monkeypatch.delenv(variable := "XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    # The CUDA plugin takes its options from this function, at this moment.
    machine.plugin(
        "from jaxlib.xla_client import generate_pjrt_gpu_plugin_options as options; "
        "print('preallocate', options().get('preallocate'), flush=True)"
    )
    server = serve(**{} if setting is None else {variable: setting})
    assert server.port and f"preallocate {expected}" in server.out and not server.err
