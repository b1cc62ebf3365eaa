"""LIBERO's tasks, stored starts and meshes, read without PyTorch."""

import importlib
import pickle
import re
import runpy
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from plugrl_env_client.envs.robosuite.importing import import_robosuite, package_folder
from plugrl_protocol.common.processes import exported
from plugrl_protocol.errors import PlugRLError

_HUB_DATASET = "lerobot/libero-assets"
_ASSET_FOLDERS = (
    "articulated_objects",
    "scenes",
    "stable_hope_objects",
    "stable_scanned_objects",
    "textures",
    "turbosquid_objects",
)


class _ArrayUnpickler(pickle.Unpickler):
    """Builds a NumPy array, and runs nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("numpy.core.multiarray", "_reconstruct"):
            return np.empty(0).__reduce__()[0]  # NumPy 2 has moved it.
        if (module, name) in {("numpy", "ndarray"), ("numpy", "dtype"), ("_codecs", "encode")}:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"{module}.{name} is no part of an array")


@dataclass(frozen=True)
class Task:
    suite: str
    name: str

    @property
    def instruction(self) -> str:
        """From the name, as in LIBERO's demonstrations. Some task files word it differently."""
        return re.sub(r"^[A-Z_]+SCENE\d+_", "", self.name).replace("_", " ")

    @property
    def file(self) -> Path:
        return _bundled("bddl_files", self.suite, f"{self.name}.bddl")

    def stored_starts(self) -> np.ndarray:
        """A row for each: the time, `qpos` and `qvel`."""
        path = _bundled("init_files", self.suite, f"{self.name}.pruned_init")
        with zipfile.ZipFile(path) as archive, archive.open("archive/data.pkl") as file:
            return _ArrayUnpickler(file).load()


def suite_tasks(suite: str) -> list[Task]:
    # Importing it would run its package, which needs PyTorch.
    module = runpy.run_path(str(_bundled("benchmark", "libero_suite_task_map.py")))
    return [Task(suite, name) for name in module["libero_task_map"][suite]]


def find_assets(folder: Path | None) -> Path:
    """The folder of meshes and textures: the one given, or else the hub's."""
    folder = _download_assets() if folder is None else Path(folder).expanduser().absolute()
    for name in _ASSET_FOLDERS:
        if not (folder / name).is_dir():
            raise PlugRLError(
                f"{folder} has no folder {name}; --env.assets-dir must name a copy of LIBERO's "
                f"assets, such as the Hugging Face dataset {_HUB_DATASET}"
            )
    return folder


def import_libero(assets: Path) -> Any:
    """The module `libero.libero.envs.env_wrapper`, set to load from `assets`."""
    import_robosuite()
    # LIBERO would ask for settings that its envs never read, and write them into the home folder.
    # So would Matplotlib, which it imports.
    with (
        tempfile.TemporaryDirectory() as folder,
        exported({"LIBERO_CONFIG_PATH": folder, "MPLCONFIGDIR": folder}),
    ):
        Path(folder, "config.yaml").touch()
        package: Any = importlib.import_module("libero.libero")
        package._assets_path_cache = str(assets)
        return importlib.import_module("libero.libero.envs.env_wrapper")


def _bundled(*parts: str) -> Path:
    return package_folder("libero").joinpath("libero", *parts)


def _download_assets() -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(_HUB_DATASET, repo_type="dataset"))
    except Exception as error:  # Its HTTP library's errors have no base in common with its own.
        raise PlugRLError(
            f"Cannot download LIBERO's meshes from the Hugging Face dataset {_HUB_DATASET} "
            f"({type(error).__name__}); connect to the hub, or name a copy with --env.assets-dir"
        ) from error
