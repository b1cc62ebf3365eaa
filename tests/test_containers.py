"""As much of the Dockerfile and the compose file as can be tried without a Docker engine."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = [pytest.mark.installs, pytest.mark.timeout(600)]
ROOT = Path(__file__).parents[1]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
STAGES = dict(re.findall(r"^FROM \S+ AS (\S+)\n(.*?)(?=^FROM|\Z)", DOCKERFILE, re.S | re.M))


def compose(**variables):
    command = [*os.getenv("COMPOSE", "docker compose").split(), "config", "--format", "json"]
    variables = os.environ | variables
    return subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)


def instructions(stage, name):
    return re.findall(rf"^{name} (.*)", STAGES[stage], re.M)


def install(side, folder, arguments):
    """Returns the image's entry point, in a venv made by the Dockerfile's own command."""
    (source := folder / f"{side}-source").mkdir()
    for name in (x for line in instructions("build", "COPY") for x in line.split()[:-1]):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    [command] = instructions(f"build-{side}", "RUN")
    assert set(arguments) == {x.split("=")[0] for x in instructions(f"build-{side}", "ARG")}
    variables = os.environ | arguments | {"UV_PROJECT_ENVIRONMENT": str(folder / side)}
    subprocess.run(command, shell=True, cwd=source, env=variables, check=True)
    shutil.rmtree(source)  # The images have only the venv.
    [program] = json.loads(*instructions(side, "ENTRYPOINT"))
    return str(folder / side / "bin" / program)


def test_compose_wants_a_key():
    assert "Set PLUGRL_API_KEY" in compose(PLUGRL_API_KEY="").stderr


def test_the_services_train_together(shell):
    services = json.loads(compose(PLUGRL_API_KEY="secret", STEPS="16384").stdout)["services"]
    lines = {}
    for side, service in services.items():
        assert service["build"]["target"] == side and instructions(side, "USER") == ["plugrl"]
        assert service["volumes"][0]["target"] == f"{instructions('base', 'WORKDIR')[0]}/runs"
        arguments = service["build"].get("args", {"SERVER_EXTRAS": "server"})
        line = shlex.join([install(side, shell.folder, arguments), *service["command"]])
        lines[side] = re.sub(r"host (0.0.0.0|server)", "host 127.0.0.1", line)

    server = shell.start(lines["server"].replace("8000", "0"), **services["server"]["environment"])
    line = lines["client"].replace("8000", str(server.port))
    assert "refused the API key" in shell.start(line).error()
    shell.run(line, **services["client"]["environment"])
    server.wait()
    assert shell.path("cheetah/checkpoints/16384/model.safetensors").exists()
    assert shell.json("cheetah/summary.json")["env_steps"] >= 16384
