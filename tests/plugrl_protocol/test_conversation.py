import numpy as np
import pytest

from plugrl_protocol.conversation import Conversation
from plugrl_protocol.errors import ProtocolError
from plugrl_protocol.messages import Endings, Feedback, Fresh, Infer
from plugrl_protocol.rows import Rows


def play(script):
    """Words such as `infer:0,1`. `reuse` sends no observation, `end` ends episodes, `@` a group."""
    conversation, started = Conversation(), []
    for word in script.split():
        word, _, group = word.partition("@")
        kind, slots = word.split(":")
        rows, group = Rows.of(np.array(slots.split(","), np.int64)), int(group or 0)
        everyone = np.arange(rows.count)
        if kind in ("infer", "reuse"):
            fresh = Fresh(everyone, None, None, None) if kind == "infer" else None
            new = conversation.infer(Infer(rows, fresh, group=group))
            started += [] if new is None else new.tolist()
            conversation.action(group, rows)
        else:
            endings = Endings(everyone, *[None] * 5) if kind == "end" else None
            conversation.feedback(Feedback(rows, None, None, 1, endings, group=group))
    return started


@pytest.mark.parametrize(
    ("script", "started"),
    [
        ("infer:0,1,2 end:0 infer:0 feedback:1,2 reuse:2,1 feedback:0,2,1 infer:0,1", [0, 1, 2, 0]),
        ("infer:0 infer:5@1 feedback:5@1 reuse:5@1 feedback:0", [0, 5]),
    ],
)
def test_legal_orders_show_where_episodes_start(script, started):
    assert play(script) == started


@pytest.mark.parametrize(
    "script",
    [
        "feedback:0",
        "infer:0 infer:1",
        "infer:0,1 feedback:0 feedback:1",
        "infer:0,1 feedback:0 infer:1",
        "infer:0 feedback:1",
        "reuse:0",
        "infer:0 end:0 reuse:0",
        "infer:0 infer:0@1",
    ],
)
def test_illegal_orders_are_refused_at_their_last_message(script):
    play(script.rpartition(" ")[0])
    with pytest.raises(ProtocolError):
        play(script)
