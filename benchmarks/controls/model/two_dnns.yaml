# The control for AFN+: the same blend, with a second DNN in AFN's place.
defaults:
  - dnn@members.first
  - dnn@members.second
  - _self_

name: two_dnns
