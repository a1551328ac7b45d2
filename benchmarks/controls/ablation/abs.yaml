# @package _global_
model:
  positive: abs
