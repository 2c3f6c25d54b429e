"""Downloads drafts in a process of its own, since a thread that a stalled hub holds cannot be ended.

The hub's client cannot resume a file, so that process finishes its download even if the engine exits first.
"""

import logging
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from forerun.cache.disk.folder import cache_home
from forerun.errors import ForerunError
from forerun.load.hub import HubError
from forerun.models import open_checkpoint
from forerun.models.nearby import heads_on_hub

_log = logging.getLogger("forerun")
_DEADLINE = 900.0  # seconds
_RETRY = 24 * 3600  # seconds before the hub is asked again for what it refused or did not deliver
_REFUSED = 3  # the exit status for that


class NotAskedError(ForerunError):
    """The hub was not asked, for a reason that the user knows of."""


def download_model(name: str) -> None:
    """Into the hub's cache."""
    _run("model", name, f"downloading {name} to draft with")


def download_head(target: str) -> str:
    """The name of the best head that is published for this model, which is then in the hub's cache."""
    return _run("head", target, f"downloading a head for {target}, if one is published")


def _run(kind: str, name: str, notice: str) -> str:
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        raise NotAskedError("it is not in the cache, and HF_HUB_OFFLINE is set")
    if getattr(sys, "frozen", False) or not sys.executable:
        raise NotAskedError("it is not in the cache, and this program has no Python to download it with")
    note = Path(cache_home(), "refused", f"{kind}-{quote(name, safe='')[-200:]}")
    with suppress(OSError):
        if 0 <= time.time() - note.stat().st_mtime < _RETRY:
            raise NotAskedError("the hub did not serve it within the last day")
    _log.info(notice)
    path = [x for x in sys.path if x and isinstance(x, str)]  # ours, and not the folder that we run in
    start = f"import sys; sys.path[:] = {path!r}; from {__name__} import _main; _main()"
    command = [sys.executable, "-c", start, kind, name, str(_DEADLINE), str(note)]
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            check=False,
            start_new_session=True,  # Ctrl-C is meant for an answer
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),  # the same on Windows
        )
    except OSError as error:
        raise ForerunError(f"its download could not start: {error.strerror}") from error
    said = done.stdout.decode(errors="replace").strip()
    if done.returncode:
        raise ForerunError(said or f"its download ended with status {done.returncode}")
    return said


def _main() -> None:
    kind, name, deadline, note = sys.argv[1:]

    def end(status: int, text: str) -> None:
        with suppress(OSError):
            if status == _REFUSED:
                Path(note).parent.mkdir(parents=True, exist_ok=True)
                Path(note).touch()
        with suppress(OSError):  # nobody may be listening
            os.write(1, text.encode(errors="replace"))
        os._exit(status)  # at once, though the client's threads may wait on the hub

    late = f"the hub did not deliver it in {float(deadline):g} seconds"
    threading.Timer(float(deadline), end, (_REFUSED, late)).start()
    try:
        end(0, _fetch_head(name) if kind == "head" else open_checkpoint(name).name)
    except Exception as error:
        end(1 if isinstance(error, HubError) and not error.denied else _REFUSED, str(error))


def _fetch_head(model: str) -> str:
    target, failure = open_checkpoint(model), ForerunError("no head is published for it")
    for name in heads_on_hub(target):
        try:
            return open_checkpoint(name, target).name
        except ForerunError as error:
            failure = error
    raise failure
