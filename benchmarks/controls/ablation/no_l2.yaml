# @package _global_
optimizer:
  embedding_l2: 0.0
