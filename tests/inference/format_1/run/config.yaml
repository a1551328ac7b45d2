model:
  name: afn_plus
  members:
    afn:
      model:
        name: afn
        _target_: afnlab.models.afn.AFN
        embed_dim: 2
        positive: exp
        num_neurons: 2
        depth: 1
        width: 4
        dropout: 0.3
      optimizer:
        name: adam
        _target_: torch.optim.Adam
        lr: 0.05
        embedding_l2: 0.02
        weight_decay: 0.0
        fused: true
      recipe:
        name: tuned
        batch_size: auto
        numbers: bins
        patience: 8
        clip: null
        averaging: 0.995
        self_tune: false
        calibrate: true
    dnn:
      model:
        name: dnn
        _target_: afnlab.models.dnn.DNN
        embed_dim: 2
        depth: 1
        width: 4
        dropout: 0.3
      optimizer:
        name: adam
        _target_: torch.optim.Adam
        lr: 0.05
        embedding_l2: 0.01
        weight_decay: 0.0
        fused: true
      recipe:
        name: tuned
        batch_size: auto
        numbers: bins
        patience: 8
        clip: null
        averaging: 0.995
        self_tune: false
        calibrate: true
data:
  seed: 0
  task: binary
  batch_size: auto
  numbers: bins
  bins: null
  min_count: null
  max_vocabulary: null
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
recipe:
  name: tuned
  batch_size: auto
  numbers: bins
  patience: 8
  clip: null
  averaging: 0.995
  self_tune: false
  calibrate: true
task:
  name: binary
  _target_: afnlab.tasks.Binary
trainer:
  max_epochs: 2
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
out: runs/a
overwrite: false
gpus: null
trials: 30
