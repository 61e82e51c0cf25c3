"""What the cost model and the planner know of a processor.

A CPU is described in a GPU's terms: its cores are processors, each runs blocks of one thread,
and one instruction works on many lanes.

XLA counterpart: se::DeviceDescription.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class DeviceDescription:
    """Sizes are in bytes, times in seconds and rates per second."""

    name: str
    architecture: str  # `sm_80`, `sm_90a`, ..., or `cpu`.
    processors: int  # Streaming multiprocessors, or cores.
    clock: float
    memory_bandwidth: float
    l2_bandwidth: float
    l2_size: int
    launch_cost: float  # Of one more kernel in a graph.
    memory_latency: float = 0.5e-6
    instructions_per_clock: int = 128  # A processor, counted once a thread.
    threads_per_processor: int = 2048
    registers_per_processor: int = 65536
    warp_size: int = 32
    vector_bytes: int = 16  # The widest access.
    instruction_lanes: int = 1  # How many f32 lanes one arithmetic instruction covers.
    vector_registers: int = 255
    atomic_lanes: int = 1  # How many f32 one atomic addition covers.
    shared_bytes_per_processor: int = 164 << 10
    tensor_rate: int = 512  # 16-bit multiply-adds that a processor's tensor cores sustain a clock.
    is_attached: bool = False  # Whether it is this machine's GPU, on which plans can be timed.

    @property
    def is_gpu(self) -> bool:
        return self.architecture != "cpu"

    @property
    def is_hopper(self) -> bool:
        """Whether it has `wgmma` and a copy engine."""
        return self.architecture == "sm_90a"

    @property
    def shared_bytes(self) -> int:
        """The most that one kernel may declare, less some for its barriers."""
        return (226 if self.is_hopper else 48) << 10


H100 = DeviceDescription(
    "H100",
    "sm_90a",
    132,
    1.755e9,
    3.0e12,
    5.5e12,
    50 << 20,
    1e-6,
    atomic_lanes=4,
    shared_bytes_per_processor=228 << 10,
    tensor_rate=1750,
)
A100 = DeviceDescription("A100", "sm_80", 108, 1.41e9, 1.8e12, 4e12, 40 << 20, 1.5e-6, 0.5e-6, 64)


def describe_cpu(cores: int, vector_bytes: int, vector_registers: int) -> DeviceDescription:
    return DeviceDescription(
        name="CPU",
        architecture="cpu",
        processors=cores,
        clock=3e9,
        memory_bandwidth=min(cores, 8) * 15e9,
        l2_bandwidth=cores * 60e9,
        l2_size=cores << 20,
        launch_cost=0.1e-6,
        memory_latency=0,
        instructions_per_clock=3,
        threads_per_processor=1,
        warp_size=1,
        vector_bytes=vector_bytes,
        instruction_lanes=vector_bytes // 4,
        vector_registers=vector_registers,
    )
