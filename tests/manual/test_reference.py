"""docs/reference.md names every option and variable that hetrun has, and no other."""

import functools
import re
import subprocess

from support.harness import BUILDS, ROOT

REFERENCE = (ROOT / "docs/reference.md").read_text()
OPTION = r"(?<![\w-])--?[a-z][a-z0-9-]*"
RUN_GROUPS = ["Run options", "Layer offload"]
# Names in the source that are no variable, or that only hetrun's own processes and tests use.
NOT_FOR_USERS = r"HETRUN_\w*WORKER_OF|CARGO_\w+|LC_ALL|MPI_LOCAL$"
# These stand in lists of what hetrun passes on untouched.
PASSED_ON = r"LD_PRELOAD|PBS_(CONF|DEFAULT|EXEC|HOME|DPREFIX)"


def section(title):
    """The text below a heading, with that of its subheadings."""
    pattern = rf"(?ms)^(#+) {re.escape(title)}\n(.*?)(?=^(?!\1#)#+ |\Z)"
    return re.search(pattern, REFERENCE)[2]


def rows(text):
    return [line.split(" |")[:-1] for line in re.findall(r"(?m)^\|( `.*)", text)]


def documented(title):
    """The options in a section's tables, each with the text of its default."""
    table = rows(section(title))
    return {name: row[1] for row in table for name in re.findall(OPTION, row[0])}


@functools.cache
def help_groups(*command):
    text = subprocess.check_output([BUILDS[0].folder / "hetrun", *command, "--help"], text=True)
    return dict(re.findall(r"(?m)^(\w[^\n:]*):\n((?:(?: .*)?\n)*)", text))


def subcommands(*command):
    names = re.findall(r"(?m)^  (\w+)", help_groups(*command).get("Commands", ""))
    return [name for name in names if name != "help"]


def offered(command, is_wanted):
    """The options in those groups of --help, each with its default if that is one word."""
    found = {}
    for title, text in help_groups(*command).items():
        entries = re.split(r"(?m)^ {2,6}((?:-\w, )?--?[a-z][\w-]*)", text)
        for names, meaning in zip(entries[1::2], entries[2::2], strict=True):
            default = re.search(r"\[default:\s+(\S+)\]", meaning)
            if is_wanted(title) and "--help" not in names:
                found |= dict.fromkeys(names.split(", "), default[1] if default else None)
    for name in subcommands(*command) if command else []:
        found |= offered((*command, name), is_wanted)
    return found


def check_options(actual, listed):
    assert set(listed) == set(actual)
    for name, default in actual.items():
        assert default in (None, "likewise") or listed[name].strip(" `") == default, name


def test_the_run_options():
    check_options(offered((), RUN_GROUPS.__contains__), documented("Run options"))


def test_each_commands_own_options():
    assert len(subcommands()) > 10
    for command in subcommands():
        listed = documented(command)
        if "Reading CSV" in help_groups(command):
            listed |= documented("Tables")
        check_options(offered((command,), lambda title: title not in RUN_GROUPS), listed)


def test_which_command_takes_which_run_options():
    every, listed = set(documented("Run options")), {}
    for commands, text in rows(section("Which command takes which run options")):
        named = set(re.findall(OPTION, text))
        named |= set(documented("Layer offload") if "layer offload" in text else [])
        taken = every - named if text.startswith(" All") else named
        listed |= dict.fromkeys(re.findall(r"\w+", commands), taken)
    # A command may explain a run option among its own, as pbs does --walltime.
    assert listed == {name: every & set(offered((name,), bool)) for name in subcommands()}


def test_the_options_of_the_library():
    source = (ROOT / "runtime/engine/src/rank/library_options.rs").read_text()
    names = re.findall(r'"(.*?)"', re.search(r"(?s)const NAMES.*?= \[(.*?)\]", source)[1])
    assert set(re.findall(r"`([a-z-]+)`", section("Options of the library"))) == set(names)


def text_of(suffixes, but=()):
    """The product's files with these suffixes, less the folders `but` and the unit tests."""
    paths = [path for top in ["runtime", "kernels"] for path in (ROOT / top).rglob("*")]
    paths = [path for path in paths if path.suffix in suffixes]
    kept = [path for path in paths if not {"tests", *but} & set(path.relative_to(ROOT).parts)]
    return "".join(re.split(r"#\[cfg\(test\)\]\s+mod \w+ \{", p.read_text())[0] for p in kept)


def test_every_variable_is_named():
    source = text_of([".rs", ".py"])
    names = set(re.findall(r'(?:var|var_os|variable|environ\.get|environ)[(\[]"(\w+)"', source))
    names |= set(re.findall(r'"(HETRUN_\w+)"', source))
    # Many names reach those calls through a list. But strings of the same look also name C macros,
    # above all in the kernel compiler and the apps.
    runtime = text_of([".rs"], but=["compiler", "kernels"])
    names |= set(re.findall(r'"([A-Z][A-Z0-9]+_\w*[^\W_])"', runtime))
    names -= set(re.findall(r"\w+", text_of([".c", ".h"])))
    names = {name for name in names if not re.match(f"{NOT_FOR_USERS}|{PASSED_ON}", name)}
    assert {"HETRUN_SIMD", "CC", "SLURM_JOB_ID"} <= names
    missing = names - set(re.findall(r"`(\w+)`", section("Environment variables")))
    assert not missing, f"docs/reference.md lacks {missing}"


def test_every_named_variable_exists():
    source, table = text_of([".rs", ".py"]), rows(section("Environment variables"))
    names = {name for row in table for name in re.findall(r"`(\w+)`", row[0])}
    # exec puts the names of the ranks and sizes together from a prefix and an ending.
    composed = r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)"
    assert len(names) > 50
    assert {n for n in names if f'"{n}"' not in source and not re.fullmatch(composed, n)} == set()
