"""Attention on the CPU in float32, for a block of queries at a time, so that scores stay in cache.

The backward pass computes the scores again. `query` is [B, heads, Q, K], `key` [B, heads, S, K] and
`value` [B, heads, S, V]. The kernels pad the S keys to whole vectors, and mask the padding out.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from numba import float32
from torch import Tensor

from dab_mm.ops.attention import attention_weights
from dab_mm.ops.autograd import Gradients, Kernel
from dab_mm.ops.cpu.blocks import LANES, MIN_LANES, NO_RELU, accumulate, gemm, multiply, pack
from dab_mm.ops.cpu.dropout import keep_mask
from dab_mm.ops.cpu.jit import inlined_or_python, kernel
from dab_mm.ops.cpu.kernels import launch, partition, scratch
from dab_mm.ops.cpu.vectors import exp2, load, maximum, reduce_max, reduce_sum, store, zeros

_QUERIES_PER_BLOCK = 48


def supports(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether the shapes agree, and K and V are whole numbers of vectors."""
    batch, heads, _, key_width = query.shape
    num_keys, value_width = value.shape[2:]
    key_agrees = key.shape == (batch, heads, num_keys, key_width)
    value_agrees = value.shape[:2] == (batch, heads)
    fills_vectors = key_width % MIN_LANES == 0 and value_width % MIN_LANES == 0
    return key_agrees and value_agrees and fills_vectors and key.numel() > 0


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding: Tensor | None,
    dropout: float,
    attn_mask: Tensor | None,
) -> Tensor:
    """The heads' outputs [B, heads, Q, V], for a `dropout` below 1.

    `key_padding` [B, S] is True at keys to leave out, and `attn_mask` [Q, S] at pairs. A query
    whose keys are all left out gets zeros.
    """
    query, key, value = map(_with_contiguous_rows, (query, key, value))
    # An empty `pair_bias` or `kept` tells the kernels that there is no such mask.
    key_bias = _mask_to_bias(key_padding, len(key), key)
    pair_bias = _mask_to_bias(attn_mask, 0 if attn_mask is None else query.shape[2], key)
    if dropout:
        kept = keep_mask(key, *query.shape[:3], key_bias.shape[1], dropout=dropout)
    else:
        kept = key.new_empty(*query.shape[:3], 0, dtype=torch.bool)
    output = _Attention()(query, key, value, key_bias, pair_bias, kept.view(torch.uint8))
    return output / (1 - dropout) if dropout else output


def _with_contiguous_rows(x: Tensor) -> Tensor:
    return (x if x.stride(3) == 1 else x.contiguous()).float()


def _mask_to_bias(mask: Tensor | None, rows: int, key: Tensor) -> Tensor:
    """[rows, padded S], which is minus infinity where `mask` is True and in the padding."""
    num_keys = key.shape[2]
    bias = key.new_full((rows, _padded(num_keys)), -torch.inf)
    bias[:, :num_keys] = 0 if mask is None else torch.where(mask, -torch.inf, 0)
    return bias


def _empty_heads(like: Tensor, channels: int) -> Tensor:
    """[B, heads, tokens, channels], laid out so that joining the heads needs no copy."""
    batch, heads, tokens, _ = like.shape
    return like.new_empty(batch, tokens, heads, channels).transpose(1, 2)


class _Attention(Kernel):
    def plain(self, *inputs: Tensor) -> Tensor:
        query, key, value, key_bias, pair_bias, kept = inputs
        num_keys = key.shape[2]
        bias = key_bias[:, None, None] + pair_bias if len(pair_bias) else key_bias[:, None, None]
        weights = attention_weights(query, key, allowed=bias[..., :num_keys] == 0)
        if kept.numel():
            weights = weights * kept[..., :num_keys]
        return weights @ value

    def forward(self, *inputs: Tensor) -> Tensor:
        query, _, value, *_ = inputs
        output = _empty_heads(query, value.shape[3])
        launch(_forward, (*inputs, output), layout="A")
        return output

    def backward(
        self, grad: Tensor, wanted: Sequence[bool], output: None, *inputs: Tensor
    ) -> Gradients:
        grads = [_empty_heads(x, x.shape[3]) for x in inputs[:3]]
        launch(_backward, (*inputs, _with_contiguous_rows(grad), *grads), layout="A")
        return *grads, None, None, None


@kernel
def _forward(arrays: tuple, thread: int, num_threads: int) -> None:
    """The threads divide the queries of all heads among them."""
    query, key, value, key_bias, pair_bias, kept, output = arrays
    batch, heads, num_queries, _ = query.shape
    buffer = scratch(_QUERIES_PER_BLOCK, key_bias.shape[1])
    start, stop = partition(batch * heads * num_queries, thread, num_threads)
    for task in range(batch * heads):
        top = max(0, start - task * num_queries)
        bottom = min(num_queries, stop - task * num_queries)
        if top >= bottom:
            continue
        image, head = divmod(task, heads)
        keys_t, values = _pack_transposed(key[image, head]), _pack(value[image, head])
        for row in range(top, bottom, _QUERIES_PER_BLOCK):
            rows = slice(row, min(row + _QUERIES_PER_BLOCK, bottom))
            queries = query[image, head, rows]
            weights = _attention_weights(queries, keys_t, key_bias[image], pair_bias[rows], buffer)
            kept_weights = _dropout(weights, kept[image, head, rows], buffer)
            multiply(kept_weights, values, output[image, head, rows])


