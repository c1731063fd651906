"""A decoder's linear layers, by their names in a checkpoint. Weights and adapters follow it."""

from typing import Literal, NamedTuple

from appliance.config.model import EMBEDDING, HEAD, DecoderSpec

Role = Literal["qkv", "query", "output", "gate_up", "down"]


class Joined(NamedTuple):
    """Modules with the same input, which run as one."""

    inputs: int
    parts: dict[str, int]  # The outputs of each.
    bias: bool = False


def projections(spec: DecoderSpec, index: int) -> dict[Role, Joined]:
    """Of one layer, without routed experts."""
    attention, hidden = spec.attention, spec.hidden_size
    q, kv = attention.heads * attention.head_dim, attention.kv_heads * attention.head_dim
    qkv = {"qkv_proj": q + 2 * kv} if spec.is_joined else {"q_proj": q, "k_proj": kv, "v_proj": kv}
    roles: dict[Role, Joined] = {}
    if latent := attention.latent:
        queries = attention.heads * (attention.head_dim - latent.rank + latent.plain_dim)
        qkv = {"q_a_proj": latent.query_rank} if latent.query_rank else {"q_proj": queries}
        qkv["kv_a_proj_with_mqa"], q = attention.head_dim, attention.heads * latent.value_dim
        if latent.query_rank:
            roles["query"] = Joined(latent.query_rank, {"self_attn.q_b_proj": queries})
    parts = {f"self_attn.{name}": outputs for name, outputs in qkv.items()}
    roles["qkv"] = Joined(hidden, parts, attention.qkv_bias)
    roles["output"] = Joined(q, {"self_attn.o_proj": hidden}, attention.output_bias)

    at, width = "mlp", spec.mlp.width
    if experts := spec.experts_of(index):
        at, width = f"mlp.{experts.shared_name}", experts.shared_width
    if width:
        parts = {f"{at}.gate_proj": width, f"{at}.up_proj": width}
        parts = {f"{at}.gate_up_proj": 2 * width} if spec.is_joined else parts
        roles["gate_up"] = Joined(hidden, parts, spec.mlp.bias)
        roles["down"] = Joined(width, {f"{at}.down_proj": hidden}, spec.mlp.bias)
    return roles


def adaptable_modules(spec: DecoderSpec) -> dict[str, tuple[int, int]]:
    """The (inputs, outputs) of each module that LoRA can change. Joined ones are neighbours."""
    vocabulary = spec.vocab_size, spec.hidden_size
    modules = {EMBEDDING: vocabulary, HEAD: vocabulary[::-1]}
    for index in range(spec.layers):
        for inputs, parts, _ in projections(spec, index).values():
            modules |= {f"model.layers.{index}.{name}": (inputs, n) for name, n in parts.items()}
    return modules


def packed_size(rank: int, inputs: int, outputs: int) -> int:
    """Elements that one module of an adapter takes, such that the next begins aligned."""
    return -(-rank * (inputs + outputs) // 16) * 16
