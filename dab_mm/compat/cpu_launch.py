"""mmengine's launchers and its model wrapper assume a GPU. On CPUs, processes join over gloo."""

import os
import subprocess
from datetime import timedelta
from typing import Any

from mmengine.device import get_device
from torch import distributed

# The variables that hold a process's rank, its rank on its machine, and the number of processes.
_VARIABLES = {
    "pytorch": ("RANK", "LOCAL_RANK", "WORLD_SIZE"),
    "slurm": ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NTASKS"),
    "mpi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_SIZE"),
}
_DEFAULT_PORT = 29500


def join_if_on_cpu(
    launcher: str, port: int | None = None, timeout: int = 1800, **unused: Any
) -> None:
    """The arguments after the launcher are the config's `env_cfg.dist_cfg`."""
    if get_device() != "cpu" or distributed.is_initialized():
        return
    for name, launchers_name in zip(_VARIABLES["pytorch"], _VARIABLES[launcher], strict=True):
        os.environ[name] = os.environ[launchers_name]
    if launcher == "slurm" and "MASTER_ADDR" not in os.environ:
        command = ["scontrol", "show", "hostname", os.environ["SLURM_NODELIST"]]
        os.environ["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]
    os.environ["MASTER_PORT"] = str(port or os.environ.get("MASTER_PORT", _DEFAULT_PORT))
    distributed.init_process_group("gloo", timeout=timedelta(seconds=timeout))


def wrapper_if_on_cpu(find_unused_parameters: bool) -> dict[str, Any] | None:
    """A `model_wrapper_cfg` that names no GPU."""
    if get_device() != "cpu":
        return None
    return dict(
        device_ids=None, broadcast_buffers=False, find_unused_parameters=find_unused_parameters
    )
