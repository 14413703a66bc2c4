"""Training with other people's trainers, on FOLDER/model.

python trainers.py transformers|fabric FOLDER [OPTION...]
"""

import sys

import torch
import transformers

IDS = torch.randint(512, (64, 32), generator=torch.Generator().manual_seed(0))
ROWS = [
    {"input_ids": ids, "labels": ids.where(torch.arange(32) >= ids[0] % 24, -100)} for ids in IDS
]


def with_transformers(model, folder, *options):
    arguments = transformers.TrainingArguments(
        f"{folder}/out",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        max_steps=5,
        warmup_steps=1,
        learning_rate=1e-3,
        weight_decay=0.1,
        save_steps=2,
        bf16=True,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=ROWS)
    trainer.train(f"{folder}/out/checkpoint-2" if "resume" in options else None)


def with_fabric(model, folder, precision):
    from lightning_fabric import Fabric

    fabric = Fabric(accelerator="cpu", strategy="ddp", devices=2, precision=precision)
    fabric.launch()
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), 1e-2))
    for i, batch in enumerate(fabric.setup_dataloaders(torch.utils.data.DataLoader(ROWS[:32], 2))):
        with fabric.no_backward_sync(model, enabled=i % 2 == 0):
            fabric.backward(model(**batch).loss / 2)
        if i % 2:
            fabric.clip_gradients(model, optimizer, max_norm=1.0)
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    kind, folder, *options = sys.argv[1:]
    model = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/model")
    globals()[f"with_{kind}"](model.train(), folder, *options)
