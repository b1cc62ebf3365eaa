"""Real clients on machines whose OpenGL is missing or wrongly chosen."""

import pytest
from machines import NO_EGL, NO_GL

pytest.importorskip("mujoco")
pytestmark = pytest.mark.slow
SHORT = "mujoco-v1 --env.name InvertedPendulum-v5 --env.max-episode-steps 2 --exp-name run"
HEADLESS = {"MUJOCO_GL": "", "DISPLAY": "", "WAYLAND_DISPLAY": ""}


def test_without_egl_another_backend_is_found(shell, dummy_port):
    flags = f"{SHORT} --env.render --recorder.episode-freq 1"
    assert "EGL" not in shell.client(dummy_port, flags, **HEADLESS | NO_EGL).wait().err
    assert any(shell.path("run").rglob("env.png"))


@pytest.mark.parametrize(
    ("variables", "problem"),
    [
        (NO_GL, "neither EGL nor OSMesa works; on Debian or Ubuntu, run `apt-get install libegl1"),
        (NO_EGL | {"MUJOCO_GL": "egl"}, "MUJOCO_GL=egl does not work; unset it, or on Debian"),
        ({"MUJOCO_GL": "glfw"}, "MUJOCO_GL=glfw does not work; unset it"),
        ({"MUJOCO_GL": "mesa"}, "MUJOCO_GL=mesa does not work; unset it"),
    ],
)
def test_a_run_that_cannot_render_gets_one_line(shell, dummy_port, variables, problem):
    client = shell.client(dummy_port, f"{SHORT} --env.render", **HEADLESS | variables)
    assert problem in client.error()


def test_a_gpu_that_is_not_there_is_not_replaced_by_the_cpu(shell, dummy_port):
    client = shell.client(dummy_port, f"{SHORT} --env.render --render-gpus 99", **HEADLESS)
    assert "EGL does not work on GPU 99" in client.error()


def test_states_need_no_gl(shell, dummy_port):
    shell.client(dummy_port, SHORT, **HEADLESS | NO_GL).wait()
    assert shell.episodes("run", "length") == [(2,)]


@pytest.mark.parametrize(("variables", "left"), [(NO_GL, "disable"), ({}, "osmesa")])
def test_a_backend_that_cannot_load_does_not_keep_mujoco_from_loading(shell, variables, left):
    code = (
        "from plugrl_env_client.envs.gl_backend import do_without_gl; do_without_gl(); "
        "import mujoco, os; print(os.environ['MUJOCO_GL'])"
    )
    assert shell.run(f'python -c "{code}"', MUJOCO_GL="osmesa", **variables).out.strip() == left
