"""The compiler core: one training step, run eagerly or compiled. It is internal."""

from ipukeras.compiler_core.errors import CompileError
from ipukeras.compiler_core.local import LocalRunner
from ipukeras.compiler_core.objective import Objective, Report, Result
from ipukeras.compiler_core.plan import Plan
from ipukeras.compiler_core.rules import Rule
from ipukeras.compiler_core.runner import Runner
from ipukeras.compiler_core.scaling import LossScale

__all__ = [
    "CompileError",
    "LocalRunner",
    "LossScale",
    "Objective",
    "Plan",
    "Report",
    "Result",
    "Rule",
    "Runner",
]
