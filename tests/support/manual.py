"""Runs a page of the manual from top to bottom, as a reader would.

A fence's info string says what is done with its block:

- `sh` is run by `bash -e`. Variables and the current folder carry over to later blocks.
- `console`: each `$ ` line is run, and must print the lines below it. `...` matches anything, and
  the amount of white space does not matter. A command may fail if the page shows its message.
- `python` is run, and `pycon` is run as a doctest. A page has one interpreter.
- `file=NAME` is written to that file. Its section must name the file, and a later block use it.
- `from=PATH` must occur in that file of the repository. A comment of `...` stands for a gap.
- `text`, `json` and `toml` are not run, nor is `needs=cluster`, `gpu`, `checkout` or `network`.
"""

import doctest
import json
import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

from support.harness import ROOT, Job, wait_for

RUN = ["sh", "console", "python", "pycon"]
SHOWN = ["text", "json", "toml"]
NEEDS = ["cluster", "gpu", "checkout", "network"]
# These programs find their file without being given its name.
READERS = {"CMakeLists.txt": "cmake", "Makefile": "make"}
# Open MPI 4 and 5 otherwise refuse more ranks than there are cores.
OVERSUBSCRIBE = {
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}
TIMEOUT_S = 300


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


@dataclass
class Block:
    place: str
    language: str
    marks: dict
    text: str
    # The prose between the last heading and the block.
    above: str


def blocks(page):
    found, above = [], ""
    for token in tokens(page):
        if token.type == "heading_open":
            above = ""
        elif token.type == "inline":
            above += token.content + "\n"
        elif token.type in ("fence", "code_block"):
            language, *words = token.info.split() or [""]
            marks = dict(word.partition("=")[::2] for word in words)
            place = f"{page.name}:{token.map[0] + 1}"
            found.append(Block(place, language, marks, token.content, above))
    return found


def is_excerpt(excerpt, source):
    """Ignores indentation, and the slashes of the Rust doc comments that hold doctests."""

    def lines(text):
        bare = (re.sub(r"^//[/!]", "", line.strip()).strip() for line in text.splitlines())
        return "\n".join(filter(None, bare))

    parts = re.split(r"(?m)^(?://|#|!) \.\.\.$", lines(excerpt))
    return re.search(".*".join(re.escape(part.strip()) for part in parts), lines(source), re.S)


def check_marks(block, later):
    place, marks = block.place, block.marks
    assert set(marks) <= {"file", "from", "needs"}, f"{place}: unknown mark in {list(marks)}"
    assert marks or block.language in RUN + SHOWN, f"{place}: nothing checks this block"
    assert marks.get("needs", NEEDS[0]) in NEEDS, f"{place}: needs= takes one of {NEEDS}"
    if source := marks.get("from"):
        assert is_excerpt(block.text, (ROOT / source).read_text()), f"{place}: not in {source}"
    if path := marks.get("file"):
        name = Path(path).name
        assert name in block.above, f"{place}: the text above does not name {name}"
        # A file in the home folder holds settings, which a command finds by itself.
        use = "" if path.startswith("~/") else READERS.get(name, name.removesuffix(".py"))
        assert any(use in other.text for other in later), f"{place}: no later block uses {name}"


def commands(block):
    """The commands of a console block, each with the output that the page shows."""
    before, *parts = re.split(r"(?m)^\$ ((?:.*\\\n)*.*)\n", block.text)
    assert not before.strip(), f"{block.place}: a console block starts with `$ `"
    return zip(parts[::2], parts[1::2], strict=True)


class Reader:
    """A shell and a Python interpreter, as in two terminals in one folder."""

    def __init__(self, folder, env, scratch):
        self.folder, self.scratch = folder, scratch
        self.env = OVERSUBSCRIBE | env
        self.jobs, self.status, self.interpreter, self.requests = [], 0, None, None
        (scratch / "variables").touch()
        (scratch / "folder").write_text(str(folder))

    def start(self, *command):
        self.jobs.append(Job(command, self.folder, self.env))
        return self.jobs[-1]

    def shell(self, text, flags="+e"):
        script = f"""exec 2>&1; source "$0/variables"; cd "$(<"$0/folder")"
            trap 'export -p >"$0/variables"; echo -n "$PWD" >"$0/folder"' EXIT
            set -a {flags}; (exit {self.status}) && true\n{text}"""
        job = self.start("bash", "-c", script, self.scratch)
        self.status = job.process.wait(TIMEOUT_S)
        return job.stdout

    def console(self, block):
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        for command, shown in commands(block):
            output = self.shell(command)
            fault = f"{block.place}: $ {command}\nexited with {self.status} and printed:\n{output}"
            assert doctest.OutputChecker().check_output(shown, output, flags), fault
            assert self.status == 0 or shown.replace("...", "").strip(), fault

    def python(self, block):
        pipe, reply = self.scratch / "requests", self.scratch / "reply"
        if not self.interpreter:
            os.mkfifo(pipe)
            # Opening both ends does not wait for the interpreter, which may fail to start.
            self.requests = os.open(pipe, os.O_RDWR)
            program = ROOT / "tests/support/programs/interpreter.py"
            self.interpreter = self.start("python", program, pipe, reply)
        request = json.dumps([block.place, block.language, block.text])
        os.write(self.requests, f"{request}\n".encode())
        wait_for(lambda: reply.exists() or self.interpreter.has_ended(), TIMEOUT_S)
        assert reply.exists(), f"{block.place}:\n{self.interpreter.stdout}{self.interpreter.stderr}"
        reply.unlink()

    def write(self, name, text):
        if name.startswith("~/"):
            path = Path(self.env["HOME"], name[2:])
        else:
            path = Path((self.scratch / "folder").read_text(), name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def follow(self, block):
        if "file" in block.marks:
            self.write(block.marks["file"], block.text)
        elif block.marks or block.language in SHOWN:
            return
        elif block.language == "sh":
            output = self.shell(block.text, "-e")
            assert self.status == 0, f"{block.place}: exited with {self.status}:\n{output}"
        elif block.language == "console":
            self.console(block)
        else:
            self.python(block)

    def finish(self):
        """The interpreter must exit cleanly, and the page must leave nothing running."""
        if self.interpreter:
            os.write(self.requests, b"\n")
            self.interpreter.finish()
        wait_for(lambda: not any(job.pids() for job in self.jobs), 10)

    def end(self):
        if self.interpreter:
            os.close(self.requests)
        for job in self.jobs:
            job.end()


def run_page(page, folder, env):
    """Runs `page` in `folder`. `env` changes the environment, and None removes a variable.

    Its PATH decides which `python` and `hetrun` run. The page gets a home folder of its own, so
    the history, the kernel cache and the settings are those of a new user.
    """
    found = blocks(page)
    for index, block in enumerate(found):
        check_marks(block, found[index + 1 :])
    scratch = Path(tempfile.mkdtemp(prefix="reader-", dir=folder.parent))
    (scratch / "home").mkdir()
    places = ["HETRUN_HISTORY", "HETRUN_CACHE"]
    places += [f"XDG_{kind}_HOME" for kind in ["CACHE", "CONFIG", "STATE"]]
    reader = Reader(folder, dict.fromkeys(places) | {"HOME": str(scratch / "home")} | env, scratch)
    try:
        for block in found:
            reader.follow(block)
        reader.finish()
    finally:
        reader.end()
