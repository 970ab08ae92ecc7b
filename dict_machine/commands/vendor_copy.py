"""What a vendored copy holds, and when it may replace a file.

A copy is plain source: a header, the imports, and then one section for each module. There are two
forms. One ends with an agent, and has only the modules that the agent needs. The other is the whole
library, and answers to the name of each module that it was made from.
"""

import ast
import hashlib
import json
import re
import shlex
import sys
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from importlib.util import decode_source
from pathlib import Path

from dict_machine.commands.launch import SDK_REQUIREMENT
from dict_machine.commands.vendor_edits import (
    Import,
    apply_edits,
    drop_statements,
    import_lines,
    imported_modules,
    list_imports,
    new_names,
    node_edit,
    opening_imports,
    rename_globals,
)
from dict_machine.commands.viewer import write_atomically
from dict_machine.serving.describe import VERSION, Agent
from ledger import CommandError, Options, warn

ROOT = Path(__file__).parents[2]
FILES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for file in [ROOT / "ledger.py", *sorted(ROOT.glob("dict_machine/**/*.py"))]
}

OTHER_MODULES = "coffee_agent", "triage_agent", "need_coffee"  # Ours, but no part of the library.


def write_copy(agent: Agent, options: Options) -> None:
    if options.library:
        subject, text = "the library", library_copy()
    else:
        subject, text = agent.machine.name, agent_copy(agent.machine.name, agent.file)
    data = add_seal(text, subject)
    if options.output is None:
        sys.stdout.buffer.write(data)
        return
    check_target(options.output, agent.file)
    if options.output.exists() and not options.force:
        check_unedited(options.output, subject)
    write_atomically(options.output.resolve(), [data])


# ---- The two forms -------------------------------------------------------------------------------

AGENT_HEADER = """\
# {name} in one file: an MCP server that enforces a workflow. It needs only the mcp package.
# The agent stands last, after the coffee-agents {version} library (licence: Apache-2.0).
#
# To update this file, install a newer coffee-agents and run the agent that it was made from:
#   python {file} vendor -o THIS_FILE
# If you have edited this file, write to another name, and carry your edits over.
"""
AGENT_START = """\
import sys

if __name__ == "__main__":  # Search this folder last, in case this file has a module's name.
    sys.path.append(sys.path.pop(0))
"""
LIBRARY_HEADER = """\
# The coffee-agents {version} library in one file (licence: Apache-2.0). Keep it beside your agent,
# under the name dict_machine.py. It needs Python 3.11 or later, and the package {sdk}.
#
# To update this file, install a newer coffee-agents and run this in the file's folder:
#   coffee-agent vendor --library -o dict_machine.py
# If you have edited this file, write to another name, and carry your edits over.
"""
LIBRARY_END = """\
import sys
from importlib.util import find_spec
from pathlib import Path

__all__ = [
{names}]

# Once this file is imported, it stands in for each module that it was made from. So an agent may
# go on to import from dict_machine.tables or from ledger.
{packages} = sys.modules[__name__]
for _module in [
{modules}]:
    sys.modules[__name__ + _module] = sys.modules[__name__]

# A project that has a different module called ledger keeps it.
_ledger_file = getattr(find_spec("ledger"), "origin", None)
if _ledger_file is None or b"Part of coffee-agents" in Path(_ledger_file).read_bytes():
    sys.modules["ledger"] = sys.modules[__name__]

if __name__ == "__main__":  # python -m dict_machine wrap
    sys.exit(wrap_main())"""


def agent_copy(name: str, file: Path) -> str:
    # 1. Take off the agent's source what works only at the top of a file.
    source = decode_source(file.read_bytes())
    check_imports(file, source)
    script = script_block(file, source)
    shebang = "".join(re.findall(r"\A#!.*\n", source))
    source = SCRIPT_BLOCK.sub("", source.removeprefix(shebang))
    docstring, source = split_docstring(source)

    # 2. Put the library's modules before it, with new names where they clash with the agent's.
    parts = module_sections(modules_in_load_order(needed_modules(source)))
    renames = new_names("\n".join(parts.values()), drop_library_imports(source, {}))
    parts = {title: rename_globals(text, renames) for title, text in parts.items()}
    imports, parts = hoist_imports(parts)
    opening = [node for node in opening_imports(source) if not from_library(node)]
    parts[f"the agent: {name}"] = drop_library_imports(drop_statements(source, opening), renames)
    imports += list_imports(opening)

    # 3. Write the top again, with the imports of all the parts.
    future = [found for found in imports if found.module == "__future__"]
    others = [found for found in imports if found not in [*future, Import("", "sys", None)]]
    header = shebang + AGENT_HEADER.format(name=name, version=VERSION, file=shlex.quote(file.name))
    top = [script, docstring, import_lines(future), AGENT_START, import_lines(others)]
    return join_sections(header, top, parts)


