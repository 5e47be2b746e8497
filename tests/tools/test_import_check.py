"""scripts/check_imports.py, on small made-up crates."""

import subprocess
import sys

import pytest

from support.harness import ROOT

TWO = "mod a; mod b;"
A_USES_B = "use crate::b::B; pub struct A;"

CIRCLES = {
    "use": {"lib": TWO, "a": A_USES_B, "b": "use crate::a::A; pub struct B;"},
    "nested braces": {
        "lib": TWO,
        "a": A_USES_B,
        "b": "use {std::{fs, io::{self}}, crate::{a::{A as Other,},},}; pub struct B;",
    },
    "inline path": {"lib": TWO, "a": A_USES_B, "b": "pub struct B(super::a::A);"},
    "imported module": {
        "lib": TWO,
        "a": A_USES_B,
        "b": "use crate::a::{self as m}; pub struct B(m::A);",
    },
    "glob": {"lib": TWO, "a": A_USES_B, "b": "use crate::a::*; pub struct B(A);"},
    "re-export in the root": {
        "lib": TWO + "pub use a::A as Renamed; pub use b::*;",
        "a": "use crate::B; pub struct A;",
        "b": "use crate::Renamed; pub struct B;",
    },
    "function named as its module": {
        "lib": TWO + "pub use a::a;",
        "a": "pub fn a() { crate::b::f() }",
        "b": "pub fn f() { crate::a() }",
    },
    "item made by a macro": {"lib": TWO, "a": A_USES_B, "b": "make!(B, crate::a::A);"},
    "parent and child": {"main": "mod a; struct R; fn main() { a::f(); }", "a": "use super::R;"},
    "parent that uses its re-export": {
        "lib": "mod a; pub use self::a::A; pub struct Root(A);",
        "a": "pub struct A(Box<crate::Root>);",
    },
    "inline module": {
        "lib": TWO,
        "a": A_USES_B,
        "b": "mod inner { use super::super::a::A; } pub struct B;",
    },
    "three files": {
        "lib": TWO + "mod c;",
        "a": A_USES_B,
        "b": "pub struct B(crate::c::C);",
        "c": "pub struct C(crate::a::A);",
    },
    "folders, though no files": {
        "lib": TWO,
        "a/mod": "pub mod high; pub mod low;",
        "a/high": "use crate::b::B;",
        "a/low": "pub struct Low;",
        "b": "pub struct B(crate::a::low::Low);",
    },
    "after tests, quotes and lifetimes": {
        "lib": TWO,
        "a": A_USES_B,
        "b": """#[cfg(test)] mod tests { fn f() { '}'; } }
                pub fn f<'a>(_: &'a str) { '"'; '\\''; "//"; 0..crate::a::A::N; } pub struct B;""",
    },
    "second program": {
        "bin/tool/main": TWO,
        "bin/tool/a": A_USES_B,
        "bin/tool/b": "use crate::a::A; pub struct B;",
    },
}

SOUND = {
    "one way": {"lib": TWO, "a": A_USES_B, "b": "pub struct B;"},
    "comments and strings": {
        "lib": TWO,
        "a": A_USES_B,
        "b": r"""/// See [`crate::a::A`].
                 /* /* nested */ crate::a::A */
                 pub const B: [&str; 2] = ["\" crate::a::A", r#"" crate::a::A "#];""",
    },
    "tests": {
        "lib": TWO,
        "a": A_USES_B,
        "b": "pub struct B; #[cfg(test)] mod tests { use crate::a::A; } #[cfg(test)] mod more;",
        "b/more": "use crate::a::A;",
    },
    "pure re-export": {
        "lib": "mod a; pub(crate) use a::{A, run}; struct Root { run: u8 } enum Kind { A(u8) }",
        "a": "use crate::Root; pub struct A; pub fn run() {}",
    },
    "through the parent that uses both": {
        "lib": TWO + "pub use b::B; pub fn f() { a::A; }",
        "a": "pub struct A(crate::B);",
        "b": "pub struct B;",
    },
    "another crate's item, re-exported": {
        "lib": "mod a; pub use std::fs::File; pub fn f() { a::A; }",
        "a": "pub struct A(crate::File);",
    },
}


def check(folder, files):
    for name, text in files.items():
        file = folder / "src" / f"{name}.rs"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    command = [sys.executable, ROOT / "scripts/check_imports.py", "."]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("case", CIRCLES)
def test_a_circle_is_found(tmp_path, case):
    done = check(tmp_path, CIRCLES[case])
    assert (done.returncode, done.stderr) == (1, "")
    assert done.stdout.endswith("1 circle(s) of imports\n")


@pytest.mark.parametrize("case", SOUND)
def test_a_sound_layout_passes(tmp_path, case):
    done = check(tmp_path, SOUND[case])
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_each_edge_is_shown_with_its_line_and_name(tmp_path):
    b = '/* one\ntwo */ const S: &str = "\n";\nuse crate::{\n    a::A,\n};\npub struct B;'
    assert check(tmp_path, {"lib": TWO, "a": A_USES_B, "b": b}).stdout.splitlines()[:3] == [
        "circle: src/a.rs -> src/b.rs -> src/a.rs",
        "    src/a.rs:1: crate::b::B",
        "    src/b.rs:5: crate::a::A",
    ]


def test_a_folder_without_a_crate_is_an_error(tmp_path):
    done = check(tmp_path, {})
    assert done.returncode == 1
    assert "is not a crate" in done.stderr
