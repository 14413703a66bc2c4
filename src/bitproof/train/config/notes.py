"""Notes on keys that are honoured: where they have no effect, and where axolotl differs."""

from collections.abc import Iterator
from contextlib import suppress

from bitproof.errors import BadInput
from bitproof.train.config import keys
from bitproof.train.config.schema import Config
from bitproof.train.data import locations, templates

MEAN_OF_RANKS = (
    "the loss is the mean over the labelled tokens of all ranks. axolotl averages the ranks' own "
    "means, so on several ranks its losses and gradients differ"
)


def without_effect(config: Config) -> Iterator[str]:
    """Keys that have no effect, given the other keys."""
    held_out = config.val_set_size or config.test_datasets
    scheduled = config.eval_steps or config.evals_per_epoch or config.eval_strategy == "epoch"
    if held_out and not scheduled:
        yield "val_set_size: rows are held out, but only evals_per_epoch or eval_steps evaluates"
    if config.fsdp_config and config.fsdp_version != 2:
        yield "fsdp_version: FSDP2 runs in place of FSDP1"
    cosine = config.lr_scheduler == "cosine"
    no_floor = cosine and not config.cosine_min_lr_ratio
    for names, idle, why in (
        ("evals_per_epoch eval_steps", not held_out, "no rows are held out"),
        ("fp8_enable_fsdp_float8_all_gather", not config.fp8, "fp8 is off"),
        ("cosine_*", not cosine, "the schedule is not cosine"),
        ("cosine_constant_lr_ratio", no_floor, "as in axolotl, it needs cosine_min_lr_ratio"),
        ("warmup_*", config.lr_scheduler == "constant", "`constant` has no warm-up"),
        ("warmup_ratio", config.warmup_steps == 0, "as in axolotl, `warmup_steps: 0` overrides it"),
        ("adam_*", config.optimizer == "sgd", "the optimizer is sgd"),
        ("eaft_*", not config.use_eaft, "use_eaft is off"),
        ("save_steps saves_per_epoch", config.save_strategy == "no", "save_strategy is no"),
        ("pretrain_multipack_attn", not config.pretraining_dataset, "nothing is pretrained"),
    ):
        for name in sorted(config.model_fields_set):
            if idle and keys.matches(name, names) and getattr(config, name):
                yield f"{name}: no effect here: {why}"
    if all(data.type != "chat_template" for data in config.data_sets().values()):
        try:
            templates.choose(config, None, own="the tokenizer's")
        except BadInput as error:
            yield f"chat_template: no effect here: it is not saved with the tokenizer: {error}"


def differences(config: Config) -> Iterator[str]:
    """Keys for which axolotl would do something else."""
    if config.save_total_limit == 0:
        yield "save_total_limit: 0 keeps every checkpoint, where axolotl keeps 4"
    if config.sample_packing and config.micro_batch_size > 1:
        yield (
            "sample_packing: a micro batch is micro_batch_size rows of sequence_len. Under flash "
            "or flex attention, axolotl packs one row of their product, which holds other samples"
        )
    if config.pretraining_dataset and config.sample_packing and not config.pretrain_multipack_attn:
        yield (
            "pretrain_multipack_attn: packed documents never see each other, "
            "where axolotl lets them unless this key is on"
        )
    if config.optimizer == "muon":
        yield (
            "optimizer: muon is torch's, with Nesterov momentum and a rate multiplied by "
            "sqrt(max(1, rows / columns)). axolotl's Muon scales the rate differently"
        )
    owners = {"": config} | {f"{key}.": data for key, data in config.data_sets().items()}
    for prefix, owner in owners.items():
        if owner.chat_template_jinja and owner.chat_template not in (None, "jinja"):
            yield (
                f"{prefix}chat_template_jinja: it overrides `chat_template: "
                f"{owner.chat_template}`, where axolotl ignores it"
            )
    for key, data in config.data_sets().items():
        with suppress(BadInput):  # a missing file is reported as a problem
            if locations.split_names(data.split) != {"train"} and locations.is_one_table(data):
                yield (
                    f"{key}.split: {locations.without_secrets(data.path)} has no splits, so "
                    f"{data.split!r} is taken from all "
                    "of its rows, where axolotl refuses it"
                )
