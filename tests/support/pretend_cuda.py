"""A pretended NVIDIA card, on which grpo's CUDA branches run on a CPU.

Its tensors really have the device cuda:0, so torch's own CUDA autocast and autograd act on them. Their values live in
CPU tensors, or nowhere if only memory is to be counted. It refuses what a card refuses: mixed devices, numpy, a foreign
generator, and wrong types in FlashAttention. It counts memory, and the places where the host would wait.

A graph replays the recorded operations on the recorded buffers, so it shows a value that was frozen at the capture, and
a tensor that was replaced instead of written to.

It runs no CUDA kernel, and has one stream and no NCCL. It uses private parts of the pinned torch and cannot be
undone, so it needs a process of its own, whose children do not inherit it. `on_card.py` starts those.
"""

import contextlib
import ctypes
import sys
import types
import warnings
import weakref
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

from grpo_cli.memory.cards import CARD_GIB, CUDA_CONTEXT

CAPABILITIES = {"h100": (9, 0), "rtx4090": (8, 9), "t4": (7, 5)}
aten, CPU, CUDA = torch.ops.aten, torch.device("cpu"), torch.device("cuda", 0)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_consecutive", "bincount"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}  # whose indices may be on the host
_FACTORIES = (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.linspace.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
)


@dataclass
class Counts:
    waits: Counter = field(default_factory=Counter)  # by the innermost place in grpo, as "folder/file.py:function"
    operations: Counter = field(default_factory=Counter)  # by name
    allocated: int = 0  # bytes
    peak: int = 0

    def wait(self):
        if _card.graph:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        frame = sys._getframe()
        while frame and "grpo_cli/" not in frame.f_code.co_filename:
            frame = frame.f_back
        self.waits[
            f"{frame.f_code.co_filename.rpartition('grpo_cli/')[2]}:{frame.f_code.co_name}" if frame else ""
        ] += 1

    def allocate(self, size):
        self.allocated += size
        self.peak = max(self.peak, self.allocated)


counts = Counts()
_card = types.SimpleNamespace(capability=None, values=CPU, library=None, graph=None)
_counted_storages = weakref.WeakSet()


def _mapped(function, value):
    if isinstance(value, list | tuple):
        return [_mapped(function, each) for each in value]
    return function(value) if isinstance(value, torch.Tensor) else value


class OnCard(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        with torch.inference_mode(host.is_inference()):
            layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
            self = torch.Tensor._make_wrapper_subclass(cls, host.shape, device=CUDA, **layout)
        self.host = host
        if (storage := host.untyped_storage()) not in _counted_storages:
            _counted_storages.add(storage)
            counts.allocate(storage.nbytes())
            weakref.finalize(storage, counts.allocate, -storage.nbytes())
        return self

    def __repr__(self):
        return f"OnCard({self.host})"

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        return self.detach().cpu().numpy()

    @classmethod
    def __torch_dispatch__(cls, op, _, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), op.overloadpacket.__name__
        is_one_kernel = name in ("rms_norm", "_fused_rms_norm") and torch.is_inference_mode_enabled()
        if not is_one_kernel and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE):
            return op._op_dk(_COMPOSITE, *args, **kwargs)
        counts.operations[name] += not (op.is_view or name == "_unsafe_view")
        _mapped((given := []).append, [args, *kwargs.values()])
        leaves = torch.device(kwargs.get("device") or CUDA).type != "cuda"
        _refuse_or_count_a_wait(op, name, args, kwargs, given, leaves)
        if "device" in kwargs and not leaves:
            kwargs["device"] = _card.values
        wrappers = {id(each.host): each for each in given if isinstance(each, cls)}
        args, *values = _mapped(lambda each: getattr(each, "host", each), [args, *kwargs.values()])
        if _card.values != CPU and (leaves or name == "_local_scalar_dense"):  # a number reads 0, and a test holds
            args[0] = torch.full(args[0].shape, args[0].dtype == torch.bool, dtype=args[0].dtype, device=CPU)
        result = _run(op, args, dict(zip(kwargs, values, strict=True)))
        if leaves or (name == "copy_" and id(result) not in wrappers):
            return result
        result = _mapped((lambda each: wrappers.get(id(each), each)) if op._schema.is_mutable else cls, result)
        return tuple(result) if len(op._schema.returns) > 1 else result


def _run(op, args, kwargs):
    return _card.graph.record(op, args, kwargs) if _card.graph and not op.is_view else op(*args, **kwargs)


