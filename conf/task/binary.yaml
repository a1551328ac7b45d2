defaults: [_base, _self_]

name: binary
_target_: afnlab.tasks.Binary
