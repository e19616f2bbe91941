"""torch's own CUDA kernels cannot run on the simulator, so their operators run on the CPU.

Each is queued on the current stream, like the kernel that it replaces, and works on the same
memory. It holds no reference to its tensors, so memory that is reused too soon gives wrong values.
"""

import ctypes

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from cuda_simulator import runtime

aten = torch.ops.aten
# These launch no kernel.
_REAL = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided),
    *(aten.set_, aten.resize_, aten.record_stream, aten._local_scalar_dense, aten._unsafe_view),
}
# These must see values before they can return, and so wait for the device on a GPU too.
_WAITING = {aten.equal, aten.allclose, aten.nonzero, aten.masked_select}

_queued = []  # kept for good, since a graph may replay them


@ctypes.CFUNCTYPE(None, ctypes.c_uint64)
def _run_queued(number):
    """An exception here cannot be raised, and pytest fails the test for it."""
    with _disable_current_modes(), torch.inference_mode():
        _queued[number]()


def _device_of(item):
    if isinstance(item, torch.device):
        return item
    return item.device if type(item) in (torch.Tensor, torch.nn.Parameter) else None


def _is_cuda(item):
    return (device := _device_of(item)) is not None and device.type == "cuda"


def _as_meta(item):
    if not _is_cuda(item):
        return item
    if isinstance(item, torch.device):
        return torch.device("meta")
    return torch.empty_strided(item.shape, item.stride(), dtype=item.dtype, device="meta")


def _on_host(item):
    """A CPU tensor over the same memory."""
    if not _is_cuda(item):
        return item
    if isinstance(item, torch.device):
        return torch.device("cpu")
    storage = item.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    empty = torch.empty(0, dtype=item.dtype, device="cpu")
    return empty.set_(alias, item.storage_offset(), item.shape, item.stride())


class HostOperators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        on_device = list(filter(_is_cuda, tree_leaves((args, kwargs))))
        if not on_device:
            return operator(*args, **kwargs)
        if operator.namespace == "torchshards":  # ours launch their kernels, or call operators
            with self:
                keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
                return operator.redispatch(keys, *args, **kwargs)
        with self:
            if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if operator.is_view or operator.overloadpacket in _REAL:
            return operator(*args, **kwargs)
        if operator is aten._to_copy.default or operator is aten.copy_.default:
            source = args[0] if operator is aten._to_copy.default else args[1]
            target = kwargs.get("device", source) if operator is aten._to_copy.default else args[0]
            if _is_cuda(source) != _is_cuda(target):
                return self._copy_across(operator, source, args, kwargs)
        device = _device_of(on_device[0])
        if operator.overloadpacket in _WAITING:
            torch.cuda.current_stream(device).synchronize()
            result = operator(*tree_map(_on_host, args), **tree_map(_on_host, kwargs))
            return result.to(device) if isinstance(result, torch.Tensor) else result
        return _enqueue(operator, device, args, kwargs)

    def _copy_across(self, operator, source, args, kwargs):
        """A real copy. Where torch would first rearrange the source with a kernel, this does."""
        if _is_cuda(source) and not source.is_contiguous():
            with self:
                dense = source.contiguous()
            args = [dense if each is source else each for each in args]
        return operator(*args, **kwargs)


def _enqueue(operator, device, args, kwargs):
    meta_args, meta_kwargs = tree_map(_as_meta, (args, kwargs))
    originals = zip(tree_leaves((meta_args, meta_kwargs)), tree_leaves((args, kwargs)), strict=True)
    modified = {id(meta): original for meta, original in originals}

    def allocate(meta):
        if id(meta) in modified:  # an operator that works in place returns its argument
            return modified[id(meta)]
        return torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype, device=device)

    results = tree_map(allocate, operator(*meta_args, **meta_kwargs))
    host_args, host_kwargs, targets = tree_map(_on_host, (args, kwargs, tree_leaves(results)))

    def run():
        found = tree_leaves(operator(*host_args, **host_kwargs))
        for target, result in zip(targets, found, strict=True):
            if target.data_ptr() != result.data_ptr():
                target.copy_(result)

    _queued.append(run)
    with torch.cuda.device(device):
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        runtime().simulator_enqueue(stream, _run_queued, ctypes.c_uint64(len(_queued) - 1))
    return results
