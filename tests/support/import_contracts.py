"""An import-linter contract that lists what is allowed. Its own types can only list what is not."""

import sys

from importlinter import Contract, ContractCheck, fields, output


class StandardLibraryOnly(Contract):
    modules = fields.ListField(subfield=fields.StringField())
    exempt = fields.ListField(subfield=fields.StringField())

    def check(self, graph, verbose):
        def within(names):
            return {module for name in names for module in graph.find_descendants(f"handrail.{name}")}

        breaches = [
            f"{importer} -> {imported}"
            for importer in sorted(within(self.modules) - within(self.exempt))
            for imported in sorted(graph.find_modules_directly_imported_by(importer))
            if imported.partition(".")[0] not in ("handrail", *sys.stdlib_module_names)
        ]
        return ContractCheck(kept=not breaches, metadata={"breaches": breaches})

    def render_broken_contract(self, check):
        for breach in check.metadata["breaches"]:
            output.print_error(breach)
