"""The runner of the manual's examples passes a sound page, and fails each kind of faulty one."""

import os
import sys
from pathlib import Path

import pytest

from support.manual import run_page


def follow(tmp_path, *blocks):
    """Runs a page of these blocks, each of which starts with its info string."""
    page = tmp_path / "page.md"
    page.write_text("Save a.txt:\n" + "".join(f"```{block}\n```\n" for block in blocks))
    (tmp_path / "work").mkdir()
    run_page(
        page, tmp_path / "work", {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    )


def test_state_carries_over_from_block_to_block(tmp_path):
    follow(
        tmp_path,
        "sh\nmkdir inner; cd inner; word=two",
        "text file=a.txt\none",
        "console\n$ echo $(cat a.txt) \\\n  $word 3\none two ...\n$ ls b\nls: ...\n$ echo $?\n2",
        "python\nx = open('inner/a.txt').read()",
        "pycon\n>>> y = x * 2\n>>> y\n'one...'",
        "python\nopen('result', 'w').write(y)",
        "sh needs=cluster\nfalse",
        "python from=tests/manual/test_runner.py\nimport os\n# ...\nimport pytest",
    )
    assert (tmp_path / "work/result").read_text() == "one\none\n"


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ("sh\nfalse\ntrue", "exited with 1"),
        ("console\n$ echo 1\n2", "printed:\n *1"),
        ("console\n$ echo 1", "printed:\n *1"),
        ("console\n$ ls b\n...", "exited with 2"),
        ("console\necho 1", "starts with"),
        ("python\n1 / 0", "ZeroDivisionError"),
        ("pycon\n>>> 1\n2", "no passing doctest"),
        ("c\nint x;", "nothing checks"),
        ("\nx", "nothing checks"),
        ("sh needs=time\ntrue", "needs= takes"),
        ("sh skip\ntrue", "unknown mark"),
        ("c file=a.txt\nint x;", "no later block uses"),
        ("c file=b.c\nint x;", "does not name"),
        ("toml from=Cargo.toml\nno such line", "not in Cargo.toml"),
    ],
)
def test_a_faulty_block_fails(tmp_path, block, message):
    with pytest.raises(AssertionError, match=f"(?s)page.md:2.*{message}"):
        follow(tmp_path, block)
