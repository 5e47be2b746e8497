#!/usr/bin/env python3
"""Fails if the modules of a Rust crate import each other in a circle.

Usage: scripts/check_imports.py [CRATE_FOLDER...]     (default: every crate of the workspace)

A file imports another when it names an item that the other defines, through any re-exports.
`mod x;` and `pub use` alone import nothing, and code under `#[cfg(test)]` is left out.
Neither of these graphs may have a circle:

- the files of a crate;
- the modules that share a parent, where a folder stands for all its files.
"""

import re
import sys
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

Names = tuple[str, ...]
# For each node, the nodes that it imports, each with the place and the name of one import.
Graph = dict[str, dict[str, str]]

TOKEN = re.compile(
    r"""(?P<skip> //[^\n]* | [bc]?r(?P<hashes>\#*)".*?"(?P=hashes) | [bc]?"(?:\\.|[^"\\])*"
                | b?'(?:\\.[^']*|[^'\\])' | '\w+ )
        | /\* | :: | \.\. | \w+ | \S""",
    re.VERBOSE | re.DOTALL,
)
COMMENT_MARK = re.compile(r"/\*|\*/")
NESTING = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}
DEFINES = {"fn", "struct", "enum", "union", "trait", "type", "const", "static"}


class Tokens:
    """The words and punctuation of a file, without its comments, strings and lifetimes."""

    def __init__(self, file: Path) -> None:
        self.words: list[str] = []
        self.lines: list[int] = []
        text, end, line = file.read_text(encoding="utf-8"), 0, 1
        while match := TOKEN.search(text, end):
            start, end = end, match.end()
            if match[0] == "/*":
                depth = 1
                while depth and (mark := COMMENT_MARK.search(text, end)):
                    depth, end = depth + (1 if mark[0] == "/*" else -1), mark.end()
            line += text.count("\n", start, end)
            if match[0] != "/*" and not match["skip"]:
                self.words.append(match[0])
                self.lines.append(line)

    def __getitem__(self, at: int) -> str:
        return self.words[at] if 0 <= at < len(self.words) else ""

    def after(self, at: int, ends: str) -> int:
        """The index after the first of `ends` that no bracket from `at` on encloses."""
        depth = 0
        for index in range(at, len(self.words)):
            depth += NESTING.get(self[index], 0)
            if depth <= 0 and self[index] in ends:
                return index + 1
        return len(self.words)

    def use_tree(self, at: int, path: Names = ()) -> Iterator[tuple[str, Names, int]]:
        """The name that each leaf of a `use` tree binds, with its path and line."""
        while self[at] not in ("{", "}", ",", ";", "as", ""):
            if self[at] != "::" and not (path and self[at] == "self"):
                path += (self[at],)
            at += 1
        if self[at] != "{":
            yield self[at + 1] if self[at] == "as" else path[-1], path, self.lines[at - 1]
            return
        end, at = self.after(at, "}") - 1, at + 1
        while at < end:
            yield from self.use_tree(at, path)
            at = self.after(at, ",;")


