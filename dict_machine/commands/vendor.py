"""Join the library and an agent into one file of plain source.

The joined modules share one namespace. Where the agent has a name that the library uses too, the
library's gets an underscore, so that no name is reserved.
"""

import ast
import builtins
import json
import re
import sys
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from importlib.util import decode_source, find_spec
from pathlib import Path
from symtable import symtable
from typing import NamedTuple

from dict_machine.commands.practice import SDK_REQUIREMENT
from dict_machine.serving.describe import VERSION
from ledger import CommandError, warn

OURS = {"ledger", "dict_machine"}
SCRIPT_BLOCK = re.compile(r"(?m)^# /// script\n((?:#(?: .*)?\n)+?)# ///\n")
HEADER = """\
# {name} in one file: an MCP server that enforces a workflow. It needs only the mcp package.
# The agent stands last, after the coffee-agents {version} library (licence: Apache-2.0).
#
{contents}

{script}
{opening}
import sys

if __name__ == "__main__":  # Search this folder last, in case this file has a module's name.
    sys.path.append(sys.path.pop(0))
"""
# Not written out in lines, or uv would take it for this file's own.
NEW_SCRIPT_BLOCK = '# /// script\n# requires-python = ">=3.11"\n# dependencies = {}\n# ///'


def vendored(name: str, file: Path) -> tuple[bytes, list[Path]]:
    """The one file, and the files that it was made from."""
    source = decode_source(file.read_bytes())
    script = NEW_SCRIPT_BLOCK.format(json.dumps(dependencies_of(file, source)))
    source = SCRIPT_BLOCK.sub("", source)
    tree = ast.parse(source)
    # A docstring and __future__ imports work only at the top of a file.
    opening = tree.body[:1] if ast.get_docstring(tree) is not None else []
    opening += [node for node in tree.body if imported_modules(node) == ["__future__"]]
    top = "".join(f"{ast.get_source_segment(source, node)}\n" for node in opening)
    source = edited(source, [replacing(node, "") for node in opening])

    modules = library_for(source, {})
    parts = {title: unlinked(text, {}) for title, (_, text) in modules.items()}
    parts = {title: text for title, text in parts.items() if len(ast.parse(text).body) > 1}
    renames = new_names("\n".join(parts.values()), unlinked(source, {}))
    parts = {title: renamed(text, renames) for title, text in parts.items()}
    parts[f"the agent: {name}"] = unlinked(source, renames)
    facts = {"name": name, "version": VERSION, "script": script, "opening": top}
    return joined(parts, facts).encode(), [file, *(path for path, _ in modules.values())]


def joined(parts: Mapping[str, str], facts: Mapping[str, str]) -> str:
    sections = {title: f"\n\n# {f' {title} ':=^98}\n\n{text}\n" for title, text in parts.items()}
    line = HEADER.format(contents="\n" * (len(parts) - 1), **facts).count("\n") + 3
    contents = []
    for title, section in sections.items():
        contents.append(f"#   line {line:>5}  {title}")
        line += section.count("\n")
    contents.insert(0, contents.pop())  # The agent is what a reader has come for.
    return HEADER.format(contents="\n".join(contents), **facts) + "".join(sections.values())


# ---- Editing source, with its comments left as they are ------------------------------------------


class Edit(NamedTuple):
    start: tuple[int, int]  # A line, and a column in bytes, as ast counts them.
    end: tuple[int, int]
    text: str


def replacing(node: ast.stmt | ast.expr | ast.alias, text: str) -> Edit:
    end = node.end_lineno or 0, node.end_col_offset or 0
    return Edit((node.lineno, node.col_offset), end, text)


def edited(source: str, edits: Iterable[Edit]) -> str:
    lines = source.encode().split(b"\n")
    for (first, start), (last, end), text in sorted(edits, reverse=True):
        before, after = lines[first - 1][:start], lines[last - 1][end:]
        keep_line = text or before or after.lstrip().startswith(b";")
        lines[first - 1 : last] = [before + (text or "pass").encode() + after] if keep_line else []
    return b"\n".join(lines).decode().strip("\n")


# ---- Which modules, and without their imports of one another -------------------------------------


def imported_modules(node: ast.AST) -> list[str]:
    if isinstance(node, ast.ImportFrom):
        return ["." * node.level + (node.module or "")]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def library_imports(source: str) -> Iterator[ast.ImportFrom]:
    for node in ast.walk(ast.parse(source)):
        for module in imported_modules(node):
            if module.partition(".")[0] in OURS:
                if not isinstance(node, ast.ImportFrom):
                    raise CommandError(f"To vendor it, write `from {module} import ...` instead.")
                yield node


def library_for(source: str, found: dict[str, tuple[Path, str]]) -> dict[str, tuple[Path, str]]:
    """The modules that a source needs, each after those that it needs itself."""
    for node in library_imports(source):
        module = node.module or ""
        title = module.replace(".", "/") + ".py"
        if title not in found and (spec := find_spec(module)) and spec.origin:
            text = without_module_business(decode_source(Path(spec.origin).read_bytes()))
            library_for(text, found)[title] = Path(spec.origin), text
    return found


