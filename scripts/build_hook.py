"""Compiles the contracts into every wheel and editable install, so that users need no compiler."""

import runpy
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompileContracts(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # hatch loads this file by its path, so its neighbours cannot be imported.
        script = runpy.run_path(str(Path(self.root, "scripts", "compile_contracts.py")))
        script["write_artifacts"]()