class Graph:
    """A capture runs its operations, to learn their results' buffers, and then undoes what they have written."""

    def capture_begin(self, pool, capture_error_mode):
        self.operations, self.size, self._undo, self.pool, _card.graph = [], 0, [], pool, self
        self._before, self._peak, counts.peak = counts.allocated, counts.peak, counts.allocated

    def record(self, op, args, kwargs):
        self.size += 1
        if _card.values != CPU:
            return op(*args, **kwargs)
        if op._schema.is_mutable and (written := kwargs.get("out", args[0])).numel():
            self._undo.append((written, written.clone()))
        self.operations.append((op, args, kwargs, result := op(*args, **kwargs)))
        return result

    def capture_end(self):
        _card.graph = None
        while self._undo:
            written, before = self._undo.pop()
            written.copy_(before)
        used, counts.peak = counts.peak - self._before, max(counts.peak, self._peak)
        if _card.values != CPU and used > self.pool.size:  # with values, the recorded buffers count by themselves
            counts.allocate(used - self.pool.size)
            weakref.finalize(self.pool, counts.allocate, self.pool.size - used)
            self.pool.size = used

    def replay(self):
        counts.operations["replay"] += 1
        for op, args, kwargs, recorded in self.operations:
            result = op(*args, **kwargs)
            if not op._schema.is_mutable:
                for buffer, new in zip(tree_leaves(recorded), tree_leaves(result), strict=True):
                    if buffer is not None and new.numel():  # an empty one may have been resized since
                        buffer.copy_(new)


class _Pool:
    size = 0


class _Event:
    def record(self):
        pass

    def synchronize(self):
        counts.wait()


def _refuse_or_count_a_wait(op, name, args, kwargs, tensors, leaves):
    foreign = [each for each in tensors if not isinstance(each, OnCard) and each.dim()]
    if name == "copy_":
        waits = not all(isinstance(each, OnCard) for each in args[:2]) and not any(args[2:])
    elif name in _INDEXING and isinstance(args[0], OnCard):
        waits = foreign or any(each is not None and each.dtype == torch.bool for each in args[1])
    elif foreign or (op._schema.is_mutable and name.endswith("_") and type(args[0]) is torch.Tensor):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu in {op}")
    else:
        is_fetch = leaves and name == "_to_copy" and not kwargs.get("non_blocking")
        waits = name in _WAITING or is_fetch or op is aten.repeat_interleave.Tensor
    if waits or (_card.graph and (foreign or leaves)):
        counts.wait()
    if (generator := kwargs.get("generator")) is not None and generator._cdata not in _cards_generators:
        raise RuntimeError(f"Expected a 'cuda' device type for generator but found 'cpu' in {op}")


_cards_generators = set()


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        self = super().__new__(cls)
        (_cards_generators.add if torch.device(device).type == "cuda" else _cards_generators.discard)(self._cdata)
        return self

    def __init__(self, device="cpu"):
        pass


def _set_data(tensor, value):
    """`tensor.data = value`, which torch refuses between a wrapper and a plain tensor."""
    if not isinstance(tensor, OnCard) and not isinstance(value, OnCard):
        torch._C.TensorBase.data.__set__(tensor, value)
    elif isinstance(tensor, torch.nn.Parameter):
        torch.utils.swap_tensors(tensor, torch.nn.Parameter(value, tensor.requires_grad))
    else:
        torch.utils.swap_tensors(tensor, value.detach())


