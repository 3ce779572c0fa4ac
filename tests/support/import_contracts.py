"""import-linter contracts that list what is allowed. Its own types can only list what is not."""

import sys

from importlinter import Contract, ContractCheck, fields, output


class _DirectImports(Contract):
    def allows(self, package, imported):
        """May `handrail.<package>` import the module with this full name?"""
        raise NotImplementedError

    def check(self, graph, verbose):
        breaches = [
            f"{importer} -> {imported} (line {detail['line_number']})"
            for importer in sorted(graph.find_descendants("handrail"))
            for imported in sorted(graph.find_modules_directly_imported_by(importer))
            if not self.allows(importer.split(".")[1], imported)
            for detail in graph.get_import_details(importer=importer, imported=imported)
        ]
        return ContractCheck(kept=not breaches, metadata={"breaches": breaches})

    def render_broken_contract(self, check):
        for breach in check.metadata["breaches"]:
            output.print_error(breach)


class ImportTable(_DirectImports):
    """Each row is a package, a colon, and the other packages of ours that it may import."""

    rows = fields.ListField(subfield=fields.StringField())

    def allows(self, package, imported):
        table = {name: others.split() for name, _, others in (row.partition(":") for row in self.rows)}
        root, *path = imported.split(".")
        return package in table and (root != "handrail" or not path or path[0] in (package, *table[package]))


class StandardLibraryOnly(_DirectImports):
    packages = fields.ListField(subfield=fields.StringField())

    def allows(self, package, imported):
        root = imported.partition(".")[0]
        return package not in self.packages or root == "handrail" or root in sys.stdlib_module_names
