# For W&B agents: `wandb sweep sweeps/wandb/agent.yaml`, then `wandb agent ID` on each machine.
project: afnlab
program: run.py
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - logger=wandb
  - data=frappe  # as a parameter, it would replace the `data` section of the run's config
  - ${args_no_hyphens}
method: bayes
metric: {name: valid/auc, goal: maximize}
parameters:  # dotted keys, as on the command line
  optimizer.lr: {distribution: log_uniform_values, min: 0.0005, max: 0.01}
  optimizer.embedding_l2: {distribution: log_uniform_values, min: 0.001, max: 0.3}
  model.num_neurons: {values: [16, 32, 64]}
