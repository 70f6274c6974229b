"""One rank of a process group that executes several runs in sequence, with DeepSpeed but without Ray.

Usage: ranks.py RUNS_FILE RANK WORLD_SIZE DEVICE, where RUNS_FILE is a pickled list of
(TrainerConfig, dataset, validation packs). `tests.support.helpers.run_ranks` starts it.
"""

import os
import pickle
import sys
from functools import partial
from pathlib import Path


def stream_micro_batches(dataset, indices):
    return ((index, dataset[index]) for index in indices)


def main(runs_file, rank, world_size, device):
    os.environ |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world_size, "DS_ACCELERATOR": device}
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}

    import torch.distributed as dist  # torch and DeepSpeed read the environment at import

    from gevlm.train.micro_batches import MicroBatchDataset
    from gevlm.train.trainer import Trainer

    backend = "nccl" if device == "cuda" else "gloo"
    init_method = f"{Path(runs_file).as_uri()}.rendezvous"
    dist.init_process_group(backend, init_method, rank=int(rank), world_size=int(world_size))
    for config, dataset, validation_packs in pickle.loads(Path(runs_file).read_bytes()):
        stream = partial(stream_micro_batches, MicroBatchDataset(dataset, config))
        Trainer(config).train(stream, validation_packs, lambda report: None)


if __name__ == "__main__":
    main(*sys.argv[1:])
