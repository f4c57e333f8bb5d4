"""Stands in for packages that need a device."""

from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock


class MockImporter(MetaPathFinder, Loader):
    def __init__(self, packages):
        self.prefixes = tuple(f"{package}." for package in packages)

    def find_spec(self, name, _path, _target=None):
        is_mocked = f"{name}.".startswith(self.prefixes)
        return ModuleSpec(name, self, is_package=True) if is_mocked else None

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec)

    def exec_module(self, _module):
        pass
