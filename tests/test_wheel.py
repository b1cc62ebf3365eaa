"""A new user's first minutes: installing into a clean venv, away from the checkout."""

import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = [pytest.mark.installs, pytest.mark.timeout(900)]
ROOT = Path(__file__).parents[1]


def run(*command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def find_python(version):
    pyenv = sorted(Path.home().glob(f".pyenv/versions/{version}.*/bin/python"))
    for python in filter(None, [shutil.which(f"python{version}"), *pyenv]):
        # A pyenv shim can be on the PATH and not run, and Debian's Python can lack pip.
        if not subprocess.run([python, "-c", "import ensurepip"], capture_output=True).returncode:
            return python
    return pytest.skip(f"Python {version} is not installed")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """URLs of a git repository with the checkout's files, and of a wheel built from it."""
    folder = tmp_path_factory.mktemp("source")
    names = run("git", "ls-files", "--cached", "--others", "--exclude-standard", folder=ROOT)
    for name in (x for x in names.splitlines() if (ROOT / x).is_file()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    git = "git", "-c", "user.name=Test", "-c", "user.email=test@localhost"
    for args in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m", "Copy"]):
        run(*git, *args, folder=folder)
    run("uv", "build", "--wheel", folder=folder)
    [wheel] = folder.glob("dist/*.whl")
    return {"git": f"git+{folder.as_uri()}", "wheel": wheel.as_uri()}


def install(folder, tool, version, *requirements):
    """Returns the new venv's folder of commands."""
    run(find_python(version), "-m", "venv", "venv", folder=folder)
    commands = folder / "venv/bin"
    installers = {
        "pip": [commands / "pip", "install", "--no-compile"],
        "uv": ["uv", "pip", "install", "--python", commands / "python"],
    }
    run(*installers[tool], *requirements, folder=folder)
    return commands


@pytest.mark.parametrize(
    ("source", "tool", "version"), [("wheel", "pip", "3.13"), ("git", "uv", "3.11")]
)
def test_the_main_job_solves_cartpole(shell, sources, source, tool, version):
    commands = install(shell.folder, tool, version, f"plugrl[classic,server] @ {sources[source]}")
    fresh = {"PYTHONPATH": "", "XDG_CACHE_HOME": str(shell.folder / "cache")}
    train = shell.run(f"{commands}/plugrl train classic-v1", **fresh)
    score = train.expect(r"Score it with: (.*)")[1]
    shell.run(f"{commands}/{score} --seed 0 --exp-name scores", **fresh)
    assert shell.json("scores/summary.json")["mean_return"] >= 475


def test_the_base_client_runs_on_the_oldest_python_and_numpy(shell, sources, dummy_port):
    commands = install(shell.folder, "uv", "3.10", f"plugrl @ {sources['wheel']}", "numpy==1.26.*")
    flags = f"--server-port {dummy_port} --num-envs 2 --num-episodes 3 --exp-name base"
    shell.run(f"{commands}/plugrl-run-env-client dummy-v1 {flags}", PYTHONPATH="")
    assert shell.episodes("base", "episode") == [(0,), (1,), (2,)]
    packages = shell.json("base/client_config.json")["versions"]
    assert packages["numpy"].startswith("1.26.") and not packages.get("jax")
