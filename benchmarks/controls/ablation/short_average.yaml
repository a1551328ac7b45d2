# @package _global_
recipe:
  averaging_span: 0.11
