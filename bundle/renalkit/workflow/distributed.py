"""The process group and devices of a job under torchrun. `ignite.distributed` supplies the collective operations."""

import datetime
import os

import ignite.distributed as idist
import torch

PROCESS_GROUP_TIMEOUT = datetime.timedelta(hours=12)  # rank 0 may cache a whole cohort while the other ranks wait


def start_ranks() -> None:
    # `idist.initialize` requires one GPU per rank. With fewer, the ranks share them and communicate through the CPU.
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not torch.distributed.is_initialized():
        has_gpu_per_rank = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        backend = "cpu:gloo,cuda:nccl" if has_gpu_per_rank else "gloo"
        best_device()
        torch.distributed.init_process_group(backend, timeout=PROCESS_GROUP_TIMEOUT)
        # Within a SLURM job, ignite takes the local rank from this variable, which all of torchrun's ranks inherit.
        os.environ["SLURM_LOCALID"] = os.environ.get("LOCAL_RANK", "0")
        idist.sync()


def stop_ranks() -> None:
    idist.finalize()


def best_device() -> torch.device:
    """Select and return this rank's CUDA device, or return the CPU if CUDA is unavailable."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())
