# @package _global_
defaults:
  - override /model: gated_fm
  - override /data: shop
  - override /scheduler: cosine

task:
  loss: {_target_: focal.FocalLoss, gamma: 2.0}
  metrics:
    average_precision: {_target_: torchmetrics.classification.BinaryAveragePrecision}
callbacks:
  gates: {_target_: log_gates.LogGates}
  lr: {_target_: lightning.pytorch.callbacks.LearningRateMonitor}
recipe:
  folds: 1
trainer:
  max_epochs: 12