def without_module_business(source: str) -> str:
    """Less what makes sense only in a module of its own, the call of this bundler included."""
    own = "__all__", "if __name__", "if __package__"
    nodes = [n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Assign | ast.If)]
    lines = source.split("\n")
    dropped = [node for node in nodes if lines[node.lineno - 1].lstrip().startswith(own)]
    return edited(source, [replacing(n, "")._replace(start=(n.lineno, 0)) for n in dropped])


def unlinked(source: str, renames: Mapping[str, str]) -> str:
    """With each import from the library gone, or an assignment if the name must change."""
    edits = []
    for node in library_imports(source):
        pairs = [(a.asname or a.name, renames.get(a.name, a.name)) for a in node.names]
        edits.append(replacing(node, "; ".join(f"{a} = {b}" for a, b in pairs if a != b)))
    return edited(source, edits)


def dependencies_of(file: Path, source: str) -> list[str]:
    """The SDK, and what the agent's own PEP 723 header asks for."""
    block = SCRIPT_BLOCK.search(source)
    try:
        listed = tomllib.loads(re.sub("(?m)^# ?", "", block[1])) if block else {}
    except ValueError as error:
        raise CommandError(f"The `# /// script` header of {file.name}: {error}.") from None
    modules = {name for node in ast.walk(ast.parse(source)) for name in imported_modules(node)}
    packages = {module.partition(".")[0] for module in modules}
    for package in sorted(packages - sys.stdlib_module_names - {*OURS, "mcp"}):
        if file.with_name(f"{package}.py").exists() or (file.parent / package).is_dir():
            raise CommandError(f"{file.name} imports your '{package}'. Move that code into it.")
        if not block:
            warn(f"{file.name} imports '{package}'. For uv, name it in a `# /// script` header.")
    ours = r"(mcp|coffee[-_]agents)(?![\w.-])"
    return [SDK_REQUIREMENT, *(d for d in listed.get("dependencies", []) if not re.match(ours, d))]


# ---- Giving way to the agent's names -------------------------------------------------------------


def global_names(source: str) -> tuple[dict[str, str], set[str]]:
    """The global names that a source binds, each with what it imports, and those that it reads."""
    tables, bound, read = [symtable(source, "vendored", "exec")], {}, set()
    for table in tables:
        tables += table.get_children()
        for symbol in table.get_symbols():
            if table is tables[0] or symbol.is_global():
                read.add(symbol.get_name())
                if symbol.is_assigned():
                    bound[symbol.get_name()] = ""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                if alias.name == "*" and (star := sys.modules.get(module[:-1])):
                    bound |= {name: module + name for name in vars(star) if name[0] != "_"}
                package = alias.name.partition(".")[0]
                name = alias.asname or package
                if name in tables[0].get_identifiers() and tables[0].lookup(name).is_imported():
                    bound.setdefault(name, module + (alias.name if alias.asname else package))
    return bound, read


def new_names(library: str, agent: str) -> dict[str, str]:
    """A new name for each of the library's, or of its built-ins, that the agent would replace."""
    (theirs, needed), (own, _) = global_names(library), global_names(agent)
    in_use, renames = set(re.findall(r"\w+", library + agent)), {}
    for name in sorted(own.keys() & (theirs.keys() | (needed & vars(builtins).keys()))):
        if not (own[name] and own[name] == theirs.get(name)) and not name.startswith("__"):
            renames[name] = name + "_"
            while renames[name] in in_use:
                renames[name] += "_"
            in_use.add(renames[name])
    return renames


def local_names(function: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> set[str]:
    """What a function binds other than by assignment. Its variables can be renamed harmlessly."""
    names = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    for node in ast.walk(function):
        if isinstance(node, ast.alias):
            names.add(node.asname or node.name)
        elif node is not function and isinstance(name := getattr(node, "name", None), str):
            names.add(name)
    return names


def name_edits(node: ast.AST, renames: Mapping[str, str]) -> Iterator[Edit]:
    if isinstance(node, ast.Name) and node.id in renames:
        new = renames[node.id]  # Under another name, `super` needs __class__ to be mentioned.
        yield replacing(node, f"(__class__ and {new})" if node.id == "super" else new)
    inside, body = renames, list[ast.AST]()
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        shadowed = local_names(node)
        inside = {old: new for old, new in renames.items() if old not in shadowed}
        body += node.body if isinstance(node.body, list) else [node.body]
    for child in ast.iter_child_nodes(node):
        if isinstance(node, ast.ClassDef) and isinstance(child, ast.AnnAssign):
            for part in filter(None, [child.annotation, child.value]):  # Not the field's own name.
                yield from name_edits(part, renames)
        else:
            yield from name_edits(child, inside if child in body else renames)


def renamed(source: str, renames: Mapping[str, str]) -> str:
    if not renames:
        return source
    tree = ast.parse(source)
    edits = list(name_edits(tree, renames))
    for node in tree.body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            aliases = [alias for alias in node.names if alias.name in renames]
            edits += [replacing(a, f"{a.name} as {renames[a.name]}") for a in aliases]
        elif isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name in renames:
            column = len("class " if isinstance(node, ast.ClassDef) else "def ")
            end = node.lineno, column + len(node.name)
            edits.append(Edit((node.lineno, column), end, renames[node.name]))
    text = edited(source, edits)
    used = [old for old, new in renames.items() if old in vars(builtins) and new in text]
    return "".join(f"from builtins import {old} as {renames[old]}\n" for old in used) + text
