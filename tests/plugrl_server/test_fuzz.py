"""Seeded conversations, legal and not. `benchmarks/fuzz.py` plays the same ones for longer."""

import logging

import fuzzing
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plugrl_protocol.common.console import PACKAGES


@pytest.mark.slow
def test_no_conversation_harms_a_server_or_its_other_client(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for logger in map(logging.getLogger, PACKAGES):  # A run takes them over.
        for name in "handlers", "propagate", "level":
            monkeypatch.setattr(logger, name, getattr(logger, name))
    with fuzzing.servers() as play:

        @settings(max_examples=1500)
        @given(st.binary(min_size=64, max_size=160))
        def check(data):
            play(data)

        check()
