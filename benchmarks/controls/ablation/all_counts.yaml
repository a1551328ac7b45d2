# @package _global_
data:
  combinations: 8
  min_group: 1
