"""Makes the entry computation take and return plain row-major arrays.

Kernels know no layouts. With `Options(entry_layouts=True)`, an array that is declared in another
layout is the transpose of a row-major one, and that transpose fuses like any other:

    x = f32[2,3]{0,1} parameter(0)    ->    stored = f32[3,2] parameter(0); x = transpose(stored)

XLA counterpart: LayoutAssignment's entry constraints, and LayoutNormalization.
"""

from dataclasses import replace

from xlapy.hlo import builder
from xlapy.hlo.graph import Computation, Module
from xlapy.hlo.ops.base import inverse
from xlapy.hlo.shape import AnyShape, Shape, leaves, with_leaves
from xlapy.options import Options
from xlapy.passes.dynamic.padder import is_dynamic, pad_dynamic_shapes
from xlapy.program import Signature


def lower_signature(module: Module, options: Options) -> tuple[Signature, Signature]:
    """Changes the module. Returns the signature of its arrays, and the one that callers see."""
    entry, names = module.entry, tuple(x.name for x in module.entry.parameters)
    if is_dynamic(module):
        bounded = pad_dynamic_shapes(module)
        visible = Signature(tuple(x.shape for x in entry.parameters), bounded, names)
        return lower_signature(module, Options())[0], visible
    declared = module.entry_layout or (*(x.shape for x in entry.parameters), entry.root.shape)
    *parameters, result = (_visible(shape, options) for shape in declared)
    module.entry_layout = None
    if any(leaf.layout for shape in (*parameters, result) for leaf in leaves(shape)):
        module.entry = _in_memory_order(entry, parameters, result)
    signature = Signature(tuple(parameters), result, names)
    return signature, signature


def _visible(shape: AnyShape, options: Options) -> AnyShape:
    def keep_layout(leaf: Shape) -> Shape:
        is_kept = options.entry_layouts and leaf.major_to_minor != tuple(range(leaf.rank))
        return leaf if is_kept else replace(leaf, layout=None)

    return with_leaves(shape, map(keep_layout, leaves(shape)))


def _in_memory_order(
    entry: Computation, parameters: list[AnyShape], result: AnyShape
) -> Computation:
    wrapper, arguments = Computation(entry.name), []
    for old, shape in zip(entry.parameters, parameters, strict=True):
        stored = (
            replace(x, dims=tuple(x.dims[a] for a in x.major_to_minor), layout=None)
            for x in leaves(shape)
        )
        arrays = builder.flatten(wrapper.parameter(with_leaves(shape, stored), old.name))
        logical = (
            builder.transpose(x, inverse(s.major_to_minor))
            for x, s in zip(arrays, leaves(shape), strict=True)
        )
        arguments.append(builder.unflatten(wrapper, shape, logical))
    arrays = builder.flatten(wrapper.inline(entry, arguments))
    stored_results = (
        builder.transpose(x, s.major_to_minor) for x, s in zip(arrays, leaves(result), strict=True)
    )
    wrapper.root = builder.unflatten(wrapper, result, stored_results)
    return wrapper
