"""The operations that a plan may use. A name from a file is only ever looked up in this list.

The list excludes any operation that reads files or uninitialised memory (`from_file`, `empty`), or
sets strides or storage (`as_strided`, `set_`, `resize_`). It also excludes results whose size
depends on the data (`nonzero`), because sizes are checked before anything is allocated.
"""

import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

# Each of these is allowed in place too, where torch has that form.
_POINTWISE = """
abs add.Scalar add.Tensor addcdiv addcmul bitwise_and.Tensor bitwise_not bitwise_or.Tensor ceil
clamp clamp.Tensor clamp_max clamp_min cos div.Scalar div.Tensor div.Tensor_mode elu eq.Scalar
eq.Tensor erf exp expm1 floor ge.Scalar ge.Tensor gelu gt.Scalar gt.Tensor hardsigmoid hardswish
hardtanh le.Scalar le.Tensor leaky_relu lerp.Scalar lerp.Tensor log log1p log2 logical_and
logical_not logical_or lt.Scalar lt.Tensor masked_fill.Scalar masked_fill.Tensor mish mul.Scalar
mul.Tensor ne.Scalar ne.Tensor neg reciprocal relu round rsqrt sgn sigmoid sign silu sin sqrt
sub.Scalar sub.Tensor tanh tril triu fill.Scalar fill.Tensor copy zero index_add scatter.src
scatter.value scatter_add addmm
"""
_RANDOM = """
bernoulli bernoulli.p bernoulli_.float native_dropout normal_ rand rand_like randn randn_like
uniform_
"""
_OTHERS = """
maximum minimum pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor pow_.Scalar rsub.Scalar rsub.Tensor
softplus where.self isnan isinf log_sigmoid_forward _prelu_kernel

elu_backward gelu_backward hardsigmoid_backward hardswish_backward hardtanh_backward
leaky_relu_backward log_sigmoid_backward mish_backward sigmoid_backward silu_backward
softplus_backward tanh_backward threshold_backward native_dropout_backward _prelu_kernel_backward

arange arange.start arange.start_step full full_like new_full new_ones new_zeros ones ones_like
scalar_tensor zeros zeros_like

_to_copy _unsafe_view alias cat clone constant_pad_nd detach diagonal diagonal_backward expand flip
gather index.Tensor index_put index_put_ index_select permute repeat select.int select_backward
slice.Tensor slice_backward split.Tensor split_with_sizes squeeze squeeze.dim squeeze.dims
squeeze_.dim stack t transpose.int transpose_ unbind.int unsafe_split.Tensor unsqueeze view

all all.dim amax amin any any.dim argmax argmin cumsum linalg_vector_norm logsumexp max max.dim mean
mean.dim min min.dim std.correction sum sum.dim_IntList topk var.correction var_mean.correction

addmv baddbmm bmm dot mm mv convolution convolution_backward embedding embedding_dense_backward

_adaptive_avg_pool2d _adaptive_avg_pool2d_backward avg_pool2d avg_pool2d_backward
max_pool2d_with_indices max_pool2d_with_indices_backward

_native_batch_norm_legit _native_batch_norm_legit.no_stats _native_batch_norm_legit_no_training
native_batch_norm native_batch_norm_backward native_group_norm native_group_norm_backward
native_layer_norm native_layer_norm_backward

_log_softmax _log_softmax_backward_data _safe_softmax _softmax _softmax_backward_data
binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits huber_loss
huber_loss_backward mse_loss mse_loss_backward nll_loss_backward nll_loss_forward
nll_loss2d_backward nll_loss2d_forward smooth_l1_loss smooth_l1_loss_backward

sym_numel sym_size.int
"""


def _full(name: str) -> str:
    return f"aten.{name}" if "." in name else f"aten.{name}.default"


RANDOM = frozenset(map(_full, _RANDOM.split()))
# Python's arithmetic on sizes, and `getitem`, which picks one of an operation's several results.
ARITHMETIC: dict[str, Callable[..., Any]] = {
    name: getattr(operator, name)
    for name in ("add", "floordiv", "getitem", "mod", "mul", "neg", "sub", "truediv")
} | {"float": float}


@cache
def allowed() -> dict[str, Any]:
    """Return, by name, each listed operation that this version of torch has."""
    pointwise = _POINTWISE.split()
    in_place = ["{}_{}{}".format(*name.partition(".")) for name in pointwise]
    table: dict[str, Any] = dict(ARITHMETIC)
    for name in map(_full, [*pointwise, *in_place, *_RANDOM.split(), *_OTHERS.split()]):
        _, packet, overload = name.split(".")
        found = getattr(getattr(torch.ops.aten, packet, None), overload, None)
        if found is not None:
            table[name] = found
    return table


@cache
def parameters(name: str) -> tuple[str, ...]:
    return () if name in ARITHMETIC else tuple(a.name for a in allowed()[name]._schema.arguments)


# A plan may not set these options: its tensors are dense, and the site chooses their device.
PLACEMENT = frozenset({"device", "layout", "pin_memory"})


def placed(name: str, device: str) -> dict[str, torch.device]:
    return {"device": torch.device(device)} if "device" in parameters(name) else {}
