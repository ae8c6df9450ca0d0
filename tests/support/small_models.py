"""Any architecture of transformers, built small with random weights, and inputs for it."""

import contextlib
import copy
import importlib.util
import inspect
import re

import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

BATCH, LENGTH, VOCABULARY = 2, 12, 96
MOST_PARAMETERS = 70_000_000

# The most that a config's field may be, by its name. These leave the widths alone.
SHALLOW = {
    r"(num_|n_)?(\w+_)?(hidden_)?layers?|depth|num_blocks": 2,
    r"(?!.*(position|speaker)).*vocab_size(_per_layer_input)?": VOCABULARY,
    r"\w*(intermediate_size|ffn_dim|d_ff|n_inner|ffn_hidden_size|mlp_dim)\w*": 32,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"n_group|topk_group": 1,
    r"sliding_window(_size)?|attention_chunk_size|local_attention": 4,
    r"(mamba_)?chunk_size": 16,
}
# These narrow it too, which not every architecture takes.
NARROW = SHALLOW | {
    r"(\w+_)?hidden_size|d_model|n_embd|embed_dim|emb_dim|hidden_dim|dim": 64,
    r"rotary_dim": 8,
    r"(\w+_)?(num_)?attention_heads|(num|n)_heads?": 4,
    r"(\w+_)?num_key_value_heads|num_kv_heads": 4,
}
FEW_HEADS = dict(NARROW)  # as wide as they were, which rotary sections may need
# For fields that some default configs leave empty, and their models need.
FILLED = {"vocab_size": VOCABULARY, "moe_intermediate_size": 32, "n_shared_experts": 1, "prediction_length": 4}
FILLED |= {"n_routed_experts": 4, "num_experts": 4, "num_experts_per_tok": 2, "top_k_experts": 2, "pad_token_id": 0}
PER_LAYER = re.compile(r"\w*(layer_types|layers_block_type|no_rope_layers|_per_layer|layer_rope_theta|indexer_types)")


def architectures():
    return sorted(configuration_auto.CONFIG_MAPPING_NAMES)


def model_class(kind):
    """The bare model, or where the auto classes list none, the plainest class that takes this config, or None."""
    if kind in modeling_auto.MODEL_MAPPING_NAMES:
        name = modeling_auto.MODEL_MAPPING_NAMES[kind]
        with contextlib.suppress(AttributeError):
            return getattr(transformers, name if isinstance(name, str) else name[0])
    config = transformers.CONFIG_MAPPING[kind]
    home = config.__module__.replace(".configuration_", ".modeling_")
    if not importlib.util.find_spec(home):
        return None
    module = importlib.import_module(home)
    classes = [
        member
        for member in vars(module).values()
        if isinstance(member, type) and getattr(member, "config_class", None) is config and "forward" in vars(member)
    ]
    return min(classes, key=lambda member: (not member.__name__.endswith("Model"), len(member.__name__)), default=None)


def small_configs(kind, **changes):
    """Ways to make the config, the smallest first. Derived fields are either derived anew, or kept and shortened."""
    make = transformers.CONFIG_MAPPING[kind]
    for limits in (NARROW, FEW_HEADS, SHALLOW):
        yield lambda limits=limits: make(**_changed_fields(make(), limits) | changes)
        yield lambda limits=limits: _shrunk_in_place(make(**changes), limits)
    deep = {pattern: most for pattern, most in NARROW.items() if "layers" not in pattern}
    yield lambda: _shrunk_in_place(make(**changes), deep)
    yield lambda: make(**changes)


def _changed_fields(config, limits):
    changes, fields, keep_head_dim = {}, vars(config), limits is FEW_HEADS
    for name, value in fields.items():
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = _shrunk_in_place(copy.deepcopy(value), limits)
        elif value is None and name in FILLED:
            changes[name] = FILLED[name]
        elif type(value) is int and re.fullmatch(r"\w+_token_(id|index)|pad_index", name) and value >= VOCABULARY:
            changes[name] = VOCABULARY - 1 - len(changes) % 16
        elif type(value) is int:
            most = next((most for pattern, most in limits.items() if re.fullmatch(pattern, name)), value)
            if most < value:
                changes[name] = most
    heads, kv_heads = fields.get("num_attention_heads"), fields.get("num_key_value_heads")
    if "num_attention_heads" in changes and type(kv_heads) is int and 1 < kv_heads < heads:
        changes["num_key_value_heads"] = 2
    if keep_head_dim and heads and "hidden_size" in changes:
        changes["hidden_size"] = fields["hidden_size"] // heads * changes.get("num_attention_heads", heads)
    layers = changes.get("num_hidden_layers")
    for name, value in fields.items():
        if layers and isinstance(value, list) and value and PER_LAYER.fullmatch(name):
            kinds = [kind for at, kind in enumerate(value) if kind not in value[:at]]
            changes[name] = (kinds * layers)[:layers]
    rope = fields.get("rope_parameters")
    if limits is NARROW and isinstance(rope, dict) and "rope_theta" in rope and _has_rotary_sections(config):
        now = fields | changes
        head_dim = now.get("head_dim") or now["hidden_size"] // now.get("num_attention_heads", 1)
        pairs = int(head_dim * rope.get("partial_rotary_factor", 1)) // 2
        changes["rope_parameters"] = rope | {"mrope_section": [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]}
    if "num_kv_shared_layers" in fields:
        changes["num_kv_shared_layers"] = 0
    return changes


