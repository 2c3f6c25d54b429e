"""Completion in real shells, installed as the manual says and asked for with the Tab key."""

import os
import pty
import select
import shlex
import shutil
import subprocess
import sys

import pytest

SHELLS = {
    "bash": ["bash", "--noprofile", "-i"],
    "zsh": ["zsh", "--no-globalrcs", "-i"],
    "fish": ["fish", "-i"],
}
LINES = {
    "ru": "run",
    "run m --kv-l": "run m --kv-layout",
    "run m --verify sp": "run m --verify specinfer",
    "run m --draft rec": "run m --draft recycle",
    "serve m -ngl 9 --weights b": "serve m -ngl 9 --weights bf16",
    "bench draf": "bench drafting",
    "bench depth m --no-f": "bench depth m --no-fill",
    "bench m --per-t": "bench m --per-task",
    "run sm": "run small.gguf",
    "run m --draft sm": "run m --draft small.gguf",
}
# Stands in for the command when a finished line is run, and is the command otherwise.
PROGRAM = """#!/bin/sh
case "$*" in *END) echo "$*" >> "$HOME/lines"; echo "ran $(wc -l < "$HOME/lines" | tr -d ' ')."; exit;; esac
exec {python} -m forerun "$@"
"""


@pytest.fixture
def home(tmp_path):
    (tmp_path / "small.gguf").touch()
    (tmp_path / "forerun").write_text(PROGRAM.format(python=shlex.quote(sys.executable)))
    (tmp_path / "forerun").chmod(0o755)
    return tmp_path


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_commands_flags_choices_and_files(shell, home):
    if not (shutil.which(shell) and shutil.which("setsid")):
        pytest.skip(f"needs {shell} and setsid")
    env = {name: value for name, value in os.environ.items() if not name.startswith(("XDG_", "ZDOTDIR"))}
    env |= {"HOME": str(home), "PATH": f"{home}:{env['PATH']}", "TERM": "dumb"}
    # A folder that exists keeps fish from reading every manual page in the background.
    (home / ".local/share/fish/generated_completions").mkdir(parents=True)
    subprocess.run([shell, "-c", "forerun --install-completion; true"], env=env, check=True)
    screen, side = pty.openpty()
    streams = {"stdin": side, "stdout": side, "stderr": side}
    with subprocess.Popen(["setsid", "--ctty", *SHELLS[shell]], cwd=home, env=env, **streams) as process:
        try:
            shown = b""
            for count, line in enumerate(LINES, 1):
                tabs = "\t\t" if (shell, count) == ("zsh", 1) else "\t"  # its first only loads the script
                os.write(screen, f"forerun {line}{tabs} END\n".encode())
                while f"ran {count}.".encode() not in shown:
                    assert select.select([screen], [], [], 60)[0], shown[-500:]
                    shown += os.read(screen, 1 << 16)
        finally:
            process.kill()
            os.close(screen)
            os.close(side)
    assert (home / "lines").read_text().splitlines() == [f"{line} END" for line in LINES.values()]
    assert b"Traceback" not in shown
    assert b"changes nothing" not in shown
