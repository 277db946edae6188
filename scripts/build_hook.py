"""Adds what src/ lacks: the templates, and compiled contracts, so that users need no compiler."""

import runpy
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompleteThePackage(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # hatch loads this file by its path, so its neighbours cannot be imported.
        script = runpy.run_path(str(Path(self.root, "scripts", "compile_contracts.py")))
        script["write_artifacts"]()
        if version != "editable":
            for template in Path(self.root, "examples").glob("*.yaml"):
                build_data["force_include"][str(template)] = f"piecework/examples/{template.name}"
