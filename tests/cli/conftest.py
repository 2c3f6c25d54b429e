import os
import select
import subprocess
import sys

import pytest
import tiny

COMMAND = [sys.executable, "-m", "forerun"]


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("cli") / "tiny"
    return tiny.write_folder(path, max_position_embeddings=1 << 20, generation_config={"temperature": 0.5})


@pytest.fixture(scope="session")
def model(folder):
    """Its context is so long that an answer with no end goes on until it is stopped."""
    return str(tiny.write_gguf(folder, folder.with_suffix(".gguf")))


@pytest.fixture
def forerun():
    def call(*arguments, stdin=b"", env=None):
        done = subprocess.run(
            [*COMMAND, *map(str, arguments)], input=stdin, capture_output=True, env=os.environ | (env or {})
        )
        done.stdout, done.stderr = done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")
        assert "Traceback" not in done.stderr
        return done

    return call


@pytest.fixture
def start():
    processes = []

    def call(*arguments, **streams):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        processes.append(subprocess.Popen([*COMMAND, *map(str, arguments)], **pipes | streams))
        return processes[-1]

    yield call
    for process in processes:
        with process:
            process.kill()


class Terminal:
    def __init__(self, start, arguments, streams):
        if sys.platform == "win32":
            pytest.skip("Windows has no pseudo-terminal of this kind")
        self.screen, side = os.openpty()
        self.process = start(*arguments, **{"stdin": side, "stdout": side, "stderr": side} | streams)
        os.close(side)
        self._unread = b""

    def type(self, text):
        os.write(self.screen, text.encode())

    def until(self, text):
        """What is shown before `text` next appears."""
        while text.encode() not in self._unread:
            assert select.select([self.screen], [], [], 60)[0], f"no {text!r} in {self._unread[-300:]!r}"
            self._unread += os.read(self.screen, 1 << 16)
        before, _, self._unread = self._unread.partition(text.encode())
        return before.decode(errors="replace")


@pytest.fixture
def terminal(start):
    terminals = []

    def call(*arguments, **streams):
        terminals.append(Terminal(start, arguments, streams))
        return terminals[-1]

    yield call
    for each in terminals:
        os.close(each.screen)
