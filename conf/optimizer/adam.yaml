name: adam
_target_: torch.optim.Adam
lr: ${preset:lr}
# Weight decay: on the embedding tables, and on all other weights.
embedding_l2: ${preset:embedding_l2}
weight_decay: 0.0
fused: true
