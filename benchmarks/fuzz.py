"""A coverage-guided search for what a client can send to break a server.

    uv run --extra server --with atheris benchmarks/fuzz.py -max_total_time=240

The arguments are libFuzzer's. A finding ends the run and is saved as `crash-*` or `timeout-*`;
give that file's absolute path to play it again. `tests/fuzzing.py` says what the bytes mean.
"""

import contextlib
import sys
import tempfile
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
with atheris.instrument_imports(include=["plugrl_protocol", "plugrl_server", "websockets"]):
    import fuzzing

if __name__ == "__main__":
    limits = ["-max_len=256", "-len_control=0", "-timeout=20", "-print_final_stats=1"]
    arguments = [sys.argv[0], *limits, f"-artifact_prefix={Path.cwd()}/", *sys.argv[1:]]
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        fuzzing.servers() as play,
    ):
        atheris.Setup(arguments, play)
        atheris.Fuzz()
