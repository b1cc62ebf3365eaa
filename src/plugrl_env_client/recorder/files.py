"""An observation as files."""

import hashlib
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


def save_observation(folder: Path, observation: Observation) -> None:
    images, states, text = only_row(observation)
    folder.mkdir(parents=True)
    (folder / "text.txt").write_text(text, encoding="utf-8", errors="replace")
    if states:
        (folder / "states").mkdir()
    for key, state in states.items():
        np.save(folder / "states" / f"{safe_name(key)}.npy", state, allow_pickle=False)
    if images:
        from PIL import Image

        (folder / "images").mkdir()
        for key, image in images.items():
            file = folder / "images" / f"{safe_name(key)}.png"
            Image.fromarray(viewable(image)).save(file, compress_level=1)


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
