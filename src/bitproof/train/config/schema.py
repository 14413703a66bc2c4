"""The keys that are honoured, with their types and defaults. Names are axolotl's."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from bitproof.files import expand_user
from bitproof.train.config.optimizer_names import OptimizerName


def _whole(value: Any) -> Any:
    """Lets an integer be written with an exponent, as in `1e3`."""
    try:
        return int(float(value)) if "e" in value.lower() and float(value).is_integer() else value
    except (AttributeError, ValueError):
        return value


def _spellings(**means: object) -> BeforeValidator:
    """Lower-cases a string, and replaces each of the given words with the value that it means."""
    return BeforeValidator(lambda v: means.get(v.lower(), v.lower()) if isinstance(v, str) else v)


def _typed(value: Any) -> Any:
    """Gives a type to a value that no key gives one: a switch, a whole number, or text."""
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"-?[0-9]{1,18}", value):
        return int(value)
    return {"true": True, "false": False}.get(value.lower(), value)


Natural = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_whole)]
Count = Annotated[Natural, Field(gt=0)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[Amount, Field(gt=0)]
Ratio = Annotated[Amount, Field(le=1)]
Beta = Annotated[Amount, Field(lt=1)]
Auto = Annotated[bool, _spellings(auto=True)]
Names = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
Location = Annotated[Path, AfterValidator(expand_user)]
Upper = BeforeValidator(lambda v: v.upper() if isinstance(v, str) else v)
Strategy = Annotated[Literal["no", "epoch", "steps"], _spellings(false="no", off="no")]
Ends = Literal["turn", "all", "last", "none"]
_FP8 = _spellings(fp8="float8_e4m3fn", float8="float8_e4m3fn")


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=())


class Dataset(Section):
    path: str
    type: Literal["alpaca", "chat_template", "completion"] | None = None  # default: tokenized
    name: str | list[str] | None = None
    revision: str | None = None
    split: str = "train"
    data_files: Names = []
    ds_type: Literal["json", "csv", "parquet", "text", "arrow"] | None = None
    field: str = "text"
    field_messages: str = "messages"
    field_tools: str = "tools"
    field_thinking: str = "reasoning_content"
    template_thinking_key: str = "reasoning_content"
    split_thinking: bool = False
    drop_system_message: bool = False
    message_property_mappings: dict[str, str] = {}
    message_field_role: str = "role"
    message_field_content: str = "content"
    message_field_training: str | None = None
    roles: dict[str, Names] = {"user": ["human"], "assistant": ["gpt"]}
    roles_to_train: Names = ["assistant"]
    train_on_eos: Ends = "turn"
    train_on_eot: Ends | None = None  # default: as train_on_eos
    chat_template: str | None = None
    chat_template_jinja: str | None = None


class HeldOutDataset(Dataset):
    split: str = "test"


class PretrainingDataset(Dataset):
    type: Literal["pretrain", "completion"] = "pretrain"  # type: ignore[assignment]
    skip: Natural = 0  # rows


class Qat(Section):
    weight_dtype: Annotated[Literal["int4", "float8_e4m3fn", "nvfp4", "mxfp4"], _FP8]
    activation_dtype: Annotated[Literal["int8", "float8_e4m3fn", "nvfp4", "mxfp4"] | None, _FP8] = (
        None
    )
    group_size: Count = 32
    fake_quant_after_n_steps: Natural = 0


class Dequantize(Section):
    dequantize: bool = False


class SpecialTokens(Section):
    bos_token: str | None = None
    eos_token: str | None = None
    pad_token: str | None = None
    unk_token: str | None = None
    additional_special_tokens: Names = []


class Recompute(Section):
    use_reentrant: bool = False


class Fsdp(Section):
    auto_wrap_policy: Annotated[
        Literal["TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP", "NO_WRAP"], Upper
    ] = "TRANSFORMER_BASED_WRAP"
    transformer_layer_cls_to_wrap: Names = []  # default: the model's own decoder layer
    min_num_params: Count = 100_000_000
    reshard_after_forward: bool = True
    offload_params: bool = False
    activation_checkpointing: bool = False
    cpu_ram_efficient_loading: bool = False
    state_dict_type: Annotated[Literal["FULL_STATE_DICT", "SHARDED_STATE_DICT"], Upper] = (
        "SHARDED_STATE_DICT"
    )


@dataclass(frozen=True)
class Rules:
    """How the keys are read, where no key says so. Only `migration.py` changes a default."""

    whole_epochs: bool = False  # an epoch's steps are rounded up, and "per epoch" counts epochs
    warmup_of_max_steps: bool = False  # warmup_ratio is a share of max_steps, and not of the epochs
    cosine_ends_early: bool = False  # cosine_constant_lr_ratio applies without a least rate
    bare_chats: bool = False  # a chat keeps only roles and contents, and one end token a turn
    infer_files: bool = False  # `datasets` guesses the types in a folder, and names match exactly
    rows_follow_type: bool = False  # even tokenized rows; and a long completion may be dropped
    quantize_experts: bool = True  # otherwise their routers are quantized


class Config(Section):
    base_model: str
    revision_of_model: str | None = None
    model_type: str = "AutoModelForCausalLM"
    cls_model_config: str = "AutoConfig"
    model_quantization_config: Literal["Mxfp4Config"] | None = None
    model_quantization_config_kwargs: Dequantize | None = None
    reinit_weights: bool = False
    unfrozen_parameters: Names = []  # default: all
    tokenizer_config: str | None = None
    tokenizer_type: str = "AutoTokenizer"
    trust_remote_code: bool = False
    special_tokens: SpecialTokens = SpecialTokens()
    tokens: Names = []
    resize_token_embeddings_to_32x: bool = False
    mean_resizing_embeddings: bool = False
    attn_implementation: Literal["sdpa", "eager"] | None = None  # default: the model's

    datasets: list[Dataset] = []
    pretraining_dataset: Annotated[list[PretrainingDataset], Field(max_length=1)] = []
    pretrain_multipack_attn: bool = False
    test_datasets: list[HeldOutDataset] = []
    val_set_size: Amount = 0
    shuffle_merged_datasets: bool = True
    curriculum_sampling: bool = False
    chat_template: str = "tokenizer_default"
    chat_template_jinja: str | None = None  # a template, or the path of one
    chat_template_kwargs: dict[str, Annotated[Any, BeforeValidator(_typed)]] = {}
    eot_tokens: Names = []
    train_on_inputs: bool = False
    sequence_len: Annotated[Count, Field(ge=2, le=2**24)] = 512
    excess_length_strategy: Literal["drop", "truncate", "raise"] | None = None
    sample_packing: bool = False
    sample_packing_sequentially: bool = False
    sample_packing_group_size: Count = 100_000
    sample_packing_bin_size: Count = 200
    eval_sample_packing: bool | None = None  # default: as in training
    pad_to_sequence_len: bool | None = None  # default: when packing
    pad_to_multiple_of: Annotated[Count, Field(le=2**24)] | None = None

    seed: Natural = 42
    num_epochs: Positive = 1
    max_steps: Annotated[Count | None, _spellings(**{"-1": None})] = None
    micro_batch_size: Count = 1
    gradient_accumulation_steps: Count = 1
    eval_batch_size: Count | None = None
    optimizer: OptimizerName = "adamw_torch_fused"
    learning_rate: Amount
    weight_decay: Amount = 0
    adam_beta1: Beta = 0.9
    adam_beta2: Beta = 0.999
    adam_epsilon: Positive = 1e-8
    max_grad_norm: Amount = 1
    lr_scheduler: Literal["cosine", "linear", "constant", "constant_with_warmup"] = "cosine"
    cosine_min_lr_ratio: Ratio = 0
    cosine_constant_lr_ratio: Ratio = 0
    warmup_steps: Natural | None = None
    warmup_ratio: Ratio | None = None
    use_eaft: bool = False
    eaft_alpha: Amount = 1
    eaft_k: Count = 20
    loss_watchdog_threshold: Positive | None = None
    loss_watchdog_patience: Count = 3

    bf16: Auto = True
    tf32: Auto = True
    deterministic: bool | None = None  # not an axolotl key. Default: off, but on in e2e-fp8
    fp8: bool = False
    recipe: str | None = None  # not an axolotl key
    backend: str = "bitproof"  # not an axolotl key
    fp8_enable_fsdp_float8_all_gather: bool = False
    qat: Qat | None = None
    torch_compile: Auto = False
    gradient_checkpointing: bool = False
    gradient_checkpointing_kwargs: Recompute = Recompute()
    fsdp_version: Annotated[int, Field(ge=1, le=2)] | None = None
    fsdp_config: Fsdp | None = None
    dp_shard_size: Count | None = None
    dp_replicate_size: Count | None = None

    output_dir: Location = Path("model-out")
    use_tensorboard: bool = False
    logging_steps: Positive | None = None
    eval_strategy: Strategy | None = None
    eval_steps: Positive | None = None
    evals_per_epoch: Natural | None = None
    save_strategy: Strategy | None = None
    save_steps: Positive | None = None
    saves_per_epoch: Natural | None = None
    save_total_limit: Natural = 4  # 0 keeps all
    save_first_step: bool = False
    save_only_model: bool = False
    resume_from_checkpoint: Location | None = None
    auto_resume_from_checkpoints: bool = False
    strict: bool = False

    _rules: Rules = Rules()

    @property
    def rules(self) -> Rules:
        return self._rules

    def under(self, rules: Rules, **keys: Any) -> "Config":
        """A copy with other rules, and with other values for `keys`."""
        config = self.model_copy(update=keys)
        config._rules = rules
        return config

    def data_sets(self) -> dict[str, Dataset]:
        """Every data set, by the name under which a message shows it."""
        keys = "datasets", "pretraining_dataset", "test_datasets"
        return {f"{key}[{i}]": data for key in keys for i, data in enumerate(getattr(self, key))}

    @property
    def fsdp(self) -> Fsdp:
        """Without FSDP in the config, every rank and every checkpoint holds the whole model."""
        return self.fsdp_config or Fsdp(state_dict_type="FULL_STATE_DICT")
