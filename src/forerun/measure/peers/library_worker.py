"""Times another library. It is run as a script by a Python that may have only that library.

The first line of input names a module beside this one, a library in it, its model and its threads. Each later
line gives the arguments of that library's `run`.
"""

import json
import os
import sys
from importlib import import_module
from time import perf_counter


def main() -> None:
    # Native code may print, so answers go to a copy of standard output and all else to standard error.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    setup = json.loads(sys.stdin.readline())
    library = import_module(setup["module"]).LIBRARIES[setup["library"]](setup["model"], setup["threads"])
    print(json.dumps({"name": library.name, "settings": library.settings}), file=answers)
    for question in map(json.loads, sys.stdin):
        started = perf_counter()
        result = library.run(**question)
        seconds = perf_counter() - started
        print(json.dumps({"seconds": seconds, "result": result}, default=lambda x: x.tolist()), file=answers)


if __name__ == "__main__":
    main()
