"""Every number in an engine's record, and the name under which Prometheus gets it.

One table serves all engines. A field that an engine does not have is null, and is not exported.
"""

from __future__ import annotations

from typing import NamedTuple


class Metric(NamedTuple):
    field: str
    name: str  # follows `guard_telemetry_engine_`; a counter's ends in `_total`
    help: str
    label: str | None = None  # where set, the field is an object, and its keys fill this label

    @property
    def is_counter(self) -> bool:
        return self.name.endswith("_total")


# fmt: off
LOAD = (
    Metric("num_running", "running_requests", "Requests in the batch"),
    Metric("num_waiting", "waiting_requests", "Requests in every waiting queue"),
    Metric("gpu_blocks_total", "kv_blocks", "KV cache blocks"),
    Metric("gpu_blocks_free", "kv_free_blocks", "KV cache blocks that no request holds"),
    Metric("gpu_kv_used_frac", "kv_used_ratio", "Share of the KV cache that requests hold"),
    Metric("pending_prefill_tokens", "pending_prefill_tokens",
           "Prompt tokens not yet computed, running and waiting"),
    Metric("ongoing_decode_tokens", "ongoing_decode_tokens",
           "Sum of the sequence lengths of the decoding requests"),
    Metric("num_prefilling", "prefilling_requests", "Running requests still in prefill"),
    Metric("max_prefill_remaining", "max_prefill_remaining_tokens",
           "The most tokens that one running prefill has left"),
)

SCHEDULER = (
    # Work done
    Metric("computed_tokens_total", "computed_tokens_total", "Prompt tokens computed"),
    Metric("cached_tokens_total", "cached_tokens_total", "Prompt tokens taken from a cache"),
    Metric("generated_tokens_total", "generated_tokens_total", "Tokens generated"),
    Metric("prefill_tokens_per_s", "prefill_tokens_per_second", "Recent prefill throughput"),
    Metric("decode_tokens_per_s", "decode_tokens_per_second", "Recent decode throughput"),
    Metric("prefix_cache_hit_frac", "prefix_cache_hit_ratio",
           "Share of recent prompt tokens taken from a cache"),
    # Steps
    Metric("steps_total", "steps_total", "Steps that ran the model"),
    Metric("busy_s_total", "busy_seconds_total", "Time with a step under way"),
    Metric("step_time_s", "step_duration_seconds", "Mean duration of the recent steps"),
    Metric("busy_frac", "busy_ratio", "Share of recent time with a step under way"),
    Metric("idle_s", "idle_duration_seconds", "Time since the last step, or 0 during one"),
    Metric("forward_s_total", "forward_seconds_total", "Time in forward passes", "mode"),
    Metric("forward_passes_total", "forward_passes_total", "Forward passes", "mode"),
    Metric("graph_passes_total", "graph_passes_total",
           "Forward passes that replayed a captured graph", "mode"),
    Metric("prefill_batch_requests", "prefill_batch_requests",
           "New requests in the last prefill batch"),
    Metric("prefill_batch_tokens", "prefill_batch_tokens",
           "Tokens computed in the last prefill batch"),
    Metric("prefill_batch_cached_tokens", "prefill_batch_cached_tokens",
           "Tokens taken from the cache in the last prefill batch"),
    Metric("decode_batch_requests", "decode_batch_requests", "Requests in the last decode batch"),
    # Capacity
    Metric("kv_pool_used_frac", "kv_pool_used_ratio",
           "Share of each KV pool in use: full, swa or mamba", "pool"),
    Metric("kv_tokens_capacity", "kv_capacity_tokens", "Tokens that the KV cache can hold"),
    Metric("kv_tokens_used", "kv_used_tokens", "Tokens of KV cache that requests hold"),
    Metric("request_slots", "request_slots", "The most requests that can run at once"),
    Metric("request_slots_used", "request_slots_used", "Request slots in use"),
    Metric("lora_slots", "lora_slots", "The most LoRA adapters that can run at once"),
    Metric("lora_slots_used", "lora_slots_used", "LoRA adapters that running requests use"),
    Metric("utilization_frac", "utilization_ratio", "The engine's own figure of its utilization"),
    Metric("load_tokens", "load_tokens", "Tokens held or queued, as the engine reports its load"),
    Metric("new_token_frac", "new_token_ratio",
           "Share of a request's token limit that the scheduler expects it to generate"),
    Metric("expert_balance_frac", "expert_balance_ratio",
           "Mean expert load over the highest; 1 is even"),
    # Requests held back
    Metric("preemptions_total", "preemptions_total", "Requests preempted or retracted"),
    Metric("num_paused", "paused_requests", "Requests held by a pause"),
    Metric("num_waiting_grammar", "grammar_waiting_requests", "Requests waiting for a grammar"),
    Metric("num_waiting_kv_transfer", "kv_transfer_waiting_requests",
           "Requests waiting for KV cache to arrive"),
    # Prefill and decode on separate engines
    Metric("disaggregation_queues", "disaggregation_requests",
           "Requests in each queue between prefill and decode", "queue"),
    Metric("kv_transfer_bytes_per_s", "kv_transfer_bytes_per_second",
           "Speed of the last KV transfer"),
    Metric("kv_transfer_latency_s", "kv_transfer_latency_seconds",
           "Duration of the last KV transfer"),
    # Speculative decoding
    Metric("spec_drafts_total", "spec_drafts_total", "Drafts verified, one per request and step"),
    Metric("spec_draft_tokens_total", "spec_draft_tokens_total", "Draft tokens proposed"),
    Metric("spec_accepted_tokens_total", "spec_accepted_tokens_total", "Draft tokens accepted"),
    Metric("spec_accept_length", "spec_accept_length_tokens",
           "Recent tokens gained per draft, with the bonus token"),
    Metric("spec_accept_frac", "spec_accept_ratio", "Share of recent draft tokens accepted"),
)
# fmt: on

METRICS = LOAD + SCHEDULER

# On the engine's own /metrics too, which a router may read twenty times a second.
_RECENT = ("prefill_tokens_per_s", "decode_tokens_per_s", "step_time_s", "busy_frac")
FOR_ROUTERS = LOAD + tuple(metric for metric in SCHEDULER if metric.field in _RECENT)
