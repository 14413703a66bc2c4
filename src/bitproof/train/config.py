"""The keys that are honoured, with their types and defaults. Names are axolotl's."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from bitproof.train.paths import expand_user


def _whole(value: Any) -> Any:
    """Lets an integer be written with an exponent, as in `1e3`."""
    try:
        return int(float(value)) if "e" in value.lower() and float(value).is_integer() else value
    except (AttributeError, ValueError):
        return value


def _spellings(**means: object) -> BeforeValidator:
    """Lower-cases a string, and replaces each of the given words with the value that it means."""
    return BeforeValidator(lambda v: means.get(v.lower(), v.lower()) if isinstance(v, str) else v)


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


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=())


class Dataset(Section):
    path: str
    type: Literal["alpaca", "chat_template", "completion"]
    name: str | None = None
    revision: str | None = None
    split: str = "train"
    data_files: Names = []
    ds_type: Literal["json", "csv", "parquet", "text", "arrow"] | None = None
    field: str = "text"
    field_messages: str = "messages"
    message_property_mappings: dict[Literal["role", "content"], str] = {}
    message_field_role: str = "role"
    message_field_content: str = "content"
    roles: dict[str, Names] = {"user": ["human"], "assistant": ["gpt"]}
    roles_to_train: Names = ["assistant"]
    train_on_eos: Literal["turn", "all", "last", "none"] = "turn"
    chat_template: str | None = None
    chat_template_jinja: str | None = None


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


class Config(Section):
    base_model: str
    revision_of_model: str | None = None
    model_type: str = "AutoModelForCausalLM"
    tokenizer_config: str | None = None
    tokenizer_type: str = "AutoTokenizer"
    trust_remote_code: bool = False
    special_tokens: SpecialTokens = SpecialTokens()
    tokens: Names = []
    attn_implementation: Literal["sdpa", "eager"] = "sdpa"

    datasets: Annotated[list[Dataset], Field(min_length=1)]
    test_datasets: list[Dataset] = []
    val_set_size: Amount = 0
    shuffle_merged_datasets: bool = True
    chat_template: str = "tokenizer_default"
    chat_template_jinja: str | None = None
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

    seed: Natural = 42
    num_epochs: Positive = 1
    max_steps: Annotated[Count | None, _spellings(**{"-1": None})] = None
    micro_batch_size: Count = 1
    gradient_accumulation_steps: Count = 1
    eval_batch_size: Count | None = None
    optimizer: Literal["adamw_torch_fused", "adamw_torch", "sgd"] = "adamw_torch_fused"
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
    loss_watchdog_threshold: Positive | None = None
    loss_watchdog_patience: Count = 3

    bf16: Auto = True
    tf32: Auto = True
    fp8: bool = False
    recipe: str | None = None  # not an axolotl key
    backend: str = "bitproof"  # not an axolotl key
    fp8_enable_fsdp_float8_all_gather: bool = False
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

    @property
    def fsdp(self) -> Fsdp:
        """Without FSDP in the config, every rank and every checkpoint holds the whole model."""
        return self.fsdp_config or Fsdp(state_dict_type="FULL_STATE_DICT")
