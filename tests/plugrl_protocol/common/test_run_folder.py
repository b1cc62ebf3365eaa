import pytest

from plugrl_protocol.common.json_files import read_json, recover_rows
from plugrl_protocol.common.run_folder import OutputOptions
from plugrl_protocol.errors import PlugRLError


@pytest.mark.parametrize("name", ["../up", "/tmp/x", "..", "", "a/b"])
def test_a_name_cannot_leave_the_runs_folder(name):
    with pytest.raises(PlugRLError, match="--exp-name"):
        OutputOptions(exp_name=name).name_run("x")


@pytest.mark.parametrize(
    "content",
    [
        b'{"a":1}\n',
        b'{"a":1}',
        b'{"a":1}\n{"a":',
        b'{"a":1}\r\n\r\n',
        b'\xef\xbb\xbf\n{"a":1}',
        b'\xef\xbb\xbf{"a":1}\n',
    ],
)
def test_rows_can_be_appended_however_the_file_was_left(tmp_path, content):
    (file := tmp_path / "rows").write_bytes(content)
    assert list(recover_rows(file)) == [{"a": 1}]
    file.write_bytes(file.read_bytes() + b'{"a":2}\n')
    assert list(recover_rows(file)) == [{"a": 1}, {"a": 2}]


def test_damage_in_the_middle_is_named_and_left_alone(tmp_path):
    (file := tmp_path / "rows").write_bytes(content := b'{"a":1}\noops\n{"a":2}\n')
    with pytest.raises(PlugRLError, match="line 2"):
        list(recover_rows(file))
    assert file.read_bytes() == content


def test_a_later_format_is_refused(tmp_path):
    (file := tmp_path / "config.json").write_text('{"format_version": 99}')
    with pytest.raises(PlugRLError, match="format version 99"):
        read_json(file)
