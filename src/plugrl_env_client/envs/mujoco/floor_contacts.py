"""Spares MuJoCo its search for geoms that might touch, where they can touch only the floor."""

import copy
from pathlib import Path
from xml.etree import ElementTree

import mujoco
import numpy as np


def with_floor_pairs(model: mujoco.MjModel, xml_path: str) -> mujoco.MjModel:
    """An equal model that lists its contact pairs, or `model` if its robot can hit itself.

    `model` is the one in `xml_path`, whose first geom is the floor and whose geoms have names.
    """
    if (model.geom_contype[1:, None] & model.geom_conaffinity[1:]).any():
        return model
    root = ElementTree.fromstring(Path(xml_path).read_bytes())
    section = ElementTree.SubElement(root, "contact")
    for pair in _floor_pairs(model):
        ElementTree.SubElement(section, "pair", pair)
    paired = mujoco.MjModel.from_xml_string(ElementTree.tostring(root, "unicode"))
    for mask in ("geom_contype", "geom_conaffinity", "body_contype", "body_conaffinity"):
        getattr(paired, mask)[:] = 0
    return paired


def _floor_pairs(model: mujoco.MjModel) -> list[dict[str, str]]:
    """Bury the robot and read its contacts, whose settings depend on MuJoCo's version."""
    model = copy.copy(model)
    # The midphase goes by where bodies are, and would miss geoms that are moved alone.
    model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_MIDPHASE)
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    data.geom_xpos[1:, 2] -= 100
    mujoco.mj_collision(model, data)
    pairs = {}
    for contact in data.contact:
        settings = {
            "condim": contact.dim,
            "friction": contact.friction,
            "solref": contact.solref,
            "solimp": contact.solimp,
            "margin": contact.includemargin,
        }
        pair = {key: " ".join(map(str, np.ravel(value))) for key, value in settings.items()}
        floor, part = (model.geom(geom).name for geom in contact.geom)
        pairs[part] = pair | {"geom1": floor, "geom2": part}
    return list(pairs.values())