@dataclass(eq=False)
class Module:
    """A module's names, and the paths that its code mentions."""

    path: Names
    file: Path
    folder: Path
    parent: "Module | None"
    children: dict[str, "Module"] = field(default_factory=dict)
    items: set[str] = field(default_factory=set)
    imports: dict[str, Names] = field(default_factory=dict)
    globs: list[Names] = field(default_factory=list)
    mentions: list[tuple[Names, int]] = field(default_factory=list)

    def read(self, tokens: Tokens, at: int = 0) -> None:
        """Reads items from `at` to the end of the file, or of an inline module."""
        depth, public, test_only, variants_at = 0, False, False, -1
        while tokens[at] and depth >= 0:
            word, name, end = tokens[at], tokens[at + 1], at + 1
            if word == "#" and name == "[":
                test_only |= tokens.words[at + 2 : at + 6] == ["cfg", "(", "test", ")"]
                at = tokens.after(at + 1, "]")
                continue
            if word == "pub":
                public, at = True, tokens.after(at + 1, ")") if name == "(" else at + 1
                continue
            if test_only and word in {"mod", "use", "impl", *DEFINES}:
                end = tokens.after(at, ";" if word == "use" else ";}")
            elif word == "mod":
                self.read_child(tokens, at)
                end = tokens.after(at, ";}")
            elif word == "use" and name != "<":
                for bound, path, line in tokens.use_tree(at + 1):
                    if bound == "*":
                        self.globs.append(path[:-1])
                    elif path != (bound,):
                        self.imports[bound] = path
                    if not public:
                        self.mentions.append((path, line))
                end = tokens.after(at, ";")
            elif word in DEFINES and name not in DEFINES and name.isidentifier():
                if depth == 0:
                    self.items.add(name)
                if word == "enum":
                    variants_at = depth + 1
                end = at + 2
            elif word.isidentifier() and depth != variants_at:
                end = self.read_path(tokens, at)
            elif word == "}" and depth == variants_at:
                variants_at = -1
            depth += NESTING.get(word, 0)
            at, public, test_only = end, False, False

    def read_child(self, tokens: Tokens, at: int) -> None:
        name = tokens[at + 1]
        child = Module((*self.path, name), self.file, self.folder / name, self)
        self.children[name] = child
        if tokens[at + 2] == "{":
            child.read(tokens, at + 3)
        else:
            flat = self.folder / f"{name}.rs"
            child.file = flat if flat.exists() else child.folder / "mod.rs"
            child.read(Tokens(child.file))

    def read_path(self, tokens: Tokens, at: int) -> int:
        end = at + 1
        while tokens[end] == "::" and tokens[end + 1].isidentifier():
            end += 2
        path = tuple(tokens.words[at:end:2])
        # A lone word in lower case is a variable or a field, unless it is called.
        variable = len(path) == 1 and path[0].islower() and tokens[end] not in ("(", "!", "::")
        if not variable and tokens[at - 1] not in (".", "::"):
            self.mentions.append((path, tokens.lines[at]))
        return end

    def find(
        self, path: Names, seen: frozenset[object] = frozenset()
    ) -> "tuple[Module, bool] | None":
        """The module that `path` names (False), or that defines the item it names (True)."""
        if not path:
            return self, False
        if (self, path) in seen:
            return None
        name, rest, seen = path[0], path[1:], seen | {(self, path)}
        if name == "crate" and self.parent:
            return self.parent.find(path, seen)
        module = {"crate": self, "self": self, "super": self.parent, **self.children}.get(name)
        # A function may have a module's name, as in `pub use run::run`.
        if module and (rest or not (name in self.items or name in self.imports)):
            found = module.find(rest, seen)
            # What is neither declared nor imported there comes from a macro.
            known = {"*", "super", *module.imports, *module.children}
            return found or (None if rest[0] in known else (module, True))
        if name in self.items:
            return self, True
        if name in self.imports:
            return self.find(self.imports[name] + rest, seen)
        for glob in self.globs:
            target = self.find(glob, seen)
            if target and not target[1] and (found := target[0].find(path, seen)):
                return found
        return None

    def walk(self) -> Iterator["Module"]:
        yield self
        for child in self.children.values():
            yield from child.walk()


def graphs(root_file: Path) -> tuple[Graph, Graph]:
    """The imports between a crate's files, and those between its sibling modules."""
    root = Module((), root_file, root_file.parent, None)
    root.read(Tokens(root_file))
    files: Graph = defaultdict(dict)
    siblings: Graph = defaultdict(dict)
    for module in root.walk():
        for path, line in module.mentions:
            target, is_item = module.find(path) or (module, False)
            if not is_item or target.file == module.file:
                continue
            why = f"{module.file}:{line}: {'::'.join(path)}"
            files[str(module.file)].setdefault(str(target.file), why)
            for level, (mine, theirs) in enumerate(zip(module.path, target.path, strict=False)):
                if mine != theirs:
                    prefix = "::".join(("crate", *module.path[:level]))
                    siblings[f"{prefix}::{mine}"].setdefault(f"{prefix}::{theirs}", why)
                    break
    return files, siblings


def circles(graph: Graph) -> list[list[str]]:
    """The shortest circle through each node, each listed once, the short ones first."""
    found: dict[frozenset[str], list[str]] = {}
    for start in sorted(graph):
        routes, seen = deque([[start]]), {start}
        while routes and start not in graph.get(routes[0][-1], {}):
            route = routes.popleft()
            for node in sorted(graph.get(route[-1], {}).keys() - seen):
                seen.add(node)
                routes.append([*route, node])
        if routes:
            found.setdefault(frozenset(routes[0]), routes[0])
    return sorted(found.values(), key=len)


def workspace_crates() -> list[Path]:
    root = Path(__file__).resolve().parent.parent
    # Python 3.10 has no TOML parser.
    listed = (root / "Cargo.toml").read_text().partition("\nmembers = [")[2].partition("]")[0]
    members = re.findall(r'"(.+?)"', listed) or sys.exit("Cargo.toml lists no members")
    here = Path() if root == Path.cwd() else root
    return [crate for member in members for crate in sorted(here.glob(member))]


def main() -> int:
    printed: set[frozenset[str]] = set()
    for crate in [Path(folder) for folder in sys.argv[1:]] or workspace_crates():
        patterns = ("lib.rs", "main.rs", "bin/*.rs", "bin/*/main.rs")
        roots = [file for pattern in patterns for file in sorted(crate.glob(f"src/{pattern}"))]
        if not roots:
            sys.exit(f"{crate} is not a crate: it has no src/lib.rs, src/main.rs or src/bin")
        for graph in (graph for root in roots for graph in graphs(root)):
            for circle in circles(graph):
                route = [*circle, circle[0]]
                edges = [graph[a][b] for a, b in zip(circle, route[1:], strict=True)]
                if frozenset(edges) not in printed:
                    printed.add(frozenset(edges))
                    print("circle: " + " -> ".join(route), *edges, sep="\n    ")
    if printed:
        print(f"{len(printed)} circle(s) of imports")
    return 1 if printed else 0


if __name__ == "__main__":
    sys.exit(main())
