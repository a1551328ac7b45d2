model:
  embed_dim: 2
  depth: 1
  width: 8
  dropout: 0.3
  name: afn
  _target_: afnlab.models.afn.AFN
  positive: exp
  num_neurons: 3
data:
  seed: 0
  task: binary
  batch_size: auto
  numbers: bins
  bins: null
  min_count: null
  max_vocabulary: null
  combinations: 8
  group: null
  categorical: []
  numeric: []
  dates: []
  ignore: []
  path: null
  label: clicked
  positive: null
  split: random
  time: null
  decimal: null
  date_format: null
  negatives:
    column: null
    ratio: 2
    given: null
    attributes: null
  _target_: afnlab.data.module.TableData
  name: table
  columns: []
optimizer:
  name: adam
  _target_: torch.optim.Adam
  lr: 0.003
  embedding_l2: 0.01
  weight_decay: 0.0
  fused: true
recipe:
  name: tuned
  batch_size: auto
  numbers: bins
  patience: auto
  clip: null
  averaging: 0.9999
  smooth_bins: true
  self_tune: false
  calibrate: true
task:
  name: binary
  _target_: afnlab.tasks.Binary
trainer:
  max_epochs: 3
  accelerator: auto
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: auto
logger:
  name: csv
launcher:
  name: local
  jobs_per_gpu: 1
seed: 0
out: run
overwrite: false
gpus: null
trials: 30
