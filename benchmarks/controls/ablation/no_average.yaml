# @package _global_
recipe:
  averaging: 0.0
