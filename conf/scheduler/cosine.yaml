# Falls to zero over T_max epochs, so set trainer.max_epochs to about the length of the fit.
_target_: torch.optim.lr_scheduler.CosineAnnealingLR
T_max: ${trainer.max_epochs}
eta_min: 0.0
interval: epoch
