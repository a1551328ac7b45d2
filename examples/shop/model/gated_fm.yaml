name: gated_fm
_target_: gated_fm.GatedFM
embed_dim: 8
sparsity: 0.01
training:
  lr: 0.03
  embedding_l2: 1.0e-5
