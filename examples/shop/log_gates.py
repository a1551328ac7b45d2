from lightning import Callback


class LogGates(Callback):
    def on_validation_epoch_end(self, trainer, module):
        names, gates = trainer.datamodule.encoder.names, module.scored_net.gate_logits.sigmoid()
        module.log_dict({f"gates/{name}": gate for name, gate in zip(names, gates, strict=True)})
