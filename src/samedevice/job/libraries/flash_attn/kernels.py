"""Stands in for the module flash_attn_2_cuda, as of flash-attn 2.7. Its callers pass every argument by position."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from samedevice.events.terms import Unsupported
from samedevice.job.errors import stop_at
from samedevice.job.gpus.stand_ins.attention import Attention
from samedevice.job.gpus.stand_ins.launches import draw_seed, kernel
from samedevice.job.libraries.flash_attn import refusals

_SDPA = 'rehearse with attn_implementation="sdpa"'
_Results = tuple[Tensor, Tensor, Tensor, Tensor]


def _attention(
    slopes: Tensor | None, dropout: float, scale: float, causal: bool, before: int, after: int, softcap: float
) -> Attention:
    return Attention(scale, None, (before, 0 if causal else after), slopes, softcap, dropout)


def _seeded(attention: Attention, query: Tensor) -> tuple[Attention, Tensor]:
    """The state goes to the backward pass, which drops the same weights."""
    seed = draw_seed(query) if attention.dropout else 0
    return attention._replace(seed=seed), query.new_tensor([seed, 0], dtype=torch.int64)


def _restored(attention: Attention, state: Tensor | None) -> Attention:
    return attention if state is None else attention._replace(seed=int(state[0]))


def _for_row(attention: Attention, row: int) -> Attention:
    slopes = attention.slopes
    own = slopes[row] if slopes is not None and slopes.dim() == 2 else slopes
    return attention._replace(slopes=own, seed=attention.seed + row)


def _sequences(attention: Attention, of_queries: Tensor, of_keys: Tensor) -> Iterator[tuple[Attention, slice, slice]]:
    bounds = zip(itertools.pairwise(of_queries.tolist()), itertools.pairwise(of_keys.tolist()), strict=True)
    for row, (queries, keys) in enumerate(bounds):
        yield _for_row(attention, row), slice(*queries), slice(*keys)


def _into(given: Tensor | None, result: Tensor) -> Tensor:
    return result if given is None else given.copy_(result)


def _paged(cache: Tensor, table: Tensor) -> Tensor:
    return cache[table.long().clamp(min=0)].flatten(1, 2)


@kernel
def fwd(q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, *settings: Any) -> _Results:
    attention = _attention(*settings[:7])
    refusals.check(q, k, v, attention.slopes, attention.softcap, attention.dropout)
    attention, state = _seeded(attention, q)
    result, logsumexp = attention.forward(q, k, v)
    return _into(out, result), logsumexp, q.new_empty(0), state


@kernel
def bwd(gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, logsumexp: Tensor, *rest: Any) -> _Results:
    attention = _restored(_attention(*rest[3:10]), rest[12])
    dq, dk, dv = map(_into, rest[:3], attention.backward(gradient, q, k, v, out, logsumexp))
    return dq, dk, dv, torch.zeros_like(logsumexp)


@kernel
def varlen_fwd(q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, *rest: Any) -> _Results:
    of_queries, of_keys, used, padding, table, slopes, _, _, dropout, scale, _, *mask = rest[:15]
    if not all(option is None for option in (used, padding, table)):
        stop_at(Unsupported("flash-attn's variable-length attention over a cache", _SDPA))()
    attention = _attention(slopes, dropout, scale, *mask)
    refusals.check(q, k, v, slopes, attention.softcap, dropout)
    refusals.check_indices(q, cu_seqlens_q=of_queries, cu_seqlens_k=of_keys)
    attention, state = _seeded(attention, q)
    result, logsumexp = q.new_zeros(q.shape), q.new_zeros(q.shape[1], q.shape[0], dtype=torch.float32)
    for own, queries, keys in _sequences(attention, of_queries, of_keys):
        (result[queries],), (logsumexp[:, queries],) = own.forward(q[None, queries], k[None, keys], v[None, keys])
    return _into(out, result), logsumexp, q.new_empty(0), state


@kernel
def varlen_bwd(
    gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, logsumexp: Tensor, *rest: Any
) -> _Results:
    of_queries, of_keys, slopes, _, _, dropout, scale, _, *mask = rest[3:15]
    attention = _restored(_attention(slopes, dropout, scale, *mask), rest[17])
    dq, dk, dv = (_into(given, torch.zeros_like(like)) for given, like in zip(rest[:3], (q, k, v), strict=True))
    for own, queries, keys in _sequences(attention, of_queries, of_keys):
        inputs = gradient[None, queries], q[None, queries], k[None, keys], v[None, keys]
        (dq[queries],), (dk[keys],), (dv[keys],), _ = own.backward(
            *inputs, out[None, queries], logsumexp[None, :, queries]
        )
    return dq, dk, dv, torch.zeros_like(logsumexp)


def _rotated(tensor: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    half, result = cos.shape[-1], tensor.clone()
    first, second = (
        (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else (slice(half), slice(half, 2 * half))
    )
    cos, sin = cos[positions, None].float(), sin[positions, None].float()
    result[..., first] = tensor[..., first] * cos - tensor[..., second] * sin
    result[..., second] = tensor[..., first] * sin + tensor[..., second] * cos
    return result


def _positions(start: int, tensor: Tensor) -> Tensor:
    return tensor.new_tensor(range(start, start + tensor.shape[1]), dtype=torch.int64)


@kernel
def fwd_kvcache(q: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    k, v, lengths, cos, sin, rows, padding, table, slopes, out, scale, *mask, interleaved = rest[:16]
    attention = _attention(slopes, 0.0, scale, *mask)
    refusals.check(q, k_cache, v_cache, slopes, attention.softcap, 0.0)
    refusals.check_indices(q, seqlens_k=lengths, cache_batch_idx=rows, leftpad_k=padding, block_table=table)
    results = []
    for row in range(len(q)):
        slot, query = row if rows is None else int(rows[row]), q[None, row]
        end = None if lengths is None else int(lengths[row])
        if k is not None and end is not None:
            key, positions = k[None, row], _positions(end, k)
            if cos is not None:
                own = _positions(end, q)  # without a mask, every query stands at the first new position
                query = _rotated(query, cos, sin, own if max(attention.window) >= 0 else own[:1], interleaved)
                key = _rotated(key, cos, sin, positions, interleaved)
            page = k_cache.shape[1]
            at = (slot, positions) if table is None else (table[row].long()[positions // page], positions % page)
            k_cache[at], v_cache[at], end = key[0], v[row], end + k.shape[1]
        seen = slice(0 if padding is None else int(padding[row]), end)
        keys, values = (
            (cache[None, slot] if table is None else _paged(cache, table[None, row]))[:, seen]
            for cache in (k_cache, v_cache)
        )
        results.append(_for_row(attention, row).forward(query, keys, values))
    result, logsumexp = map(torch.cat, zip(*results, strict=True))
    return _into(out, result), logsumexp
