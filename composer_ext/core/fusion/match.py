"""Find what can be fused in each kind of block, by what flows between its modules and not by their names."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping
from itertools import permutations
from typing import Any

import torch
from torch import nn

from composer_ext.compat.fusion import children_with_repeats
from composer_ext.core.fusion.dataflow import Dataflow, ModuleCall, is_norm_shaped
from composer_ext.core.fusion.identify import identify_norm, is_activation
from composer_ext.core.fusion.replica import leaving_no_trace, replicate
from composer_ext.core.fusion.settings import holds_tensors, settings_of
from composer_ext.core.fusion.spec import ACTIVATIONS, EXACT_GELUS, FeedForward, Fusion, Match, Norm
from composer_ext.errors import first_line

# Where the comparison at start-up leaves its reason. The planner's replica of the model inherits it.
REJECTED = "fp8_ckpt_unfused_because"
# Where it leaves the match that it has compared, so that the block is not run again to find it.
_MATCHED = "fp8_ckpt_match"
_CPU = torch.device("cpu")


def match_blocks(
    model: nn.Module, blocks: Mapping[str, nn.Module], in_fp8: Collection[str], for_later: bool = False
) -> dict[str, Match]:
    """For blocks whose layers are still nn.Linear. `in_fp8` has the full names of those that will be converted.

    With `for_later` the blocks are matched afresh, and the next call without it uses up what was found.
    """
    by_structure: dict[Hashable, list[tuple[nn.Module, Match]]] = defaultdict(list)
    matches = {}
    places = Counter(child for parent in model.modules() for child in children_with_repeats(parent))
    for name, block in blocks.items():
        usable = {layer.removeprefix(f"{name}.") for layer in in_fp8 if layer.startswith(f"{name}.")}
        earlier = vars(block).pop(_MATCHED, None)
        if reason := vars(block).get(REJECTED):
            matches[name] = Match(reasons=(reason,))
        elif usable:
            match = earlier if earlier and not for_later else _remembered_match(block, by_structure[block_kind(block)])
            if for_later:
                vars(block)[_MATCHED] = match
            fusions, reasons = [], match.reasons
            for fusion in filter(None, (fusion.within(usable) for fusion in match.fusions)):
                if shared := [part for part in fusion.modules if places[block.get_submodule(part)] > 1]:
                    reasons += (f"{shared[0]} is used in another place too",)
                else:
                    fusions.append(fusion)
            matches[name] = Match(tuple(fusions), reasons)
    return matches


def _remembered_match(block: nn.Module, known: list[tuple[nn.Module, Match]]) -> Match:
    """`known` has blocks of this structure."""
    for other, match in known:
        if block_kind(block, match) == block_kind(other, match):
            return match
    known.append((block, _match(block)))
    return known[-1][1]


def block_kind(block: nn.Module, match: Match | None = None) -> Hashable:
    """Equal for blocks of one structure whose modules, of those that `match` bypasses, have the same settings.

    What other modules do with a fused norm's output is found out as they run.
    """
    structure = tuple(
        (
            name,
            id(type(module)),
            "forward" in vars(module),
            holds_tensors(module),
            *(parameter.shape for parameter in module.parameters(recurse=False)),
        )
        for name, module in block.named_modules()
    )
    bypassed = (module for fusion in (match.fusions if match else ()) for module in fusion.bypassed(block).values())
    return structure, *(tuple(settings_of(module).items()) for module in bypassed)


def _match(block: nn.Module) -> Match:
    with leaving_no_trace(_CPU), torch.autocast("cpu", enabled=False), _CPU:
        try:
            patched = {name for name, module in block.named_modules() if "forward" in vars(module)}
            matcher = _Matcher(Dataflow(replicate(block, _CPU, matrices=False)), patched)
            with torch.no_grad():
                fusions = tuple(matcher.fusions())
        except Exception as error:  # The block is the user's code, on an input that we have guessed.
            return Match(reasons=(f"the block does not run on a sample input ({first_line(error)})",))
    if not fusions and not matcher.reasons:
        return Match(reasons=("no linear layer reads a norm's output, and no two share an input",))
    return Match(fusions, tuple(matcher.reasons))


class _Matcher:
    def __init__(self, flow: Dataflow, patched: Collection[str]) -> None:
        self._patched = patched
        self._flow, self._calls = flow, dict(flow.single_calls())
        self.reasons: list[str] = []

    def fusions(self) -> Iterator[Fusion]:
        sharing: dict[tuple[int, str, bool], list[str]] = defaultdict(list)
        for name, call in self._calls.items():
            # An expert gets some of the tokens, and another sample would reach other experts.
            if call.first_output is not None and call.first_output.shape[:-1].numel() == self._flow.tokens:
                # With one parent, the layers are on the same side of every checkpoint and FSDP unit.
                sharing[id(call.arguments[0]), name.rpartition(".")[0], self._has_bias(name)].append(name)
        for (_, parent, _), projections in sharing.items():
            if not parent and len(projections) > 1:
                # Each could be checkpointed by itself, and the choice of checkpoints must not change the result.
                self.reasons.append(f"{', '.join(projections)} are not inside a common part of the block")
                continue
            norm = self._norm_before(projections)
            if norm:
                yield self._with_feed_forward(Fusion(norm, tuple(projections)))
            elif len(projections) > 1:
                yield Fusion(None, tuple(projections))

    def _has_bias(self, layer: str) -> bool:
        return self._flow.modules[layer].bias is not None

    def _norm_before(self, projections: list[str]) -> Norm | None:
        x = self._calls[projections[0]].arguments[0]
        for name, call in self._calls.items():
            module = self._flow.modules[name]
            if call.output is not x or not is_norm_shaped(module):
                continue
            if self._flow.readers(x) != projections:
                reason = f"the output of {name} has other readers than {', '.join(projections)}"
            elif reason := self._cannot_be_bypassed(name):
                pass
            elif not (norm := identify_norm(name, module, x.shape[-1])):
                reason = f"{name} computes neither LayerNorm nor RMSNorm"
            else:
                return norm
            if not any(f" {name} " in f" {given}" for given in self.reasons):
                self.reasons.append(reason)
        return None

    def _with_feed_forward(self, fusion: Fusion) -> Fusion:
        name = fusion.projections[0].rpartition(".")[0]
        module, call = self._flow.modules[name], self._calls.get(name)
        owners = {f"{name}.{key}".rpartition(".")[0] for key in module.state_dict()}
        if call is None or len(others := owners - {*fusion.projections}) != 1 or len(fusion.projections) > 2:
            return fusion
        output = others.pop()
        last = self._calls.get(output)
        if last is None or last.first_output is None or call.arguments[0] is not self._input_of(fusion):
            return fusion
        if reason := self._cannot_be_bypassed(name):
            pass
        elif not self._returns_unchanged(call, last) or self._has_bias(output) != self._has_bias(fusion.projections[0]):
            reason = "it does more than two projections around an activation"
        elif last.first_output.shape[-1] != call.arguments[0].shape[-1]:
            reason = "its output is not as wide as its input"
        else:
            reason = "TE has no kernel for its activation"
            for order in permutations(fusion.projections):
                hidden = torch.cat([self._calls[layer].first_output for layer in order], -1)
                for activation, function in ACTIVATIONS.items():
                    if is_activation(function, hidden, last.arguments[0]):
                        ends_block = call.saved_so_far == self._flow.saved
                        return Fusion(fusion.norm, order, FeedForward(name, activation, output, ends_block))
                if any(is_activation(function, hidden, last.arguments[0]) for function in EXACT_GELUS):
                    reason = "its GELU is the exact one, and TE fuses only the tanh approximation"
        if not _attends(module):
            self.reasons.append(f"{name} is fused only as far as its activation: {reason}")
        return fusion

    def _cannot_be_bypassed(self, outer: str) -> str:
        """Why the module's result is not a function of its input and weights alone, or not all that it does."""
        call = self._calls[outer]
        for name, module in self._flow.modules[outer].named_modules(prefix=outer):
            if holds_tensors(module) or name in self._flow.changed:
                return f"{name} has state of its own"
            if name in self._patched:
                return f"{name} has been given another forward"
        if call.drew_random_numbers or call.computed_more:
            return f"{outer} draws random numbers, or computes more than its output"
        return ""

    def _input_of(self, fusion: Fusion) -> Any:
        return self._calls[fusion.projections[0]].arguments[0]

    def _returns_unchanged(self, call: ModuleCall, last: ModuleCall) -> bool:
        return call.output is last.output and torch.equal(last.output, last.first_output)


def _attends(module: nn.Module) -> bool:
    """Attention too can be two projections around something, and nobody expects that to be fused."""
    return "attention" in type(module).__name__.lower()
