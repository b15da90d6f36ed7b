"""The arithmetic and the checks that the fused kernels share."""

import math

import torch

VECTOR_BYTES = 16
MAX_SCORES_AT_ONCE = 2**22


def require(condition, message):
    if not condition:
        raise RuntimeError(message)


def require_aligned(name, tensor):
    """Rows are loaded 16 bytes at a time, so every row has to start on such a boundary."""
    require(tensor.stride(-1) == 1, f"{name} must have a contiguous last dimension")
    steps = [stride for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size > 1]
    require(
        all(step * tensor.itemsize % VECTOR_BYTES == 0 for step in (tensor.storage_offset(), *steps)),
        f"{name} is not correctly aligned: offset {tensor.storage_offset()}, strides {tensor.stride()}",
    )


def require_lengths(name, lengths, count):
    require(lengths.dtype is torch.int32, f"{name} must have dtype int32")
    require(
        lengths.shape == (count,) and lengths.is_contiguous(),
        f"{name} must be contiguous, of shape ({count})",
    )


def sequences(starts_q, starts_k, used_k, num_queries, num_keys):
    """The (query slice, key slice) of each sequence in a packed batch."""
    starts_q, starts_k = starts_q.tolist(), starts_k.tolist()
    for row, start in enumerate(starts_k[:-1]):
        end = starts_k[row + 1] if used_k is None else start + int(used_k[row])
        require(
            0 <= start <= end <= num_keys and 0 <= starts_q[row] <= starts_q[row + 1] <= num_queries,
            f"CUDA error: an illegal memory access was encountered (sequence {row} is out of bounds)",
        )
        yield slice(starts_q[row], starts_q[row + 1]), slice(start, end)


def attend(query, key, value, scale, *, empty_lse, bias=None, lowest=None, highest=None):
    """Attention over `[batch, tokens, heads, width]`, giving that and an LSE of `[batch, heads, tokens]`.

    Query `i` sees key `j` if `lowest <= j - i <= highest`. One that sees none gives zeros and `empty_lse`.
    """
    batch, num_queries, num_heads, width = query.shape
    num_keys, num_kv_heads = key.shape[1:3]
    output = query.new_empty(batch, num_queries, num_heads, value.shape[-1])
    lse = query.new_empty(batch, num_heads, num_queries, dtype=torch.float32)
    if query.is_meta:
        return output, lse

    scale = width**-0.5 if scale is None else scale
    key, value = key.float().permute(0, 2, 3, 1), value.float().transpose(1, 2)
    step = max(1, MAX_SCORES_AT_ONCE // max(1, batch * num_heads * num_keys))
    for start in range(0, num_queries, step):
        rows = slice(start, min(start + step, num_queries))
        count = rows.stop - start
        grouped = (batch, num_kv_heads, num_heads // num_kv_heads * count)
        scores = query[:, rows].float().transpose(1, 2).reshape(*grouped, width) @ key * scale
        scores = scores.view(batch, num_heads, count, num_keys)
        if bias is not None:
            scores += bias[:, :, rows]
            # The kernels work in base 2, where the lowest float32 or bfloat16 overflows to minus infinity.
            scores.masked_fill_((scores * math.log2(math.e)).isneginf(), -math.inf)
        distance = torch.arange(num_keys) - torch.arange(start, rows.stop)[:, None]
        if lowest is not None:
            scores.masked_fill_(distance < lowest, -math.inf)
        if highest is not None:
            scores.masked_fill_(distance > highest, -math.inf)

        total = scores.logsumexp(-1)
        sees_nothing = total.isneginf()
        weights = scores.softmax(-1).masked_fill_(sees_nothing[..., None], 0)
        mixed = weights.view(*grouped, num_keys) @ value
        output[:, rows] = mixed.view(batch, num_heads, count, value.shape[-1]).transpose(1, 2)
        lse[:, :, rows] = total.masked_fill_(sees_nothing, empty_lse)
    return output, lse
