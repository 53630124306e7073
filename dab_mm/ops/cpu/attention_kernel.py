"""Attention on the CPU in float32, for a few queries at a time, so that scores stay in the cache.

The backward pass computes them again. Tensors are [B, heads, tokens, channels], and a `head` is
an index of their first two axes.
"""

import math
from typing import Any

import torch
from numba import float32
from torch import Tensor
from torch.autograd.function import once_differentiable

from dab_mm.ops.cpu.blocks import COLUMNS, LANES, OFF, accumulate, copy, multiply, multiply_and_add
from dab_mm.ops.cpu.dropout import survivors
from dab_mm.ops.cpu.kernels import inlined, kernel, launch, scratch, share
from dab_mm.ops.cpu.vectors import exp2, highest, larger, load, store, total, zeros

_QUERIES_AT_ONCE = 48


def supports(query: Tensor, key: Tensor, value: Tensor) -> bool:
    batch, heads, _, width = query.shape
    fit = key.shape == (batch, heads, value.shape[2], width) and value.shape[:2] == (batch, heads)
    return fit and key.numel() > 0 and not (width % COLUMNS or value.shape[3] % COLUMNS)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding: Tensor | None,
    dropout: float,
    attn_mask: Tensor | None,
) -> Tensor:
    """`key_padding` [B, S] is True at keys to leave out, and `attn_mask` [Q, S] at pairs."""
    query, key, value = map(_readable, (query, key, value))
    key_bias = _bias(key_padding, len(key), key)
    pair_bias = _bias(attn_mask, 0 if attn_mask is None else query.shape[2], key)
    kept = survivors(key, *query.shape[:3], key_bias.shape[1] if dropout else 0, dropout=dropout)
    output = _Attention.apply(query, key, value, key_bias, pair_bias, kept.view(torch.uint8))
    return output / (1 - dropout) if dropout else output


def _readable(x: Tensor) -> Tensor:
    return (x if x.stride(3) == 1 else x.contiguous()).float()


def _bias(left_out: Tensor | None, rows: int, key: Tensor) -> Tensor:
    """For a whole number of vectors of keys."""
    count = key.shape[2]
    bias = key.new_full((rows, math.ceil(count / LANES) * LANES), -torch.inf)
    bias[:, :count] = 0 if left_out is None else torch.where(left_out, -torch.inf, 0)
    return bias


def _by_token(like: Tensor, channels: int) -> Tensor:
    batch, heads, tokens, _ = like.shape
    return like.new_empty(batch, tokens, heads, channels).transpose(1, 2)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        query, _, value, *_ = inputs
        output = _by_token(query, value.shape[3])
        launch(_forward, (*inputs, output), layout="A")
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        grads = [_by_token(x, x.shape[3]) for x in inputs[:3]]
        launch(_backward, (*inputs, _readable(grad), *grads), layout="A")
        return *grads, None, None, None


@kernel
def _forward(arrays: tuple, part: int, parts: int) -> None:
    query, key, value, key_bias, pair_bias, kept, output = arrays
    batch, heads, count, _ = query.shape
    room = scratch(_QUERIES_AT_ONCE, key_bias.shape[1])
    first, last = share(batch * heads * count, part, parts)
    for task in range(batch * heads):
        top, bottom = max(0, first - task * count), min(count, last - task * count)
        if top >= bottom:
            continue
        head = divmod(task, heads)
        keys_turned, values = _turned(key[head]), _packed(value[head])
        for row in range(top, bottom, _QUERIES_AT_ONCE):
            rows = slice(row, min(row + _QUERIES_AT_ONCE, bottom))
            queries = query[head][rows]
            weights = _weights(queries, keys_turned, key_bias[head[0]], pair_bias[rows], room)
            multiply(_thinned(weights, kept[head][rows], room), values, output[head][rows])


