"""The radix sort schedule: one stable pass for each byte of the key, from the lowest.

A pass is three launches. Each block counts the digits in its tile. A cumulative sum over the tiles
then tells each block where its elements of each digit begin. Last, each block puts its tile in
order in shared memory, so that its stores are runs of neighbours, and writes it out.

XLA counterpart: CUB's DeviceRadixSort.
"""

from __future__ import annotations

from xlapy.codegen.elemental import Emitter
from xlapy.codegen.source import wrap_task
from xlapy.codegen.writer import Names
from xlapy.device import DeviceDescription
from xlapy.hlo.element_type import S32
from xlapy.hlo.graph import Instruction
from xlapy.passes.sort_plan import DIGITS, TILE, RadixPlan
from xlapy.program import Kernel

THREADS = DIGITS  # In the middle of each kernel, a thread looks after one digit.
WARPS, EACH = THREADS // 32, TILE // THREADS

_START = """\
tile, line = block % {tiles}, block // {tiles}
base = line * {length} + tile * {TILE}
count = minimum({TILE}, {length} - tile * {TILE})
lane = lanes({EACH}) * {THREADS}
inside = thread + lane < count
own = load(source_{operand}, base + thread, lane, where=inside)
# What is past the end takes the last digit, so it stays at the end.
digits = select(inside, s32({key}(own) >> shift) & {last}, {last})
column = (line * {DIGITS} + thread) * {tiles}"""

_COUNT = """
histogram = shared_array(s32, {DIGITS})
store(histogram, thread, s32(0))
cuda.syncthreads()
atomic_update(histogram, digits, s32(1), add, where=inside)
cuda.syncthreads()
store(counts, column + tile, load(histogram, thread))"""

_DISTRIBUTE = """
warp, member = thread // 32, thread % 32
each_warp = lanes({WARPS}) * {DIGITS}
seen = shared_array(s32, {WARPS} * {DIGITS})  # For each warp, how often it has seen each digit.
marks = shared_array(s32, {TILE})  # For each element its digit, and then its rank too.
store(seen, thread, s32(0), each_warp)
store(marks, thread, digits, lane)
cuda.syncthreads()

# A warp ranks its part of the tile in order, 32 elements at a time.
part = warp * {EACH} * 32 + member
for step in range({EACH}):
    digit = load(marks, part + step * 32)
    peers = ~u32(0)  # The threads of the warp that have the same digit.
    for bit in range(8):
        is_set = digit >> bit & 1 == 1
        votes = ballot(is_set)
        peers = peers & select(is_set, votes, ~votes)
    earlier = s32(popcnt(peers & (u32(1) << u32(member)) - 1))
    before = load(seen, warp * {DIGITS} + digit)
    store(marks, part + step * 32, (before + earlier) * {DIGITS} + digit)
    cuda.syncthreads()
    store(seen, warp * {DIGITS} + digit, before + s32(popcnt(peers)), where=earlier == 0)
    cuda.syncthreads()

# Where this thread's digit begins, in the tile and in the row: sums over all lower digits.
by_warp = load(seen, thread, each_warp)
so_far = scan_lanes(add, by_warp, lanes({WARPS}))
total = select(lanes(2) == 0, last_lane(so_far), load(sums, column + {tiles} - 1))
lower = total * 0
for level in range(5):
    other = shfl_xor(total, 1 << level)
    lower = select(member >> level & 1 == 1, lower + other, lower)
    total = total + other
partials = shared_array(s32, {WARPS} * 2)
store(partials, warp * 2, total, lanes(2), where=member == 0)
cuda.syncthreads()
warps = lanes({WARPS}, 1)
earlier_warps = select(warps < warp, load(partials, 0, warps * 2 + lanes(2)), 0)
lower = lower + reduce_lanes(add, earlier_warps, warps)
in_tile = reduce_lanes(add, select(lanes(2) == 0, lower, 0), lanes(2))
in_row = last_lane(lower) + select(tile > 0, load(sums, column + tile - 1, where=tile > 0), 0)
jumps = shared_array(s32, {DIGITS})  # From a place in the ordered tile to its place in the row.
store(jumps, thread, in_row - in_tile)
store(seen, thread, in_tile + so_far - by_warp, each_warp)
cuda.syncthreads()

# Put the elements' positions in order, with their digits.
positions = part + lanes({EACH}) * 32
marked = load(marks, part, lanes({EACH}) * 32)
places = load(seen, warp * {DIGITS} + marked % {DIGITS}) + marked // {DIGITS}
cuda.syncthreads()
store(marks, places, positions * {DIGITS} + marked % {DIGITS})
cuda.syncthreads()
ordered = load(marks, thread, lane)
sources = base + ordered // {DIGITS}
targets = line * {length} + load(jumps, ordered % {DIGITS}) + thread + lane"""


def emit_radix_kernels(
    x: Instruction, plan: RadixPlan, device: DeviceDescription
) -> tuple[Kernel, Kernel]:
    """The kernels that count and that distribute. The last parameter of each is a bit position."""
    emitter, types = Emitter({}, S32, Names()), [y.array.dtype for y in x.operands]
    lines, tiles = plan.counts.dims[0] // DIGITS, plan.counts.dims[1]
    facts = {"DIGITS": DIGITS, "TILE": TILE, "THREADS": THREADS, "WARPS": WARPS, "EACH": EACH}
    facts |= {"tiles": tiles, "length": x.operands[0].array.dims[-1], "last": DIGITS - 1}

    def kernel(name: str, parameters: list[str], text: str) -> Kernel:
        task = (_START + text).format(
            **facts, operand=plan.operand, key=emitter.function(plan.key, "key")
        )
        # Each element goes through the first-level cache and shared memory about a dozen times.
        seconds = (
            device.launch_cost
            + 12 * x.operands[0].array.size / 32 / device.processors / device.clock
        )
        bare = Kernel(name, "", lines * tiles, THREADS, seconds)
        return wrap_task(
            bare,
            "Radix sort schedule",
            [*parameters, "shift: int,"],
            task.split("\n"),
            emitter,
            device,
        )

    sources = [f"source_{n}: Input[{dtype}]," for n, dtype in enumerate(types)]
    targets = [f"target_{n}: Output[{dtype}]," for n, dtype in enumerate(types)]
    moves = (
        f"\nstore(target_{n}, targets, load(source_{n}, sources, where=inside), where=inside)"
        for n in range(len(types))
    )
    return (
        kernel("count_digits", [sources[plan.operand], "counts: Output[s32],"], _COUNT),
        kernel(
            "distribute_by_digit",
            [*sources, "sums: Input[s32],", *targets],
            _DISTRIBUTE + "".join(moves),
        ),
    )
