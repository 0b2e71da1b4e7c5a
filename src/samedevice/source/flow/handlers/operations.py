"""Sorts torch's operations by what they do to devices. A name stands for the function and for the method."""

from __future__ import annotations


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


SAME_SHAPE = _names("""
    abs acos bernoulli bernoulli_ bfloat16 bool byte ceil clamp clamp_ clamp_max clamp_min clip clone contiguous copy_
    cos cumprod cumsum detach double dropout dropout2d elu erf exp expm1 fill_ flip float floor floor_ gelu half
    hardtanh int isfinite isinf isnan leaky_relu log log10 log1p log2 log_softmax logical_not logsigmoid long movedim
    nan_to_num neg normal_ normalize permute random_ reciprocal relu relu_ requires_grad_ roll round rsqrt selu sigmoid
    sign silu sin softmax softplus sqrt square t tan tanh transpose transpose_ tril tril_ triu triu_ uniform_ zero_
    detach_ exp_ fill_diagonal_ inverse log_ sqrt_ to_dense to_sparse
""")
# The result has at least one dimension.
RESHAPE = _names("""
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool2d avg_pool1d avg_pool2d avg_pool3d bincount diag
    expand expand_as flatten fold interpolate max_pool1d max_pool2d max_pool3d multinomial narrow nonzero one_hot pad
    adaptive_max_pool1d diag_embed pixel_shuffle resize_ view_as_real
    repeat repeat_interleave reshape tile unflatten unfold unsqueeze unsqueeze_ upsample view view_as
""")
REDUCE = _names("all amax amin any argmax argmin logsumexp max mean median min norm prod std sum var")
# The result is a tensor or several, and only their device is known.
SAME_DEVICE = _names("""
    argsort chunk diagonal svd meshgrid sort split squeeze squeeze_ topk unbind unique var_mean
""")
# These take a scalar on the CPU beside a tensor on a GPU.
BROADCAST = _names("""
    add add_ addcmul atan2 div div_ eq floor_divide fmod ge gt le lerp logical_and logical_or lt masked_fill
    masked_fill_ maximum minimum mul mul_ ne pow remainder sub sub_ true_divide where
""")
# These need every tensor on one device, and their result has at least one dimension.
STRICT = _names("""
    addmm baddbmm batch_norm bmm cat cdist concat conv1d conv2d conv3d conv_transpose1d conv_transpose2d embedding
    grid_sample group_norm hstack index_add index_add_ layer_norm linear masked_select mm mv outer ger
    istft stft scaled_dot_product_attention spmm stack vstack
""")
STRICT_OF_ANY_SHAPE = _names("dot einsum gather index_select matmul scatter scatter_ scatter_add scatter_add_")
LOSSES = _names("""
    binary_cross_entropy binary_cross_entropy_with_logits cross_entropy kl_div l1_loss mse_loss nll_loss smooth_l1_loss
""")
# These make a tensor on the device of their first argument, unless they are given another.
ALIKE = _names("""
    empty_like full_like new new_empty new_full new_ones new_tensor new_zeros ones_like rand_like randint_like
    randn_like zeros_like
""")
ALL = SAME_SHAPE | RESHAPE | REDUCE | SAME_DEVICE | BROADCAST | STRICT | STRICT_OF_ANY_SHAPE | LOSSES | ALIKE
# The methods that give a Python number, each with its number of arguments.
GIVE_A_NUMBER = (("item", 0), ("numel", 0), ("size", 1))
