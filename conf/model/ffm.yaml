name: ffm
_target_: afnlab.models.ffm.FFM
embed_dim: 10
pooling: attention  # or mean: how a sequence becomes one vector
training:
  lr: "${pick:{tuned: 0.01}}"
  embedding_l2: "${pick:{paper: 5e-6, tuned: {default: 5e-6, frappe: 1.6e-6}}}"
