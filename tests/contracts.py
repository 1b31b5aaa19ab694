"""A contract for import-linter."""

from importlinter import Contract, ContractCheck, output


class PrivateModules(Contract):
    """A module whose name begins with an underscore is imported only from inside its package."""

    def check(self, graph, verbose):
        breaches = [
            f"{importer} imports {module}"
            for module in sorted(graph.modules)
            for package, _, name in [module.rpartition(".")]
            if name.startswith("_")
            for importer in graph.find_modules_that_directly_import(module)
            if not f"{importer}.".startswith(f"{package}.")
        ]
        return ContractCheck(kept=not breaches, metadata={"breaches": breaches})

    def render_broken_contract(self, check):
        for breach in check.metadata["breaches"]:
            output.print_error(breach)
