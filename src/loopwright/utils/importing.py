"""Imports the object that a reference such as `tools.risk:score` names.

Many projects have a package called `tools`, and one process may load several. So `sys.path` is left alone: a module
that `import` would not find in the project is loaded under a name private to that project, and so is whatever it
imports from there.

That needs an `__import__` override, which only those modules see. An import statement looks in `sys.modules` by its
absolute name before it asks any finder, so importlib's hooks cannot give two projects different `tools` packages.
Swapping `sys.modules` entries during loading would miss the imports inside functions, which run later.
"""

import builtins
import importlib
import sys
import traceback
from collections.abc import Sequence
from functools import cache
from hashlib import sha256
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from loopwright.core.errors import ConfigError, suggest_name


def import_object(reference: str, root: Path) -> Any:
    """The object that `module:name` refers to, in the project at `root` or else in an installed package."""
    path, _, attribute = (part.strip() for part in reference.partition(":"))
    if "/" in path or path.endswith(".py"):  # As langgraph.json spells it.
        path = path.removeprefix("./").removesuffix(".py").replace("/", ".")
    if not attribute or not all(path.split(".")):
        raise ConfigError(f'"{reference}" must name a module and something in it, like "tools.risk:score".')
    target = _get_project(root.resolve()).import_module(path)
    for name in attribute.split("."):
        if not hasattr(target, name):
            hint = suggest_name(name, (known for known in dir(target) if not known.startswith("_")))
            raise ConfigError(f'"{path}" has no "{attribute}".{hint}')
        target = getattr(target, name)
    return target


class _Project:
    """The modules under one root, and the finder for those of them that have private names."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.prefix = f"_project_{sha256(bytes(root)).hexdigest()[:8]}."
        # Import statements inside functions run on every call, and must not search the disk each time.
        self._needs_private_name = cache(self._is_project_only)
        self._builtins = vars(builtins) | {"__import__": self._import_name}
        package = ModuleSpec(self.prefix[:-1], None, is_package=True)
        package.submodule_search_locations = [str(root)]
        sys.modules[package.name] = module_from_spec(package)
        sys.meta_path.insert(0, self)

    def import_module(self, name: str) -> Any:
        importlib.invalidate_caches()
        try:
            return importlib.import_module(self.prefix + name if self._is_project_only(name) else name)
        except (Exception, SystemExit) as error:
            raise ConfigError(self._describe_import_error(name, error).replace(self.prefix, "")) from error

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(self.prefix) else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _ProjectLoader(name, spec.loader.path, self._builtins)
        return spec

    def _import_name(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        top = name.partition(".")[0]
        if level or top in sys.stdlib_module_names or not self._needs_private_name(name):
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(self.prefix + name, globals, locals, fromlist)
        return module if fromlist else sys.modules[self.prefix + top]

    def _is_project_only(self, name: str) -> bool:
        """Whether the project has this module, and a plain `import` would find none or another."""
        top = name.partition(".")[0]
        project_spec = PathFinder.find_spec(top, [str(self.root)])
        if project_spec is None:
            return False
        global_spec = getattr(sys.modules[top], "__spec__", None) if top in sys.modules else find_spec(top)
        if global_spec is None:
            return True
        if project_spec.origin:
            return not global_spec.origin or Path(global_spec.origin).resolve() != Path(project_spec.origin).resolve()
        search_paths = [Path(directory).resolve() for directory in global_spec.submodule_search_locations or ()]
        if search_paths[:1] == [self.root / top]:
            return False
        # A directory with no __init__.py may be data that only shares its name with an installed package.
        module = self.root.joinpath(*name.split("."))
        return module.with_suffix(".py").is_file() or any(module.glob("*.py"))

    def _describe_import_error(self, name: str, error: BaseException) -> str:
        missing = (error.name or "").removeprefix(self.prefix) if isinstance(error, ModuleNotFoundError) else ""
        if missing and f"{name}.".startswith(f"{missing}."):
            *parents, last = missing.split(".")
            hint = suggest_name(last, (entry.stem for entry in self.root.joinpath(*parents).glob("*")))
            return f'There is no module "{missing}" in {self.root}, nor is one installed.{hint}'
        locations = [
            f" at {frame.filename}:{frame.lineno}"
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.filename.startswith(str(self.root)) and frame.filename != __file__
            if "site-packages" not in frame.filename
        ]
        location = locations[-1] if locations else ""
        return f'Importing "{name}" failed{location}: {type(error).__name__}: {error}'


class _ProjectLoader(SourceFileLoader):
    """Gives a module its project's `__import__`."""

    def __init__(self, name: str, path: str, project_builtins: dict[str, Any]) -> None:
        super().__init__(name, path)
        self._builtins = project_builtins

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._builtins
        super().exec_module(module)


_get_project = cache(_Project)
