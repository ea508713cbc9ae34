"""Lightning, with a metric of torchmetrics and a moving average. Usage: with_lightning.py MODEL FOLDER [resume]"""

import json
import sys
from pathlib import Path

import lightning
import torch
import torchmetrics
import transformers
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from torch.utils.data import DataLoader

name, folder, *resume = sys.argv[1:]
lightning.seed_everything(0)
rows = torch.randint(100, (9, 12))


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
        self.rows = torchmetrics.SumMetric()

    def training_step(self, ids):
        return self.model(input_ids=ids, labels=ids).loss

    def validation_step(self, ids):
        self.rows.update(len(ids))
        self.log("rows", self.rows)
        self.log("loss", self.model(input_ids=ids, labels=ids).loss, sync_dist=True, batch_size=len(ids))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3, eps=1e-4)


module = Module()
saving = ModelCheckpoint(folder, "{step}", every_n_epochs=2, save_top_k=-1, enable_version_counter=False)
trainer = lightning.Trainer(max_epochs=4, logger=False, callbacks=[saving, EMAWeightAveraging(decay=0.5)])
loaders = DataLoader(rows[:4], batch_size=4), DataLoader(rows[4:], batch_size=2)  # an epoch is one step
trainer.fit(module, *loaders, ckpt_path=f"{folder}/step=2.ckpt" if resume else None)
if trainer.is_global_zero:
    module.model.save_pretrained(f"{folder}/final")
    Path(folder, "result.json").write_text(
        json.dumps([trainer.callback_metrics[key].item() for key in ("rows", "loss")])
    )
