"""What the rules on hazards know besides: when each part of the code runs, and what requests share."""

import ast
from collections.abc import Collection
from functools import cached_property

from handrail.check.analysis import CodeAnalysis, ModelCode
from handrail.check.flow import RequestFlow
from handrail.check.hazards.phases import Phases
from handrail.check.hazards.sharing import SharingAnalysis
from handrail.check.machine import Conditions, Machine


class HazardAnalysis(CodeAnalysis):
    def __init__(self, code: ModelCode, first_uses: Collection[ast.AST] = ()) -> None:
        super().__init__(code, Conditions(Machine(memory_bytes=0)))  # no hazard depends on the machine
        self.phases = Phases(self, first_uses)

    @cached_property
    def flow(self) -> RequestFlow:
        return RequestFlow(self.program, self.entry, self.phases.functions)

    @cached_property
    def sharing(self) -> SharingAnalysis:
        return SharingAnalysis(self, self.phases)
