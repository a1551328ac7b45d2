# @package _global_
# A search for a baseline on Frappe, over the ranges in which AFN's settings were chosen.
defaults:
  - override /data: frappe
  - override /recipe: tuned

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      optimizer.lr: tag(log, interval(0.0006, 0.003))
      optimizer.embedding_l2: tag(log, interval(0.03, 0.2))
      model.dropout: 0.0,0.05,0.1
      model.embed_dim: 12,20,32
      model.width: 128,160,256
      model.depth: 2,3
