"""Expanders replace rare ops by common ones, so that the back ends stay small.

XLA counterpart: the subclasses of OpExpanderPass.
"""

from collections.abc import Callable, Iterable
from functools import partial

from xlapy.device import DeviceDescription
from xlapy.hlo.graph import Instruction, Module
from xlapy.options import Pairs
from xlapy.passes.collectives.ordering import order_effects
from xlapy.passes.collectives.shard_map import expand_shard_maps
from xlapy.passes.collectives.spellings import unify_spellings
from xlapy.passes.expanders.complex_numbers import expand_complex_numbers
from xlapy.passes.expanders.custom_calls import (
    expand_custom_call,
    expand_own_call,
    refuse_unsupported,
)
from xlapy.passes.expanders.fft import expand_fft
from xlapy.passes.expanders.linear_algebra import expand_linear_algebra
from xlapy.passes.expanders.random_bits import expand_random_bits
from xlapy.passes.expanders.sorting import canonicalize_sort, expand_top_k
from xlapy.passes.expanders.structure import drop_layouts, expand_structure
from xlapy.passes.rewrite import Match, rewrite


def _everywhere(module: Module, matches: Iterable[Match]) -> None:
    for computation in module.computations():
        rewrite(computation, matches)


def expand_meaningless_ops(
    module: Module, own_calls: Pairs[Callable[..., Instruction]] = ()
) -> None:
    """Expands the ops that are defined only by their expansion, for the interpreter's sake too."""
    expand_shard_maps(module)
    order_effects(module)
    if own_calls:
        _everywhere(module, [partial(expand_own_call, targets=dict(own_calls))])
    refuse_unsupported(module)
    _everywhere(module, [expand_custom_call, expand_random_bits])
    unify_spellings(module)


def expand(module: Module, device: DeviceDescription) -> None:
    fitted = expand_fft, expand_linear_algebra, expand_top_k
    # Some of these make complex arithmetic, and the expansion of that makes new sorts.
    _everywhere(module, [expand_structure, *(partial(match, device=device) for match in fitted)])
    expand_complex_numbers(module)
    _everywhere(module, [canonicalize_sort])
    drop_layouts(module)
