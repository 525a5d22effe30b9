"""Tiny models, and the ways of serving them."""

from collections.abc import Callable
from dataclasses import dataclass, field

VOCABULARY = 256
DENSE = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 128,
}
SLIDING = DENSE | {
    "architectures": ["Gemma2ForCausalLM"],
    "model_type": "gemma2",
    "sliding_window": 16,
}
# vLLM keeps a convolution's state in a Mamba group, whose one block is as long as the context.
HYBRID = DENSE | {
    "architectures": ["Lfm2ForCausalLM"],
    "model_type": "lfm2",
    "layer_types": ["conv", "full_attention"],
    "block_multiple_of": 16,
    "conv_dim": 64,
    "block_dim": 64,
    "block_ff_dim": 64,
    "max_position_embeddings": 2**18,
}


@dataclass(frozen=True)
class Scenario:
    model: dict
    mode: str | None = "abort"  # in which a hit shows in the answer. None is the default mode.
    drafter: str | None = None  # vLLM's name of the method
    graphs: str = "FULL_DECODE_ONLY"
    compiled: bool = False  # by inductor, as vLLM does by default
    tokenizer: bool = False
    blocks: int | None = None  # else as many as fit on the device
    free_blocks: int = 500  # the others are held, as by other requests, so ids are large
    options: dict = field(default_factory=dict)
    env: dict = field(default_factory=dict)
    prepare: Callable = lambda: None  # in the engine's process, before it starts


# So the Mamba group has one block of 2**18 tokens, and its slots pass int32 from block 8,192.
_LONG_CONTEXT = {"enable_prefix_caching": False, "block_size": 64}
# Each has async scheduling, chunked prefill, padded batches and a cache that is nearly full.
SCENARIOS = {
    "dense": Scenario(
        DENSE, graphs="FULL_AND_PIECEWISE", env={"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}
    ),
    "compiled": Scenario(SLIDING, graphs="FULL_AND_PIECEWISE", compiled=True),
    "sliding": Scenario(SLIDING),
    "hybrid": Scenario(HYBRID, options=_LONG_CONTEXT),
    "hybrid_eagle": Scenario(HYBRID, drafter="eagle", options=_LONG_CONTEXT),
    "eagle": Scenario(DENSE, drafter="eagle"),
    "drafter": Scenario(DENSE, drafter="draft_model"),
}
