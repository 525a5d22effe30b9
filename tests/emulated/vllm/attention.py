"""Paged attention in torch, in place of vLLM's kernel, which needs tensor cores.

It reads what that kernel reads, so a bad block id fails, and a wrong slot changes the answer.
"""

import torch

from tests.emulated import device


def unified_attention(q, k, v, out, cu_seqlens_q, seqused_k, block_table, window_size, **_):
    tensors = [device.on_host(t) for t in (q, k, v, out, cu_seqlens_q, seqused_k, block_table)]
    device.launch(lambda: _attend(*tensors, reach=window_size[0]))


def _attend(queries, keys, values, out, starts, seq_lens, table, reach):
    block_size, starts = keys.shape[1], starts.tolist()
    for row, seq_len in enumerate(seq_lens.tolist()):
        tokens = slice(starts[row], starts[row + 1])
        count = len(queries[tokens])
        if not 0 < count <= seq_len:
            continue  # padding
        first = max(0, seq_len - count - reach) if reach >= 0 else 0
        read = torch.arange(first, seq_len)
        blocks, offsets = table[row, read // block_size], read % block_size
        assert blocks.min() >= 0, f"attention reads block {blocks.min()}"
        behind = read[-count:, None] - read
        visible = (behind >= 0) & (behind <= (reach if reach >= 0 else seq_len))
        by_head = [
            t.transpose(0, 1)
            for t in (queries[tokens], keys[blocks, offsets], values[blocks, offsets])
        ]
        attended = torch.nn.functional.scaled_dot_product_attention(*by_head, visible)
        out[tokens] = attended.transpose(0, 1)
