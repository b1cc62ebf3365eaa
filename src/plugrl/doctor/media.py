"""Checks that draw and encode a frame."""

import os
import re
import subprocess
from collections.abc import Iterator

from plugrl.doctor.findings import Finding, quoted
from plugrl_protocol.errors import PlugRLError, missing_extra

_SIZE = 16
_RED_BALL = f"""
<mujoco>
  <visual><global offwidth="{_SIZE}" offheight="{_SIZE}"/></visual>
  <worldbody><geom size="1" rgba="1 0 0 1"/><camera name="above" pos="0 0 4"/></worldbody>
</mujoco>"""


def check_opengl() -> Iterator[Finding]:
    if missing_extra("mujoco", ["mujoco"]):
        yield Finding("opengl", "missing", "not tested; only MuJoCo's families need it")
        return
    from plugrl_env_client.envs.gl_backend import choose_gl_backend

    try:
        choose_gl_backend()
    except PlugRLError as error:
        # Runs on states alone need no backend, so only one that the user asked for is a fault.
        is_asked_for = os.getenv("MUJOCO_GL", "disable") not in ("", "disable")
        yield Finding("opengl", "fault" if is_asked_for else "warning", str(error))
        return

    import mujoco
    from OpenGL import GL

    model = mujoco.MjModel.from_xml_string(_RED_BALL)
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)
    with mujoco.Renderer(model, _SIZE, _SIZE) as renderer:
        renderer.update_scene(data, "above")
        frame = renderer.render()
        name = quoted(GL.glGetString(GL.GL_RENDERER).decode(errors="replace"))
    backend = os.getenv("MUJOCO_GL") or "the default backend"
    red, green, _ = frame[_SIZE // 2, _SIZE // 2].tolist()
    if red < green + 64 or frame[0, 0].any():
        raise PlugRLError(f"{backend} drew a wrong frame with {name}; set another MUJOCO_GL")
    facts = {"backend": backend, "renderer": name}
    yield Finding("opengl", "ok", f"{backend} drew a frame with {name}", facts)


def check_ffmpeg() -> Iterator[Finding]:
    if missing_extra("video", ["imageio_ffmpeg"]):
        yield Finding("ffmpeg", "missing", install := "uv sync --extra video", {"install": install})
        return
    from plugrl_env_client.recorder.video import find_ffmpeg

    program = find_ffmpeg()
    options = f"-f rawvideo -pix_fmt gray -s {_SIZE}x{_SIZE} -i - -c:v libx264 -f null -"
    done = subprocess.run([program, *options.split()], input=bytes(_SIZE**2), capture_output=True)
    said = done.stderr.decode(errors="replace")
    version = re.match(r"ffmpeg version (\S+)", said)
    if done.returncode or not version:
        last_words = said.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise PlugRLError(
            f"{program} cannot encode H.264 ({last_words}); "
            "point IMAGEIO_FFMPEG_EXE at an ffmpeg with libx264, or unset it"
        )
    facts = {"version": version[1], "path": program}
    yield Finding("ffmpeg", "ok", f"{version[1]} encoded a frame", facts)
