from gated_fm import GatedFM
from lightning import Trainer
from sqlite_data import SQLiteData

from afnlab.training.module import InteractionModule

data = SQLiteData(database="shop.db", query="SELECT * FROM impressions", label="clicked")
module = InteractionModule(GatedFM(data.field_sizes, embed_dim=8, sparsity=0.01))
trainer = Trainer(max_epochs=5)
trainer.fit(module, datamodule=data)
trainer.test(module, datamodule=data)
