"""The manual against the product: its links, its commands, and the help of every flag."""

import dataclasses
import importlib.metadata
import re
import shlex
import shutil
from pathlib import Path

import pytest
import tyro
from snippets import ROOT, python_in

from plugrl_env_client import catalog
from plugrl_env_client.utils.registration import FAMILIES
from plugrl_server.registry import ALGORITHMS, POLICIES

PAGES = {
    str(page.relative_to(ROOT)): page.read_text()
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
}
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
CLIENT, SERVER = "plugrl-run-env-client", "plugrl-run-server"
PROGRAMS = {x.name: x for x in importlib.metadata.distribution("plugrl").entry_points}

NOT_RUN = {
    "libero-v1": "needs a venv of its own",
    "minigrid:": "needs another package",
    "--ray-address": "needs a cluster",
    "--track.enabled": "needs an account",
}
NOT_RUN_PAGES = ("docs/gpus.md", "docs/performance.md")
"""Theirs are for other hardware, or are measurements."""
FILES = {"docs/custom-envs.md": "home_env.py", "docs/own-policy.md": "mine.py"}
"""What a page has its reader save its first piece of Python as."""
SHORTER = {
    "plugrl train": "--algo.global-steps 200",
    "plugrl clone": "--algo.global-steps 10",
    "plugrl eval": "--total-episodes 2",
    f"{CLIENT} mujoco-v1": "--total-episodes 2 --runner.max-episode-steps 5",
    f"{CLIENT} robomimic-v1": "--total-episodes 1 --runner.max-episode-steps 5",
}


def links_in(page):
    """Each relative link, as the file that it names and its anchor."""
    for target in re.findall(r"\]\(([^)\s]+)\)", BLOCK.sub("", PAGES[page])):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield ((ROOT / page).parent / path if path else ROOT / page).resolve(), anchor


def anchors_in(file):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", file.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands_in(page):
    """Our commands in its shell blocks, without the variables and the `uv run` before them."""
    blocks = [code for kind, code in BLOCK.findall(PAGES[page]) if kind in ("sh", "bash")]
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    lines = [re.sub(r"^(\w+=\S+ )*(uv run (--\w+ \S+ )*)?", "", line) for line in lines]
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("plugrl")]
    return [shlex.join(words) for words in commands]


def runnable_in(page):
    commands = [] if page in NOT_RUN_PAGES else commands_in(page)
    return [line for line in commands if not any(word in line for word in NOT_RUN)]


def supply_runs(line, folder):
    """Stand a small CartPole run in for each that the reader is taken to have."""
    for name in re.findall(r"runs/[\w-]+", line):
        if not (folder / name).exists():
            shutil.copytree(ROOT / "tests/formats/format-1", folder / name)


@pytest.fixture
def call(monkeypatch, tmp_path):
    """Runs a command in this process, and gives its exit code."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(catalog, "require_installed", lambda family: None)

    def call(line):
        supply_runs(line, tmp_path)
        program, *args = shlex.split(line)
        with pytest.raises(SystemExit) as stop:
            PROGRAMS[program].load()(args)
        return stop.value.code

    return call


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    broken = [
        (file.name, anchor)
        for file, anchor in links_in(page)
        if not file.exists() or (anchor and anchor not in anchors_in(file))
    ]
    assert not broken


def test_the_readme_links_to_every_page():
    linked = {file for file, _ in links_in("README.md")}
    assert {ROOT.resolve() / page for page in PAGES if page != "README.md"} <= linked


def test_the_extras_that_are_named_exist():
    named = set(re.findall(r"--extra ([a-z0-9]+)", "".join(PAGES.values())))
    assert {"all"} <= named <= set(importlib.metadata.metadata("plugrl").get_all("Provides-Extra"))


@pytest.mark.parametrize("page", [page for page in PAGES if commands_in(page)])
def test_commands_parse(page, call, monkeypatch, capsys):
    read_flags, accepted = tyro.cli, []

    def stop_once_read(*args, **options):
        accepted.append(read_flags(*args, **options))
        raise SystemExit(0)

    monkeypatch.setattr(tyro, "cli", stop_once_read)
    for line in commands_in(page):
        # A plugin would stay registered in this process, so its command is only run.
        if re.search(r"\.py( |$)", line):
            assert line in runnable_in(page)
        else:
            assert call(line) == 0 and accepted.pop(), (line, capsys.readouterr().err)


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("page", [page for page in PAGES if runnable_in(page)])
def test_commands_run(page, shell, dummy_port):
    """In the page's order. A client meets the page's latest server, or else a dummy one."""
    shutil.copytree(ROOT / "examples", shell.folder / "examples")
    if page in FILES:
        (shell.folder / FILES[page]).write_text(python_in(Path(page).name)[0])
    port = dummy_port
    for line in runnable_in(page):
        supply_runs(line, shell.folder)
        line = line.replace("runs/*", " ".join(map(str, shell.folder.glob("runs/*"))))
        line += "".join(f" {flags}" for start, flags in SHORTER.items() if line.startswith(start))
        program, _, args = line.partition(" ")
        if program == SERVER:
            port = shell.server(args + " --algo.global-steps 200" * ("global-steps" in args)).port
        elif program == CLIENT:
            shell.client(port, f"{args} --server-host 127.0.0.1").wait()
        else:
            shell.run(line.replace("127.0.0.1:8000", f"127.0.0.1:{port}"))


@pytest.mark.slow
@pytest.mark.parametrize("page", ["envs.md", "trainers.md"])
def test_the_first_python_of_a_page_runs(page, shell):
    (shell.folder / "example.py").write_text(python_in(page)[0])
    shell.run("python example.py")


def commands_with_flags():
    def built_in(registry):
        defaults = (variants["default"] for variants in registry.entries.values())
        return [x for x in defaults if type(x).__module__.startswith("plugrl_server.")]

    policies, algorithms = built_in(POLICIES), built_in(ALGORITHMS)
    return [
        *(f"{CLIENT} {family.uid}" for family in FAMILIES.values() if family.is_built_in),
        *(f"{SERVER} {policy.name} default eval" for policy in policies),
        *(f"{SERVER} {next(filter(x.fits, policies)).name} {x.name}" for x in algorithms),
        "plugrl train classic-v1",
        "plugrl eval runs/cartpole",
        "plugrl clone fpo-policy",
        "plugrl report",
        "plugrl doctor",
    ]


def flags_without_help(text):
    """An entry starts at the border of a box, and its help is indented or set apart."""
    inside = "\n".join(re.findall(r"^[│ ] (.*?)[ │]*$", text, re.MULTILINE))
    entries = re.findall(r"^((?:--\w|\[).*?)(?:  +(.*))?$((?:\n .*)*)", inside, re.MULTILINE)
    assert entries, text
    return [
        flag
        for flag, *words in entries
        if not re.sub(r"\((default:.*|required)\)", "", " ".join(" ".join(words).split()))
    ]


@pytest.mark.parametrize("line", commands_with_flags())
def test_every_flag_has_help(line, call, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert call(f"{line} --help") == 0
    assert not flags_without_help(capsys.readouterr().out)


def test_a_flag_without_help_would_be_noticed(capsys):
    with pytest.raises(SystemExit):
        tyro.cli(dataclasses.make_dataclass("Flags", [("bare", int, 0)]), args=["--help"])
    assert flags_without_help(capsys.readouterr().out) == ["--bare INT"]
