model:
  embed_dim: 2
  depth: 1
  width: 4
  dropout: 0.2
  pooling: attention
  name: afn
  _target_: afnlab.models.afn.AFN
  positive: exp
  num_neurons: 2
data:
  seed: 0
  task: binary
  batch_size: auto
  numbers: piecewise
  folds: 2
  bins: 6
  min_count: null
  max_vocabulary: null
  combinations: null
  min_group: 3
  group: null
  user: user
  item: shop_id
  weight: w
  categorical: []
  numeric: []
  dates: []
  lists: []
  ignore:
  - at
  sequences: {}
  path: null
  join: []
  label: clicked
  positive: null
  split: auto
  shares:
  - 8
  - 1
  - 1
  time: at
  history: 3
  log: null
  decimal: null
  date_format: null
  negatives:
    column: null
    ratio: null
    test_ratio: null
    given: null
    attributes: null
  _target_: afnlab.data.datamodule.TableData
  name: table
  columns: []
optimizer:
  name: adam
  _target_: torch.optim.Adam
  lr: 0.005
  embedding_l2: 0.01
  weight_decay: 0.0
  fused: true
scheduler:
  _target_: null
recipe:
  name: tuned
  base: tuned
  batch_size: auto
  numbers: piecewise
  patience: auto
  clip: null
  averaging: 0.9999
  smooth_bins: true
  self_tune: false
  scale_l2: true
  folds: 2
  refit: false
  calibrate: true
task:
  loss: {}
  metrics: {}
  monitor: null
  name: binary
  _target_: afnlab.tasks.Binary
trainer:
  max_epochs: 3
  accelerator: auto
  devices: 1
  num_nodes: 1
  strategy: auto
  log_every_n_steps: 50
  precision: auto
module:
  _target_: afnlab.training.module.InteractionModule
callbacks: {}
logger:
  _target_: lightning.pytorch.loggers.CSVLogger
seed: 0
out: null
overwrite: false
gpus: null
trials: 30
init: null
