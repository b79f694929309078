"""How much tensor memory a piece of code allocates. Counted, not sampled, so the result is exact."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode


class Allocations(TorchDispatchMode):
    """`peak` is the most bytes alive at once, and `largest` the biggest single tensor."""

    def __init__(self):
        super().__init__()
        self.alive = self.peak = self.largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        known = {id(storage) for storage in _storages((args, kwargs))}
        for storage in _storages(result):
            if id(storage) not in known:
                size = storage.nbytes()
                self.alive += size
                self.peak, self.largest = max(self.peak, self.alive), max(self.largest, size)
                weakref.finalize(storage, self._free, size)
        return result

    def _free(self, size):
        self.alive -= size


def _storages(tree):
    return [leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def counting_products():
    def addmm(_, left, right, **__):
        return 2 * left[0] * left[1] * right[1]

    return FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: addmm})
