# @package _global_
# The control: nothing changes.
{}
