name: sgd
_target_: torch.optim.SGD
lr: 0.1
momentum: 0.9
embedding_l2: ${preset:embedding_l2}
weight_decay: 0.0
