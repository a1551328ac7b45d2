# @package _global_
data:
  combinations: 8
