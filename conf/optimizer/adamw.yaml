# Decay is decoupled here, so a given `embedding_l2` is far weaker than under Adam.
defaults: [adam, _self_]
name: adamw
_target_: torch.optim.AdamW