def _attend(
    query, key, value, query_starts, key_starts, longest_query, longest_key, causal, scale, left, right, used=None
):
    """FlashAttention's variable-length kernel, with its demands. It reads no more than `longest_key` of the keys."""
    assert _card.capability >= (8, 0) and query.dtype == key.dtype == value.dtype != torch.float32
    assert query_starts.dtype == key_starts.dtype == torch.int32 and query.shape[-1] % 8 == 0 and query.shape[-1] <= 256
    assert all(each.stride(-1) == 1 for each in (query, key, value)) and (causal or right == 0 or longest_query == 1)
    assert query_starts.diff().max() <= longest_query
    if used is None:
        used = key_starts.diff()
        assert used.max() <= longest_key
    assert used.dtype == torch.int32 and used.is_contiguous() and len(used) == len(key_starts) - 1
    spans = [
        slice(start, start + min(n, longest_key)) for start, n in zip(key_starts.tolist(), used.tolist(), strict=False)
    ]
    outputs = []
    for own, span in zip(query.split(query_starts.diff().tolist()), spans, strict=True):
        q, k, v = (each.transpose(0, 1).float() for each in (own, key[span], value[span]))
        seen = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(ahead := k.shape[1] - q.shape[1])
        seen = seen.triu(ahead - left) if left >= 0 else seen
        outputs.append(aten.scaled_dot_product_attention(q, k, v, seen, scale=scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs).to(query.dtype)


def _flash(
    q, k, v, cq, ck, mq, mk, dropout, causal, debug, *, scale, window_size_left, window_size_right, seqused_k=None, **_
):
    output = _attend(q, k, v, cq, ck, mq, mk, causal, scale, window_size_left, window_size_right, seqused_k)
    return output, torch.zeros(q.shape[1], len(q)), torch.zeros(2), torch.zeros(()), torch.zeros(0)


def _flash_backward(gradient, q, k, v, out, lse, cq, ck, mq, mk, dropout, causal, *_, scale, **window):
    assert gradient.dtype == q.dtype
    sides = window["window_size_left"], window["window_size_right"]
    keys = torch._C._dispatch_tls_local_include_set(), torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
    with torch._C._ForceDispatchKeyGuard(*keys), torch.enable_grad():  # autograd is switched off inside a kernel
        inputs = [each.detach().requires_grad_() for each in (q, k, v)]
        return torch.autograd.grad(_attend(*inputs, cq, ck, mq, mk, causal, scale, *sides), inputs, gradient)


def _product(op, *matrices, **factors):
    """As on a card, 16-bit products are summed in float32. A CPU's own may be seventy times slower."""
    [dtype] = {each.dtype for each in matrices}
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    return op.out(*(each.to(wide) for each in matrices), **factors, out=torch.empty(0, dtype=wide)).to(dtype)


def _histogram(values, *bins):
    """A card counts whole numbers too."""
    return aten.histc.out(values.float(), *bins, out=torch.empty(0)).to(values.dtype)


def _claim_a_context():
    """Autograd asks the driver, from C++, whether the card has a context. That method becomes `isBuilt`, which is true.

    The places are those of the virtual methods in ATen/detail/AcceleratorHooksInterface.h.
    """
    get_hooks = ctypes.CDLL(
        str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so")
    )._ZN2at6detail12getCUDAHooksEv
    get_hooks.restype = ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p))
    hooks = get_hooks()
    methods = (ctypes.c_void_p * 128)(*hooks[0][:128])
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(methods))  # C++ still calls through it after Python has shut down
    methods[4] = methods[2]
    hooks[0] = methods


def _make_tensors_on_the_card():
    _claim_a_context()
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)
    torch.autograd.set_multithreading_enabled(False)
    torch.__future__.set_swap_module_params_on_conversion(True)
    _card.library = library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        for op in _FACTORIES:
            library.impl(
                op, lambda *args, op=op, **kwargs: OnCard(_run(op, args, kwargs | {"device": _card.values})), "CUDA"
            )
        for name in "mm", "addmm":
            library.impl(name, partial(_product, getattr(aten, name)), "CPU")
        library.impl("addmm_", lambda total, *rest, **factors: total.copy_(total.addmm(*rest, **factors)), "CPU")
        library.impl("histc", _histogram, "CPU")
        library.impl("_flash_attention_forward", _flash, "CPU")
        library.impl("_flash_attention_backward", _flash_backward, "CPU")
    for kernel in "flash", "mem_efficient", "cudnn":  # choosing among them asks the driver
        getattr(torch.backends.cuda, f"enable_{kernel}_sdp")(False)
    torch.Generator, torch.Tensor.pin_memory = Generator, lambda self: self.clone()
    torch.Tensor.data = property(torch._C.TensorBase.data.__get__, _set_data)


def _answer_for_the_driver(name):
    total, (major, minor) = int(CARD_GIB[name] * 2**30), _card.capability
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "is_current_stream_capturing": False,
        "get_device_name": f"pretended {name}",
        "get_device_capability": _card.capability,
        "get_device_properties": types.SimpleNamespace(name=name, major=major, minor=minor, total_memory=total),
        "get_rng_state": torch.get_rng_state(),
        "_check_bf16_tensor_supported": True,
    } | dict.fromkeys(("_lazy_init", "set_device", "empty_cache", "manual_seed_all", "set_rng_state"))
    vars(torch.cuda).update({method: lambda *_, answer=answer, **__: answer for method, answer in answers.items()})
    vars(torch.cuda).update(
        synchronize=lambda *_: counts.wait(),
        CUDAGraph=Graph,
        Event=_Event,
        Stream=type("Stream", (), {}),
        stream=contextlib.nullcontext,
        graph_pool_handle=_Pool,
        memory_allocated=lambda *_: counts.allocated,
        max_memory_allocated=lambda *_: counts.peak,
        reset_peak_memory_stats=lambda *_: setattr(counts, "peak", counts.allocated),
        mem_get_info=lambda *_: (total - CUDA_CONTEXT - counts.allocated, total),
    )


def install(name="h100", has_values=True):
    """Without values, a full-size model's memory is counted in seconds."""
    _card.capability, _card.values = CAPABILITIES[name], CPU if has_values else torch.device("meta")
    _make_tensors_on_the_card()
    _answer_for_the_driver(name)