def _has_rotary_sections(config):
    return "mrope_section" in (getattr(config, "ignore_keys_at_rope_validation", None) or ())


def _shrunk_in_place(config, limits):
    vars(config).update(_changed_fields(config, limits))
    return config


def count_parameters(model, config, implementation):
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in model(_with(config, implementation)).parameters())


def _with(config, implementation):
    config = copy.deepcopy(config)
    config._attn_implementation = implementation
    return config


def build(model, config, implementation):
    """With weights large enough that a wrong mask shows, and no gate that starts shut."""
    torch.manual_seed(0)
    built = model(_with(config, implementation)).float().eval()
    with torch.no_grad():
        for parameter in built.parameters():
            if parameter.is_floating_point() and parameter.ndim == 2:
                parameter.normal_(std=parameter.shape[-1] ** -0.5)
            elif parameter.is_floating_point() and not (parameter.isfinite().all() and parameter.any()):
                parameter.normal_(std=0.2)
    return built


def input_sets(model):
    """Guesses at the model's inputs from the names of its arguments, the fullest first."""
    names, config = inspect.signature(model.forward).parameters, model.config
    generator = torch.Generator().manual_seed(2)

    def random(*shape):
        return torch.randn(shape, generator=generator)

    def field(*choices, default=None):
        for owner in (*(getattr(config, f"{part}_config", None) for part in ("vision", "audio", "encoder")), config):
            for name in choices:
                if value := getattr(owner, name, None):
                    return value
        return default

    text = {}
    for name in ("input_ids", "decoder_input_ids"):
        if name in names:
            text[name] = torch.randint(4, 20, (BATCH, LENGTH), generator=generator)
            end = getattr(config.get_text_config(), "eos_token_id", None)  # some pool there, or at the highest id
            text[name][:, LENGTH // 2] = end if isinstance(end, int) and end > 20 else 20
    size = field("image_size", default=64)
    size = (size, size) if isinstance(size, int) else tuple(size)[-2:]
    image = (field("num_channels", default=3), *size)
    frames, bins = (
        field("num_frames", default=2),
        field("num_mel_bins", "input_feat_per_channel", "feature_size", default=80),
    )
    width = field("hidden_size", "d_model", default=64)
    patch = field("patch_size", default=14)
    patch_values = (
        field("in_channels", default=3) * field("temporal_patch_size", default=1) * patch**2
        if isinstance(patch, int)
        else 1
    )
    others = {
        "pixel_values": [(BATCH, *image), (BATCH, frames, *image), (32, patch_values)],
        "pixel_values_videos": [(BATCH, frames, *image)],
        "input_values": [(BATCH, 4000), (BATCH, 1, 4000), (BATCH, field("max_length", default=64), bins)],
        "input_features": [
            (BATCH, 64, field("feature_projection_input_dim", default=bins)),
            (BATCH, 64, 128),
            (BATCH, bins, 2 * field("max_source_positions", default=32)),
        ],
        "past_values": [(BATCH, field("context_length", default=32), field("num_input_channels", default=1))],
        "hidden_states": [(BATCH, LENGTH, width), (32, patch_values)],
        "inputs_embeds": [] if text else [(BATCH, LENGTH, width)],
    }
    needed = {"grid_thw": torch.tensor([[1, 4, 4], [1, 4, 4]]), "input_features_mask": torch.ones(BATCH, 64).long()}
    needed = {name: value for name, value in needed.items() if name in names and not text}
    for name, shapes in others.items():
        for shape in shapes if name in names else ():
            if torch.Size(shape).numel() < 5_000_000:
                yield text | needed | {name: random(*shape)}
    if "spatial_shapes" in names:
        patches = {"pixel_values": random(BATCH, 16, patch_values), "pixel_attention_mask": torch.ones(BATCH, 16)}
        patches["pixel_attention_mask"][0, 12:] = 0
        yield text | patches | {"spatial_shapes": torch.tensor([[3, 4], [4, 4]])}
    if "cross_attention_states" in names:
        yield text | {"cross_attention_states": random(BATCH, 7, width)}
    if text:
        yield text
    if "bbox" in names:
        yield text | {"bbox": torch.zeros(BATCH, LENGTH, 4, dtype=torch.long)}
