"""Runs the Python blocks of one page for support/manual.py: interpreter.py REQUESTS REPLY

Each line of the pipe REQUESTS is a block, and an empty line is the end. The file REPLY appears
when a block has passed. A block that fails ends the process.
"""

import doctest
import json
import linecache
import sys
import types
from pathlib import Path


def serve(requests, reply):
    # As at a prompt: functions belong to `__main__`, and modules come from the current folder.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    sys.argv, sys.path[0] = [""], ""
    while line := requests.readline().strip():
        place, language, text = json.loads(line)
        if language == "python":
            linecache.cache[place] = (len(text), None, text.splitlines(True), place)
            exec(compile(text, place, "exec"), vars(main))
        else:
            test = doctest.DocTestParser().get_doctest(text, {}, place, place, 0)
            test.globs = vars(main)
            runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
            if not test.examples or runner.run(test, clear_globs=False).failed:
                sys.exit(f"{place}: the block is no passing doctest")
        reply.touch()


with open(sys.argv[1]) as pipe:
    serve(pipe, Path(sys.argv[2]))