def library_copy() -> str:
    public = [module for module in FILES if public_names(module)]
    modules = modules_in_load_order([*public, "dict_machine.wrap.new_file"])
    names = sorted({name for module in public for name in public_names(module)})
    inner = [module.removeprefix("dict_machine") for module in sorted(modules) if "." in module]
    packages = sorted({module.split(".")[1] for module in public if "." in module})
    parts = module_sections(modules)
    parts["what an agent can import"] = LIBRARY_END.format(
        names=list_lines(names), packages=" = ".join(packages), modules=list_lines(inner)
    )
    imports, parts = hoist_imports(parts)
    docstring, _ = split_docstring(module_source("dict_machine"))
    header = LIBRARY_HEADER.format(version=VERSION, sdk=SDK_REQUIREMENT)
    return join_sections(header, [docstring, import_lines(imports)], parts)


def list_lines(items: Iterable[str]) -> str:
    return "".join(f'    "{item}",\n' for item in items)


def split_docstring(source: str) -> tuple[str, str]:
    """The docstring, which works only at the top of a file, and the rest."""
    tree = ast.parse(source)
    if ast.get_docstring(tree) is None:
        return "", source
    docstring = tree.body[0]
    return f"{ast.get_source_segment(source, docstring)}\n", drop_statements(source, [docstring])


def hoist_imports(parts: Mapping[str, str]) -> tuple[list[Import], dict[str, str]]:
    """The imports, and the parts without them. One inside a function is lazy, and stays there."""
    imports, rest = [], {}
    for title, text in parts.items():
        nodes = [node for node in ast.parse(text).body if imported_modules(node)]
        imports += list_imports(nodes)
        rest[title] = drop_statements(text, nodes)
    return imports, rest


def join_sections(header: str, top: Iterable[str], parts: Mapping[str, str]) -> str:
    """The header, a line for the seal, the contents, the top of the code and the sections."""
    before = f"{header}#\n{UNSEALED}\n#\n"
    after = "".join(f"\n{block}" for block in top if block)
    contents = []
    for title, text in parts.items():
        line = before.count("\n") + len(parts) + after.count("\n") + 3
        contents.append(f"#   line {line:>5}  {title}\n")
        after += f"\n\n# {f' {title} ':=^98}\n\n{text}\n"
    contents.insert(0, contents.pop())  # The last part is what a reader has come for.
    return before + "".join(contents) + after


# ---- Which modules, and without their imports of one another -------------------------------------


@cache
def module_source(module: str) -> str:
    return decode_source(FILES[module].read_bytes())


@cache
def module_code(module: str) -> str:
    """Its source, less what makes sense only in a module of its own."""
    source = module_source(module)
    own = "__all__", "if __name__", "if __package__", "if TYPE_CHECKING"
    nodes = [n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Assign | ast.If)]
    lines = source.split("\n")
    dropped = [node for node in nodes if lines[node.lineno - 1].lstrip().startswith(own)]
    return apply_edits(source, [node_edit(n, "")._replace(start=(n.lineno, 0)) for n in dropped])


def public_names(module: str) -> list[str]:
    for node in ast.parse(module_source(module)).body:
        match node:
            case ast.Assign(targets=[ast.Name(id="__all__")]):
                return list(ast.literal_eval(node.value))
    return []


def from_library(node: ast.AST) -> bool:
    return any(module in FILES for module in imported_modules(node))


@cache
def library_imports(source: str) -> list[ast.ImportFrom]:
    nodes = ast.walk(ast.parse(source))
    return [node for node in nodes if isinstance(node, ast.ImportFrom) and from_library(node)]


def find_definition(module: str, name: str) -> tuple[str, str]:
    """The module that defines a name, and what it is called there. Others only pass it on."""
    for found in list_imports(library_imports(module_code(module))):
        if found.bound == name:
            return find_definition(found.module, found.name)
    if f"{module}.{name}" in FILES:
        raise CommandError(f"To vendor it, write `from {module}.{name} import ...` instead.")
    return module, name


def needed_modules(source: str, to_load: bool = False) -> list[str]:
    """The modules that define what a source imports. To load, it needs none of the lazy ones."""
    nodes = [node for node in library_imports(source) if not (to_load and node.col_offset)]
    return [find_definition(found.module, found.name)[0] for found in list_imports(nodes)]


def modules_in_load_order(wanted: Iterable[str]) -> list[str]:
    """These modules and all that they need, each after those that it needs in order to load."""
    ordered: list[str] = []

    def add(module: str) -> None:
        if module not in ordered:
            for needed in needed_modules(module_code(module), to_load=True):
                add(needed)
            ordered.append(module)

    for module in wanted:
        add(module)
    for module in ordered:  # What a function imports may come later, so the list grows.
        for needed in needed_modules(module_code(module)):
            add(needed)
    return ordered


def drop_library_imports(source: str, renames: Mapping[str, str]) -> str:
    """With each import from the library gone, or an assignment if the name must change."""
    edits = []
    for node in library_imports(source):
        assignments = []
        for found in list_imports([node]):
            _, name = find_definition(found.module, found.name)
            name = renames.get(name, name)
            if name != found.bound:
                assignments.append(f"{found.bound} = {name}")
        edits.append(node_edit(node, "; ".join(assignments)))
    return apply_edits(source, edits)


