name: adagrad
_target_: torch.optim.Adagrad
lr: 0.05
embedding_l2: ${preset:embedding_l2}
weight_decay: 0.0
