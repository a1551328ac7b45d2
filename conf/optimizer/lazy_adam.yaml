# Updates, and decays, only the embedding rows that a batch uses.
defaults: [adam, _self_]
name: lazy_adam
_target_: afnlab.training.optim.lazy_adam.LazyAdam
