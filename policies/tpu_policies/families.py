"""The built-in rules. A family is the rules of one module, in the order of their definition."""

from tpu_policies import fleet, reservation, spot, topology
from tpu_policies.rule import Rule
from tpu_pools.errors import SpecError
from tpu_pools.spec.values import show, suggest

FAMILIES: dict[str, tuple[Rule, ...]] = {
    module.__name__.rpartition(".")[2]: tuple(
        value for value in vars(module).values() if isinstance(value, Rule)
    )
    for module in (reservation, spot, topology, fleet)
}


def select(*chosen: str | Rule) -> dict[str, Rule]:
    """The rules of the named families and the given rules, by name. With none, every family's."""
    rules: dict[str, Rule] = {}
    for choice in chosen or FAMILIES:
        if isinstance(choice, str) and choice not in FAMILIES:
            raise SpecError.at("", f"{show(choice)} is not a family; {suggest(choice, FAMILIES)}")
        for rule in FAMILIES[choice] if isinstance(choice, str) else [choice]:
            if rules.setdefault(rule.name, rule) is not rule:
                raise SpecError.at("", f"two rules are named {rule.name}; rename one")
    return rules
