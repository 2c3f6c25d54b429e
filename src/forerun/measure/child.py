"""A child process that answers in JSON lines, and is idle between questions."""

import json
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from forerun.errors import ForerunError


class Child:
    def __init__(self, name: str, command: Sequence[str]) -> None:
        self._name = name
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (a pipe that nobody reads would fill, and block)
        try:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log
            )
        except OSError as error:
            self._log.close()
            raise ForerunError(f"cannot start {name}: {error.strerror}") from error

    def ask(self, **question: Any) -> dict[str, Any]:
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        with suppress(OSError):  # the missing answer is reported, with the child's last words
            self._process.stdin.write(json.dumps(question).encode() + b"\n")
            self._process.stdin.flush()
        line = self._process.stdout.readline()
        if not line:
            status = self._process.wait()
            self._log.seek(0)
            last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise ForerunError(f"{self._name} ended with status {status}" + (f": {last}" if last else ""))
        answer = None
        with suppress(ValueError):
            answer = json.loads(line)
        if not isinstance(answer, dict):
            raise ForerunError(f"{self._name} answered {line!r:.80}, which is not a JSON object")
        if "error" in answer:
            raise ForerunError(answer["error"])
        return answer

    def close(self) -> None:
        self._process.kill()
        with suppress(OSError), self._log, self._process:
            pass
