defaults: [_base, _self_]

name: regression
_target_: afnlab.tasks.Regression
