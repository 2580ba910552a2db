"""Joins a page's ES modules, or its style sheets, into one file.

A browser spends more time on the console's 100 requests than on running them, and installing must need no Node.js.
The sources are our own, so only the import and export forms that they use are supported.
"""

import re
from pathlib import Path

_IMPORT = re.compile(r"^(import|export) (\{[^}]*\}|\*) from '([^']+)';$", re.MULTILINE)
_EXPORT = re.compile(r"^export (?:\{\};|((?:async )?(?:function\*?|class|const) (\w+)))", re.MULTILINE)
_UNSUPPORTED = re.compile(r"^(?:import|export)\b.*", re.MULTILINE)
_CSS_IMPORT = re.compile(r"^@import '([^']+)';$", re.MULTILINE)


def bundle_modules(entry_path: Path) -> str:
    """Return a module that evaluates `entry_path` and its imports, each once and in its own scope.

    Raises:
        ValueError: for an import cycle, or an unsupported import or export.
    """
    variables: dict[Path, str] = {}
    definitions: list[str] = []

    def define_module(path: Path, importers: tuple[Path, ...]) -> str:
        """Return the variable that holds the module's exports."""
        if path in importers:
            raise ValueError(f"Import cycle: {' -> '.join(module.name for module in (*importers, path))}")
        if path in variables:
            return variables[path]
        exports: list[str] = []

        def replace_import(match: re.Match[str]) -> str:
            keyword, names, specifier = match.groups()
            variable = define_module((path.parent / specifier).resolve(), (*importers, path))
            if keyword == "import":
                return f"const {names} = {variable};"
            exports.extend([f"{name}: {variable}.{name}" for name in re.findall(r"\w+", names)] or [f"...{variable}"])
            return ""

        def replace_export(match: re.Match[str]) -> str:
            exports.extend(filter(None, [match[2]]))
            return match[1] or ""

        body = _EXPORT.sub(replace_export, _IMPORT.sub(replace_import, path.read_text("utf-8")))
        if unsupported := _UNSUPPORTED.search(body):
            raise ValueError(f"{path.name} has an unsupported import or export: {unsupported[0]}")
        variable = variables[path] = f"$module{len(variables)}"
        footer = f"return {{ {', '.join(exports)} }};"
        definitions.append(f"// {path.parent.name}/{path.name}\nconst {variable} = (() => {{\n{body}{footer}\n}})();\n")
        return variable

    define_module(entry_path.resolve(), ())
    return "\n".join(definitions)


def bundle_styles(entry_path: Path) -> str:
    """Return a style sheet with each `@import` replaced by that file's content."""
    return _CSS_IMPORT.sub(lambda match: bundle_styles(entry_path.parent / match[1]), entry_path.read_text("utf-8"))
