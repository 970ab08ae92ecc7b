"""Edit Python source so that several modules can share one file, and keep their comments.

The joined modules share one namespace. Where the agent has a name that the library uses too, the
library's gets an underscore, so that no name is reserved.
"""

import ast
import builtins
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from symtable import symtable
from typing import NamedTuple


class Edit(NamedTuple):
    start: tuple[int, int]  # A line, and a column in bytes, as ast counts them.
    end: tuple[int, int]
    text: str


def node_edit(node: ast.stmt | ast.expr | ast.alias, text: str) -> Edit:
    end = node.end_lineno or 0, node.end_col_offset or 0
    return Edit((node.lineno, node.col_offset), end, text)


def apply_edits(source: str, edits: Iterable[Edit]) -> str:
    lines = source.encode().split(b"\n")
    for (first, start), (last, end), text in sorted(edits, reverse=True):
        before, after = lines[first - 1][:start], lines[last - 1][end:]
        if text or before or after.lstrip().startswith(b";"):
            lines[first - 1 : last] = [before + (text or "pass").encode() + after]
            continue
        if lines[last : last + 1] == [b""]:  # Keep only one of the two gaps around it.
            while first > 1 and not lines[first - 2]:
                first -= 1
        del lines[first - 1 : last]
    return b"\n".join(lines).decode().strip("\n")


def drop_statements(source: str, statements: Iterable[ast.stmt]) -> str:
    return apply_edits(source, [node_edit(statement, "") for statement in statements])


# ---- Each import once, on top --------------------------------------------------------------------


class Import(NamedTuple):
    module: str  # Empty for a plain `import name`.
    name: str
    alias: str | None

    @property
    def bound(self) -> str:
        return self.alias or self.name

    def __str__(self) -> str:
        return f"{self.name} as {self.alias}" if self.alias else self.name


def imported_modules(node: ast.AST) -> list[str]:
    if isinstance(node, ast.ImportFrom):
        return ["." * node.level + (node.module or "")]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def list_imports(statements: Iterable[ast.stmt]) -> list[Import]:
    found = []
    for node in statements:
        if isinstance(node, ast.Import):
            found += [Import("", alias.name, alias.asname) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            [module] = imported_modules(node)
            found += [Import(module, alias.name, alias.asname) for alias in node.names]
    return found


def opening_imports(source: str) -> Iterator[ast.stmt]:
    """The imports that can move without a change of meaning.

    They end at the first other statement, which may prepare for an import, and at the first import
    that could replace the name of an earlier one.
    """
    meanings: dict[str, Import] = {}
    for node in ast.parse(source).body:
        if not imported_modules(node):
            return
        for found in list_imports([node]):
            if found.name == "*" or meanings.setdefault(found.bound, found) != found:
                return
        yield node


def import_lines(imports: Iterable[Import]) -> str:
    """The standard library's imports, sorted, and then the others in the order that they came."""
    statements: dict[str, list[Import]] = {}
    for found in dict.fromkeys(imports):
        start = f"from {found.module} import" if found.module else f"import {found}"
        statements.setdefault(start, []).append(found)
    standard, others = [], []
    for start, group in statements.items():
        module = group[0].module or group[0].name
        if module.partition(".")[0] in sys.stdlib_module_names:
            place = module != "__future__", bool(group[0].module), module
            standard.append((place, import_statement(start, group)))
        else:
            others.append(import_statement(start, group))
    blocks = "".join(text for _, text in sorted(standard)), "".join(others)
    return "\n".join(filter(None, blocks))


def import_statement(start: str, group: list[Import]) -> str:
    if not group[0].module:
        return f"{start}\n"
    names = sorted(map(str, group), key=lambda name: (not name.isupper(), name))
    line = f"{start} {', '.join(names)}"
    if len(line) <= 100:
        return f"{line}\n"
    return f"{start} (\n" + "".join(f"    {name},\n" for name in names) + ")\n"


# ---- Giving way to the agent's names -------------------------------------------------------------


Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
KEYWORDS = {ast.FunctionDef: "def ", ast.AsyncFunctionDef: "async def ", ast.ClassDef: "class "}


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
        yield node_edit(node, f"(__class__ and {new})" if node.id == "super" else new)
    if isinstance(node, ast.Global):
        yield node_edit(node, "global " + ", ".join(renames.get(n, n) for n in node.names))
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


def rename_globals(source: str, renames: Mapping[str, str]) -> str:
    if not renames:
        return source
    tree = ast.parse(source)
    edits = list(name_edits(tree, renames))
    for node in tree.body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            aliases = [alias for alias in node.names if alias.name in renames]
            edits += [node_edit(a, f"{a.name} as {renames[a.name]}") for a in aliases]
        elif isinstance(node, Definition) and node.name in renames:
            column = len(KEYWORDS[type(node)])
            end = node.lineno, column + len(node.name)
            edits.append(Edit((node.lineno, column), end, renames[node.name]))
    text = apply_edits(source, edits)
    used = [old for old, new in renames.items() if old in vars(builtins) and new in text]
    return "".join(f"from builtins import {old} as {renames[old]}\n" for old in used) + text
