"""Gives a run that began with version 1 of the trainer state the settings that it had then.

Some keys had other meanings there. With today's, its data and schedule would change on resuming.
"""

from bitproof.train.config.schema import Config, Rules

NOTE = "this run began in version 1, so it keeps the data and the schedule that it had there"
_VERSION_1 = Rules(
    whole_epochs=True,
    warmup_of_max_steps=True,
    cosine_ends_early=True,
    bare_chats=True,
    infer_files=True,
    rows_follow_type=True,
    quantize_experts=False,
)


def from_version_1(config: Config) -> Config:
    has_ratio = config.warmup_ratio is not None
    return config.under(
        _VERSION_1,
        shuffle_merged_datasets=config.shuffle_merged_datasets and len(config.datasets) > 1,
        curriculum_sampling=config.sample_packing and config.sample_packing_sequentially,
        warmup_steps=(config.warmup_steps or None) if has_ratio else config.warmup_steps,
        test_datasets=[
            data if "split" in data.model_fields_set else data.model_copy(update={"split": "train"})
            for data in config.test_datasets
        ],
    )