@kernel
def _backward(arrays: tuple, thread: int, num_threads: int) -> None:
    """A thread takes whole heads, because all queries of a head add to its keys' gradients."""
    query, key, value, key_bias, pair_bias, kept, grad, grad_query, grad_key, grad_value = arrays
    batch, heads, num_queries, key_width = query.shape
    num_keys, value_width = value.shape[2], value.shape[3]
    buffer = scratch(_QUERIES_PER_BLOCK, key_bias.shape[1])
    grad_buffer = scratch(_QUERIES_PER_BLOCK, key_bias.shape[1])
    for task in range(*partition(batch * heads, thread, num_threads)):
        image, head = divmod(task, heads)
        keys, keys_t = _pack(key[image, head]), _pack_transposed(key[image, head])
        values_t = _pack_transposed(value[image, head])
        key_sums = _zeroed_scratch(num_keys, key_width)
        value_sums = _zeroed_scratch(num_keys, value_width)
        for row in range(0, num_queries, _QUERIES_PER_BLOCK):
            rows = slice(row, row + _QUERIES_PER_BLOCK)
            queries, grad_output = query[image, head, rows], grad[image, head, rows]
            kept_rows = kept[image, head, rows]
            weights = _attention_weights(queries, keys_t, key_bias[image], pair_bias[rows], buffer)
            kept_weights = _dropout(weights, kept_rows, grad_buffer)
            accumulate(kept_weights.T, grad_output, value_sums)

            grad_kept_weights = grad_buffer[: len(queries)]
            multiply(grad_output, values_t, grad_kept_weights)
            grad_weights = _dropout(grad_kept_weights, kept_rows, grad_buffer)
            grad_scores = _softmax_backward(weights, grad_weights, key_width**-0.5)
            multiply(grad_scores, keys, grad_query[image, head, rows])
            accumulate(grad_scores.T, queries, key_sums)
        pack(key_sums, grad_key[image, head])
        pack(value_sums, grad_value[image, head])


@inlined_or_python
def _padded(num_keys: int) -> int:
    return (num_keys + LANES - 1) // LANES * LANES


@kernel
def _pack(matrix: Any) -> Any:
    return pack(matrix, scratch(*matrix.shape))


@kernel
def _pack_transposed(matrix: Any) -> Any:
    """From [S, channels] to [channels, padded S], with zeros in the padding."""
    num_keys, channels = matrix.shape
    transposed = scratch(channels, _padded(num_keys))
    transposed[:, num_keys:] = 0
    pack(matrix.T, transposed)
    return transposed


@kernel
def _zeroed_scratch(rows: int, columns: int) -> Any:
    matrix = scratch(rows, columns)
    for row in range(rows):
        for column in range(0, columns, MIN_LANES):
            store(matrix, (row, column), zeros(MIN_LANES))
    return matrix


@kernel
def _attention_weights(
    queries: Any, keys_t: Any, key_bias: Any, pair_bias: Any, buffer: Any
) -> Any:
    """The softmax of the scaled and masked scores [queries, padded S], in `buffer`."""
    scores = buffer[: len(queries)]
    gemm(queries, keys_t, key_bias, pair_bias, NO_RELU, scores)
    scale = float32(math.log2(math.e) / math.sqrt(len(keys_t)))  # The exponentials have base 2.
    columns = range(0, scores.shape[1], LANES)
    for row in range(len(scores)):
        maxima = load(scores, (row, 0), LANES)
        for column in columns:
            maxima = maximum(maxima, load(scores, (row, column), LANES))
        row_max = reduce_max(maxima)
        all_masked = row_max == -math.inf
        shift = float32(0) if all_masked else row_max

        sums = zeros(LANES)
        for column in columns:
            exponentials = exp2(scale * (load(scores, (row, column), LANES) - shift))
            store(scores, (row, column), exponentials)
            sums += exponentials

        factor = float32(0) if all_masked else float32(1) / reduce_sum(sums)
        for column in columns:
            store(scores, (row, column), factor * load(scores, (row, column), LANES))
    return scores


@kernel
def _dropout(x: Any, kept: Any, buffer: Any) -> Any:
    """``x * kept`` in `buffer`, or `x` itself if `kept` is empty."""
    if not kept.size:
        return x
    for row in range(len(x)):
        for column in range(0, x.shape[1], LANES):
            index = row, column
            store(buffer, index, load(x, index, LANES) * load(kept, index, LANES))
    return buffer[: len(x)]


@kernel
def _softmax_backward(weights: Any, grad: Any, scale: float) -> Any:
    """Turn `grad`, the gradient of the `weights`, into that of the unscaled scores, in place."""
    columns = range(0, weights.shape[1], LANES)
    for row in range(len(weights)):
        sums = zeros(LANES)
        for column in columns:
            sums += load(weights, (row, column), LANES) * load(grad, (row, column), LANES)
        weighted_mean = reduce_sum(sums)
        for column in columns:
            centred = load(grad, (row, column), LANES) - weighted_mean
            store(grad, (row, column), scale * load(weights, (row, column), LANES) * centred)
    return grad
