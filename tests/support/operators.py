"""Counts the operators of a computation on a CPU, and finds those that would make the host wait for a GPU."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class OperatorRecorder(TorchDispatchMode):
    """Counts the dispatched operators, and lists those that would synchronize a GPU with the host."""

    def __init__(self):
        super().__init__()
        self.counts, self.synchronizing_operators = Counter(), []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        self.counts[name] += 1
        if name in ("index", "index_put", "index_put_", "_index_put_impl_"):
            synchronizes = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:  # `lift_fresh` is a tensor built from Python values, which would be copied from the host
            data_dependent_tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            synchronizes = name == "lift_fresh" or not data_dependent_tags.isdisjoint(operator.tags)
        if synchronizes:
            self.synchronizing_operators.append(name)
        return operator(*args, **kwargs or {})
