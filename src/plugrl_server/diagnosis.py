"""Why JAX does not start, or not on the GPU, and what mends that. It never imports JAX."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from plugrl_protocol.common.run_folder import versions_of
from plugrl_protocol.errors import PlugRLError
from plugrl_server.pins import pins_of, release, unmet

_OLDEST_DRIVER = {12: 525, 13: 580}
"""For each CUDA build of JAX."""
_CUDA_EXTRA = 12
_SMI_S = 10


@dataclass(frozen=True)
class Nvidia:
    cards: tuple[str, ...] = ()
    driver: str | None = None
    problem: str | None = None
    """What is wrong with nvidia-smi, if it is installed and lists no card."""

    def __str__(self) -> str:
        counts = {card: self.cards.count(card) for card in self.cards}
        names = ", ".join(f"{n} x {card}" if n > 1 else card for card, n in counts.items())
        return f"{names} (driver {self.driver})" if self.driver else names

    def is_too_old_for(self, cuda: int) -> bool:
        return self.driver is not None and release(self.driver) < (_OLDEST_DRIVER[cuda],)


def find_nvidia() -> Nvidia:
    """It starts no process on a machine without nvidia-smi."""
    problem = None
    if program := shutil.which("nvidia-smi"):
        command = [program, "--query-gpu=name,driver_version", "--format=csv,noheader"]
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, errors="replace", timeout=_SMI_S
            )
        except subprocess.TimeoutExpired:
            problem = f"nvidia-smi did not answer within {_SMI_S} s"
        except OSError as error:
            problem = f"nvidia-smi cannot run: {error.strerror}"
        else:
            rows = [line.rpartition(", ") for line in done.stdout.splitlines()]
            if rows := [row for row in rows if row[0] and release(row[2])]:
                return Nvidia(tuple(row[0] for row in rows), rows[0][2].strip())
            said = (done.stdout + done.stderr).strip().partition("\n")[0].rstrip(".")
            problem = f"nvidia-smi lists no card: {said or f'it exited with {done.returncode}'}"
    return Nvidia(tuple("NVIDIA GPU" for _ in Path("/dev").glob("nvidia[0-9]*")), None, problem)


def cuda_builds() -> list[int]:
    return [cuda for cuda in _OLDEST_DRIVER if versions_of(_parts(cuda))]


def check_versions(with_cuda: bool) -> None:
    """Raise unless jax, jaxlib and, if they are to be used, their CUDA plugins fit together."""
    versions, builds = versions_of(("jax", "jaxlib")), cuda_builds()
    if "jax" not in versions:
        return
    pins = [pin for pin in pins_of("jax") if pin[0] == "jaxlib"]
    if with_cuda and "jaxlib" in versions:
        pins += [(part, f"=={versions['jaxlib']}") for cuda in builds for part in _parts(cuda)]
    if problems := unmet(pins) if "jaxlib" in versions else ["jaxlib, which is not installed"]:
        raise PlugRLError(
            f"JAX's packages are mismatched: jax {versions['jax']} needs {problems[0]}; "
            f"run {_install_command(builds)}"
        )


def broken_import(cause: str) -> PlugRLError:
    command = _install_command(cuda_builds(), "--reinstall ")
    return PlugRLError(f"JAX cannot be imported ({cause}); run {command}")


def explain_no_gpu(is_required: bool, cause: str | None) -> str | None:
    """For a JAX that has no GPU. Raises if that is a fault, and may return a warning if not.

    `cause` is what JAX said of a plugin or a backend that failed. JAX gets its try first, because
    a driver that looks too old can still work, through NVIDIA's compatibility libraries.
    """
    nvidia, builds, setting = find_nvidia(), cuda_builds(), _hiding_setting()
    has_card = f"this machine has {nvidia}, but " if nvidia.cards else ""
    said = f" ({cause})" if cause else ""
    if setting:
        reason = f"{has_card}{setting} hides all GPUs; unset that"
    elif builds:
        reason = _why_not(nvidia, builds, said)
    elif nvidia.cards:
        update = f"{_update_driver(_CUDA_EXTRA)} and " * nvidia.is_too_old_for(_CUDA_EXTRA)
        reason = f"{has_card}the install is CPU-only{said}; {update}run `uv sync --extra cuda`"
    elif cause:
        reason = f"a backend did not start{said}; install or mend its plugin"
    else:
        reason = f"{_no_card(nvidia)}; run `uv sync --extra cuda` on a machine with one"
    advice = f"{reason}, or pass --policy.device cpu"
    if is_required or ((builds or cause) and not setting):
        raise PlugRLError(f"JAX cannot use a GPU: {advice}")
    return f"JAX RUNS ON THE CPU: {advice}" if nvidia.cards else None


def _why_not(nvidia: Nvidia, builds: list[int], said: str) -> str:
    cuda = builds[-1]
    build = f"its CUDA {cuda} build"
    if len(builds) > 1:
        both = " and ".join(f"CUDA {cuda}" for cuda in builds)
        return f"its {both} builds are both installed; run `uv sync --reinstall --extra cuda`"
    if nvidia.is_too_old_for(cuda):
        other = f", run `uv sync --extra cuda` for the CUDA {_CUDA_EXTRA} build"
        other *= not nvidia.is_too_old_for(_CUDA_EXTRA)
        return f"driver {nvidia.driver} is too old for {build}; {_update_driver(cuda)}{other}"
    if nvidia.problem:
        return f"{nvidia.problem}; reboot if the driver was just updated, reinstall the driver"
    if not nvidia.cards:
        return (
            f"{build} is installed, but {_no_card(nvidia)}{said}; "
            "install the NVIDIA driver, start the container with `--gpus all`"
        )
    chosen = os.getenv("CUDA_VISIBLE_DEVICES")
    suspects = [f"CUDA_VISIBLE_DEVICES={chosen} names a card"] if chosen else []
    if os.getenv("LD_LIBRARY_PATH"):
        suspects.append("LD_LIBRARY_PATH holds no other CUDA")
    check = f"check that {' and that '.join(suspects)}, " if suspects else ""
    fix = f"{check}run {_install_command(builds, '--reinstall ')}"
    return f"{build} did not start on {nvidia}{said}; {fix}"


def _hiding_setting() -> str | None:
    """The variable by which the user keeps JAX off the GPU."""
    if (visible := os.getenv("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return f"CUDA_VISIBLE_DEVICES={visible or repr('')}"
    for variable in ("JAX_PLATFORMS", "JAX_PLATFORM_NAME"):
        if os.getenv(variable, "").partition(",")[0] == "cpu":
            return f"{variable}={os.environ[variable]}"
    return None


def _no_card(nvidia: Nvidia) -> str:
    return nvidia.problem or "no NVIDIA card is in sight"


def _update_driver(cuda: int) -> str:
    return f"update the NVIDIA driver to {_OLDEST_DRIVER[cuda]} or later"


def _parts(cuda: int) -> tuple[str, str]:
    return f"jax-cuda{cuda}-plugin", f"jax-cuda{cuda}-pjrt"


def _install_command(builds: list[int], flags: str = "") -> str:
    if builds in ([], [_CUDA_EXTRA]):
        return f"`uv sync {flags}--extra {'cuda' if builds else 'server'}`"
    return f"`uv pip install {flags}--upgrade 'jax[cuda{builds[-1]}]'`"
