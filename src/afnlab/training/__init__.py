"""Fitting: the LightningModule, its callbacks and loggers, and the ensemble of fitted nets."""
