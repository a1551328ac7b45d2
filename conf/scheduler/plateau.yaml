_target_: torch.optim.lr_scheduler.ReduceLROnPlateau
factor: 0.3
patience: 1
threshold: 0.0
monitor: null  # null: the task's monitored metric on the validation rows
mode: null     # null: the direction in which `monitor` improves