def module_sections(modules: Iterable[str]) -> dict[str, str]:
    """The code of each module by its file's name, unless only a docstring is left of it."""
    titles = {module: FILES[module].relative_to(ROOT).as_posix() for module in modules}
    parts = {title: drop_library_imports(module_code(m), {}) for m, title in titles.items()}
    return {title: text for title, text in parts.items() if split_docstring(text)[1]}


# ---- What the agent needs from elsewhere ---------------------------------------------------------

SCRIPT_BLOCK = re.compile(r"(?m)^# /// script\n((?:#(?: .*)?\n)+?)# ///\n")
# The copy has the library in it, and names the versions of the SDK that it needs.
SUPPLIED = re.compile(r"(?i)mcp$|coffee[-_.]agents(?![\w.-])")


def check_imports(file: Path, source: str) -> None:
    packages = set()
    for node in ast.walk(ast.parse(source)):
        for module in imported_modules(node):
            if module in FILES and isinstance(node, ast.Import):
                raise CommandError(f"To vendor it, write `from {module} import ...` instead.")
            packages.add(module.partition(".")[0])
    for package in sorted(packages - sys.stdlib_module_names - {*FILES, "mcp"}):
        if package in OTHER_MODULES:
            raise CommandError(
                f"{file.name} imports '{package}', which a copy does not carry. Copy {package}.py,"
                " make your changes in that copy, and vendor it."
            )
        if file.with_name(f"{package}.py").exists() or (file.parent / package).is_dir():
            raise CommandError(
                f"{file.name} imports your '{package}'. Move that code into it, or use --library."
            )
        if not SCRIPT_BLOCK.search(source):
            warn(f"{file.name} imports '{package}'. For uv, name it in a `# /// script` header.")


def script_block(file: Path, source: str) -> str:
    """The agent's own PEP 723 header, if it has one, with the SDK in place of coffee-agents."""
    toml = re.sub("(?m)^# ?", "", "".join(SCRIPT_BLOCK.findall(source)))
    try:
        settings = tomllib.loads(toml)
    except ValueError as error:
        raise CommandError(f"The `# /// script` header of {file.name}: {error}.") from None
    listed = settings.get("dependencies", [])
    if not (isinstance(listed, list) and all(isinstance(item, str) for item in listed)):
        raise CommandError(f"The `dependencies` of {file.name} must be a list of strings.")
    needed = [SDK_REQUIREMENT, *(item for item in listed if not SUPPLIED.match(item))]
    python = settings.get("requires-python", ">=3.11")
    lines = [
        f"requires-python = {json.dumps(python)}",
        f"dependencies = {json.dumps(list(dict.fromkeys(needed)), ensure_ascii=False)}",
        *other_settings(toml),
    ]
    return "".join(f"# {line}".rstrip() + "\n" for line in ["/// script", *lines, "///"])


def other_settings(toml: str) -> Iterator[str]:
    """The lines as they were written, less those of `requires-python` and `dependencies`."""
    statement, in_table = list[str](), False
    for line in toml.splitlines():
        statement.append(line)
        try:
            keys = tomllib.loads("\n".join(statement)).keys()
        except ValueError:
            continue  # The value goes on in the next line.
        in_table = in_table or statement[0].lstrip().startswith("[")
        if in_table or not keys & {"requires-python", "dependencies"}:
            yield from statement
        statement = []


# ---- Replacing only an unedited copy -------------------------------------------------------------

UNSEALED = "# Checksum"
SEAL = re.compile(rb"(?m)^# Checksum of (.*), by which `vendor` notices an edit: ([0-9a-f]{32})$")


def checksum(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest()[:32].encode()


def add_seal(text: str, subject: str) -> bytes:
    digits = checksum(text.encode()).decode()
    seal = f"{UNSEALED} of {subject}, by which `vendor` notices an edit: {digits}"
    return text.replace(UNSEALED, seal, 1).encode()


def check_target(target: Path, agent_file: Path) -> None:
    """Refuse what not even --force may replace."""
    if not target.parent.is_dir():
        raise CommandError(f"There is no folder {target.parent}.")
    if target.exists() and not target.is_file():
        raise CommandError(f"{target} is not a regular file. Name another file.")
    if target.exists() and any(map(target.samefile, [agent_file, *FILES.values()])):
        raise CommandError(f"{target} is one of the sources. Name another file.")


def check_unedited(target: Path, subject: str) -> None:
    data = target.read_bytes().replace(b"\r\n", b"\n")  # Git may have changed the line ends.
    seal = SEAL.search(data)
    if not seal:
        trouble = "has no checksum from `vendor`, so it may hold your own work"
    elif seal[2] != checksum(SEAL.sub(UNSEALED.encode(), data, count=1)):
        trouble = "has been edited since `vendor` wrote it"
    elif seal[1] != subject.encode():
        trouble = f"is a copy of {seal[1].decode(errors='replace')}, not of {subject}"
    else:
        return
    raise CommandError(f"{target} {trouble}. Name another file, or add --force to replace it.")
