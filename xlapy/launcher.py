"""What `mpiexec` has told this process through its environment. Asking imports no MPI."""

import os

_OWNER = "XLAPY_RANK_PROCESS"


def _setting(*names: str) -> int | None:
    found = next((os.environ[name] for name in names if name in os.environ), None)
    # A rank's children inherit its environment, but they are not ranks.
    is_ours = found and os.environ.setdefault(_OWNER, str(os.getpid())) == str(os.getpid())
    return int(found) if found and is_ours else None


def size() -> int | None:
    """How many ranks were started, or `None` for a process that was started by itself."""
    return _setting("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


def local_rank() -> int:
    """This rank's number among those on its machine."""
    return _setting("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID") or 0


def local_size() -> int:
    return _setting("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS") or 1
