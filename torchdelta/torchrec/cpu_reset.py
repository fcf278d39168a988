"""What fbgemm's CPU build lacks for a managed collision table to evict."""

from __future__ import annotations

from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
)

from torchdelta.torchrec.optimizers import states_of


def supply_cpu_reset() -> None:
    """Gives fbgemm the reset of evicted rows, for which its CPU build has no kernel."""
    if torch._C._dispatch_has_kernel_for_dispatch_key("fbgemm::reset_weight_momentum", "CPU"):
        return
    original = SplitTableBatchedEmbeddingBagsCodegen.reset_embedding_weight_momentum

    def reset(
        self: Any,
        pruned_indices: torch.Tensor,
        pruned_indices_offsets: torch.Tensor,
        logical_table_ids: torch.Tensor,
        buffer_ids: torch.Tensor,
    ) -> None:
        if self.current_device.type != "cpu" or (
            self.optimizer != EmbOptimType.EXACT_ROWWISE_ADAGRAD  # For the others it does nothing.
        ):
            return original(
                self, pruned_indices, pruned_indices_offsets, logical_table_ids, buffer_ids
            )
        weights, ends = self.split_embedding_weights(), pruned_indices_offsets.tolist()
        for table, buffer in zip(logical_table_ids.tolist(), buffer_ids.tolist(), strict=True):
            rows = pruned_indices[ends[buffer] : ends[buffer + 1]]
            # Through `.data`, since the kernel that this stands for bumps no version counter.
            weights[table].data[rows] = 0
            states_of(self)[table]["sum"].data[rows] = 0

    SplitTableBatchedEmbeddingBagsCodegen.reset_embedding_weight_momentum = reset