@kernel
def _backward(arrays: tuple, part: int, parts: int) -> None:
    query, key, value, key_bias, pair_bias, kept, grad, grad_query, grad_key, grad_value = arrays
    batch, heads, count, width = query.shape
    room = scratch(_QUERIES_AT_ONCE, key_bias.shape[1])
    more_room = scratch(*room.shape)
    for task in range(*share(batch * heads, part, parts)):
        head = divmod(task, heads)
        keys, keys_turned = _packed(key[head]), _turned(key[head])
        values_turned = _turned(value[head])
        to_keys, to_values = _cleared(len(keys), width), _cleared(len(keys), value.shape[3])
        for row in range(0, count, _QUERIES_AT_ONCE):
            rows = slice(row, row + _QUERIES_AT_ONCE)
            queries, given = query[head][rows], grad[head][rows]
            weights = _weights(queries, keys_turned, key_bias[head[0]], pair_bias[rows], room)
            accumulate(_thinned(weights, kept[head][rows], more_room).T, given, to_values)
            to_scores = more_room[: len(queries)]
            multiply(given, values_turned, to_scores)
            _through_softmax(weights, _thinned(to_scores, kept[head][rows], more_room), width**-0.5)
            multiply(to_scores, keys, grad_query[head][rows])
            accumulate(to_scores.T, queries, to_keys)
        copy(to_keys, grad_key[head])
        copy(to_values, grad_value[head])


@inlined
def _packed(matrix: Any) -> Any:
    return copy(matrix, scratch(*matrix.shape))


@inlined
def _turned(matrix: Any) -> Any:
    """Transposed, with zeros up to a whole number of vectors."""
    turned = scratch(matrix.shape[1], -(-len(matrix) // LANES) * LANES)
    turned[:, len(matrix) :] = 0
    copy(matrix.T, turned)
    return turned


@inlined
def _cleared(rows: int, columns: int) -> Any:
    matrix = scratch(rows, columns)
    for row in range(rows):
        for column in range(0, columns, COLUMNS):
            store(matrix, (row, column), zeros(COLUMNS))
    return matrix


@kernel
def _weights(queries: Any, keys_turned: Any, key_bias: Any, pair_bias: Any, room: Any) -> Any:
    """The softmax of the scaled scores."""
    scores, columns = room[: len(queries)], range(0, room.shape[1], LANES)
    multiply_and_add(queries, keys_turned, key_bias, pair_bias, OFF, scores)
    scale = float32(math.log2(math.e) / math.sqrt(len(keys_turned)))
    for row in range(len(scores)):
        tops, sums = load(scores, (row, 0), LANES), zeros(LANES)
        for column in columns:
            tops = larger(tops, load(scores, (row, column), LANES))
        top = highest(tops)
        for column in columns:
            powers = exp2(-scale * (top - load(scores, (row, column), LANES)))
            store(scores, (row, column), powers)
            sums += powers
        each = float32(1) / total(sums)
        for column in columns:
            store(scores, (row, column), each * load(scores, (row, column), LANES))
    return scores


@inlined
def _thinned(x: Any, kept: Any, room: Any) -> Any:
    """Dropout, unless `kept` is empty."""
    if not kept.size:
        return x
    for row in range(len(x)):
        for column in range(0, x.shape[1], LANES):
            cell = row, column
            store(room, cell, load(x, cell, LANES) * load(kept, cell, LANES))
    return room[: len(x)]


@inlined
def _through_softmax(weights: Any, grad: Any, scale: float) -> None:
    """Turn the gradient of the `weights` into that of the scores."""
    columns = range(0, weights.shape[1], LANES)
    for row in range(len(weights)):
        sums = zeros(LANES)
        for column in columns:
            sums += load(weights, (row, column), LANES) * load(grad, (row, column), LANES)
        mean = total(sums)
        for column in columns:
            below_mean = mean - load(grad, (row, column), LANES)
            store(grad, (row, column), -scale * load(weights, (row, column), LANES) * below_mean)
