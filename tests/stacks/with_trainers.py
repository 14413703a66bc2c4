"""Training with TRL, PEFT and Lightning, on one rank or two."""

import tempfile
from functools import partial

import bitsandbytes
import driver
import lightning
import peft
import torch
import transformers
import trl
from datasets import Dataset
from decoder import LENGTH, WORDS, Decoder, batch, cross_entropy
from driver import WORLD
from tokenizers import Tokenizer, models
from torch import nn


def in_four_bits(model):
    for name, layer in list(model.model.named_modules()):
        if isinstance(layer, nn.Linear):
            sizes = layer.in_features, layer.out_features
            new = bitsandbytes.nn.Linear4bit(*sizes, False, torch.float32, quant_type="nf4")
            new.load_state_dict(layer.state_dict())
            model.model.set_submodule(name, new.to("cpu"))
    model.is_loaded_in_4bit = True
    return model


def adapters(base=lambda model: model, **settings):
    transformers.set_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=WORDS, num_hidden_layers=2, use_cache=False, **sizes
    )
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(WORDS)}, unk_token="w0"))
    with tempfile.TemporaryDirectory() as folder:
        arguments = trl.SFTConfig(
            folder,
            use_cpu=True,
            bf16=True,
            max_steps=4,
            learning_rate=1e-2,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            report_to="none",
            save_strategy="no",
            disable_tqdm=True,
            ddp_backend="gloo" if WORLD > 1 else None,
            ddp_find_unused_parameters=False,
        )
        trainer = trl.SFTTrainer(
            base(transformers.AutoModelForCausalLM.from_config(config)),
            arguments,
            train_dataset=Dataset.from_dict({"input_ids": torch.randint(3, WORDS, (64, LENGTH))}),
            processing_class=transformers.PreTrainedTokenizerFast(
                tokenizer_object=words, eos_token="w2", pad_token="w0"
            ),
            peft_config=peft.LoraConfig(
                r=8, target_modules="all-linear", task_type="CAUSAL_LM", **settings
            ),
        )
        trainer.train()
    return [weight for weight in trainer.model.parameters() if weight.requires_grad]


class Module(lightning.LightningModule):
    def __init__(self, trained):
        super().__init__()
        self.model, self.trained = Decoder(), trained

    def training_step(self, pair, _):
        return cross_entropy(self.model(pair[0]), pair[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.model.get_submodule(self.trained).parameters(), 1e-2)


def with_lightning(trained=""):
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=WORLD,
        strategy="ddp" if WORLD > 1 else "auto",
        precision="bf16-mixed",
        max_steps=4,
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        barebones=True,
    )
    data = torch.utils.data.TensorDataset(*batch(0, rows=128))
    trainer.fit(module := Module(trained), torch.utils.data.DataLoader(data, batch_size=4))
    return module.parameters()


RUNS = {
    "lora": partial(adapters, lora_dropout=0.1),
    "dora": partial(adapters, use_dora=True),
    "qlora": partial(adapters, in_four_bits),
    "lightning": with_lightning,
    "fault-lightning": partial(with_lightning, "blocks"),
}

if __name__ == "__main__":
    driver.main(RUNS)
