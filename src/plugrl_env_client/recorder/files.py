"""An observation as files."""

import hashlib
import io
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from plugrl_protocol.observation import Observation

_UNSAFE = re.compile(r"[^\w.-]|^[.-]")
_LONGEST_BYTES = 200


def safe_name(key: str) -> str:
    """A file name of its own for each key. Letters of any script stay, and the rest is escaped."""

    def escape(match: re.Match[str]) -> str:
        return "".join(f"%{byte:02X}" for byte in match[0].encode(errors="surrogatepass"))

    name = _UNSAFE.sub(escape, key).encode() or b"%"
    if len(name) > _LONGEST_BYTES:
        name = name[: _LONGEST_BYTES - 17] + b"~" + hashlib.sha256(name).hexdigest()[:16].encode()
    return name.decode(errors="ignore")


def viewable(image: np.ndarray) -> np.ndarray:
    """`[h, w, c]` as grey `[h, w]` or RGB. Other counts of channels are laid side by side."""
    return image if image.shape[2] == 3 else np.hstack(list(np.moveaxis(image, 2, 0)))


def only_row(observation: Observation) -> tuple[dict[str, Any], dict[str, Any], str]:
    """The images, states and text of a batch of one."""
    images, states = (
        {k: x[0] for k, x in part.items()} for part in (observation.images, observation.states)
    )
    return images, states, str(observation.texts(1)[0])


def as_files(observation: Observation) -> dict[str, bytes]:
    """By relative path."""
    images, states, text = only_row(observation)
    files = {"text.txt": text.encode(errors="replace")}
    for key, state in states.items():
        np.save(content := io.BytesIO(), state, allow_pickle=False)
        files[f"states/{safe_name(key)}.npy"] = content.getvalue()
    for key, image in images.items():
        from PIL import Image

        Image.fromarray(viewable(image)).save(content := io.BytesIO(), "png", compress_level=1)
        files[f"images/{safe_name(key)}.png"] = content.getvalue()
    return files


def write_files(folder: Path, files: dict[str, bytes]) -> None:
    """With few system calls, as each one hands the interpreter to the stepping thread and back."""
    folder.mkdir(parents=True, exist_ok=True)
    for inner in sorted({parent for name in files for parent in Path(name).parents[:-1]}):
        (folder / inner).mkdir()
    for name, content in files.items():
        descriptor = os.open(folder / name, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            while content:
                content = content[os.write(descriptor, content) :]
        finally:
            os.close(descriptor)


def statistics(observation: Observation) -> dict[str, Any]:
    def describe(array: np.ndarray) -> dict[str, Any]:
        about = {"shape": array.shape, "dtype": array.dtype.name}
        values = array.astype(np.float64) if array.size else np.array(np.nan)
        return about | {
            name: float(getattr(values, name)()) for name in ("mean", "std", "min", "max")
        }

    images, states, _ = only_row(observation)
    parts = {"images": images, "states": states}
    return {name: {key: describe(x) for key, x in part.items()} for name, part in parts.items()}
