"""Choose the modules that become FSDP units: gathered, used and freed as one."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from torch import nn

from .errors import UserError


class Candidate(NamedTuple):
    """What a policy judges. `size` counts the parameters that no inner unit has taken."""

    name: str
    module: nn.Module
    size: int


Policy = Callable[[Candidate], bool]


def by_class(*classes: type[nn.Module]) -> Policy:
    return lambda candidate: isinstance(candidate.module, classes)


def by_size(min_params: int) -> Policy:
    return lambda candidate: candidate.size >= min_params


def by_depth(max_depth: int) -> Policy:
    """Depth is the number of parts in a name: `transformer.h.0` is at 3."""
    return lambda candidate: candidate.name.count(".") < max_depth


def by_function(function: Callable[[nn.Module], bool]) -> Policy:
    return lambda candidate: function(candidate.module)


def by_hand(modules: Iterable[nn.Module]) -> Policy:
    chosen = set(modules)
    return lambda candidate: candidate.module in chosen


def all_of(*policies: Policy) -> Policy:
    return lambda candidate: all(policy(candidate) for policy in policies)


def any_of(*policies: Policy) -> Policy:
    return lambda candidate: any(policy(candidate) for policy in policies)


def find_units(model: nn.Module, policy: Policy) -> list[nn.Module]:
    """The modules that `policy` picks, inner ones first, as FSDP needs them.

    Composer's `_fsdp_wrap` on a module overrules the policy. A module that shares a weight
    with one outside it is never picked, so a tied weight falls to a unit around all its uses.
    """
    uses = _count_uses(model)
    units: list[nn.Module] = []
    taken: set[nn.Parameter] = set()
    for name, module in _inner_first(model):
        inside = _count_uses(module)
        size = sum(weight.numel() for weight in inside if weight not in taken)
        # FSDP gathers when a unit is called, and a container such as ModuleList never is.
        called = type(module).forward is not nn.Module.forward
        whole = all(count == uses[weight] for weight, count in inside.items())
        if not (size and called and whole):
            continue
        verdict = getattr(module, "_fsdp_wrap", policy(Candidate(name, module, size)))
        if isinstance(verdict, dict) and verdict:
            raise UserError(f"{name} asks for FSDP settings of its own. Return True or False.")
        if verdict:
            units.append(module)
            taken.update(inside)
    if not units:
        raise UserError(
            "the wrapping policy matches no module that can be a unit. Check the block class, "
            "lower --min-params, raise --max-wrap-depth, or pass --wrap root."
        )
    return units


def select_units(
    model: nn.Module,
    block: type | tuple[type, ...],
    wrap: str = "block",
    min_params: int | None = None,
    max_depth: int | None = None,
) -> list[nn.Module]:
    """The usual choices, by name: each `block`, each module of a `size`, or only the `root`.

    Composer's `fsdp_wrap_fn` on the model stands in for `block`.
    """
    if wrap == "root":
        return []
    if wrap == "size":
        policy = by_size(min_params or 1_000_000)
    elif own_rule := getattr(model, "fsdp_wrap_fn", None):
        policy = by_function(own_rule)
    else:
        policy = by_function(lambda module: isinstance(module, block))
    if max_depth:
        policy = all_of(policy, by_depth(max_depth))
    return find_units(model, policy)


def _inner_first(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        yield from _inner_first(child, f"{prefix}{name}.")
        yield prefix + name, child


def _count_uses(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(weight for _, weight in module.named_parameters(remove_duplicate=False))
