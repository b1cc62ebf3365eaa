import pytest
from machines import Machine

from plugrl_server.pins import pins_of, unmet


@pytest.mark.parametrize(
    ("version", "bounds", "fits"),
    [
        ("0.10.2", "<=0.10.2,>=0.10.1", True),
        ("0.9.9", "<=0.10.2,>=0.10.1", False),
        ("0.10.2.dev20261201+cuda", "==0.10.2", True),
        ("3.4.0", "<3.4,>=3.3", False),
        ("1.10", "==1.1", False),
        ("15.0", ">=15", True),
        ("2.1.3", "==2.1.*", True),
    ],
)
def test_versions_are_compared_by_their_numbers(tmp_path, monkeypatch, version, bounds, fits):
    (machine := Machine(tmp_path)).package("thing", version)
    monkeypatch.syspath_prepend(machine.folder)
    expected = [] if fits else [f"thing{bounds}, not {version}"]
    assert unmet([("thing", bounds), ("not-installed", "==1")]) == expected


def test_an_extra_has_its_own_pins():
    assert ("robosuite", "==1.4.0") in pins_of("plugrl", "libero")
    names = dict(pins_of("plugrl"))
    assert "numpy" in names and "robosuite" not in names
