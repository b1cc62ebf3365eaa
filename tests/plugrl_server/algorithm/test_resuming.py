import shutil

import learners
import pytest

ALGORITHMS = ("sac", "fpo", "dppo")


@pytest.mark.slow
def test_a_fresh_process_goes_on_exactly_as_the_first_did(shell):
    def last_files():
        files = shell.folder.glob("*/checkpoints/128/*.safetensors")
        return {file: file.read_bytes() for file in files}

    shell.run(line := f"python {learners.__file__} {' '.join(ALGORITHMS)}")
    uninterrupted = last_files()
    assert shell.folder / "sac/checkpoints/128/replay.safetensors" in uninterrupted
    for name in ALGORITHMS:
        shutil.rmtree(shell.folder / name / "checkpoints/128")
    assert shell.run(line).out.splitlines() == [f"{name} from 64" for name in ALGORITHMS]
    assert last_files() == uninterrupted
