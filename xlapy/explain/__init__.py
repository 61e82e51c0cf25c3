"""Asks the compiler why it did what it did. All of it works without a GPU, for a GPU's kernels.

>>> story = explain('''ENTRY main {
...   x = f32[4096,4096] parameter(0)
...   e = f32[4096,4096] exponential(x)
...   ROOT y = f32[4096,4096] negate(e)
... }''')
>>> story.why("e", "y")
e and y share the kernel loop_y: the producer need not be stored (... us apart, ... us together)
>>> story.kernels[0].bound
'memory'
"""

from xlapy.explain.drawing import draw
from xlapy.explain.explanation import Explanation, Verdict, explain
from xlapy.explain.kernel import KernelReport
from xlapy.explain.stepper import Statement, step_through

__all__ = ["Explanation", "KernelReport", "Statement", "Verdict", "draw", "explain", "step_through"]
