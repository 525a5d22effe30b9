groups:
  - name: guard-telemetry
    rules:
      - alert: GuardViolation
        # The second half catches a count that is above 0 at its first scrape, as a fatal hit may be.
        expr: |
          increase(guard_telemetry_violations_total[10m]) > 0
          or (guard_telemetry_violations_total > 0 unless guard_telemetry_violations_total offset 10m)
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.engine_id }} rank {{ $labels.rank }} had a value out of range at {{ $labels.site }}"
          remedy: >-
            Search the engine's log for "bounds-guard violation", which names the index, the value
            and the request, or run guard-telemetry incidents on its VLLM_E2_GUARD_LOG. In warn mode
            that request got wrong text; VLLM_E2_GUARD_MODE=abort fails it instead. Report the line
            to the engine's maintainers.

      - alert: GuardNotActive
        # The first series is the daemon's. The others also come from an engine's own /metrics.
        expr: |
          max by (instance, engine_id) (
            guard_telemetry_engine_guarded == bool 0
            or guard_telemetry_guard_active == bool 0
          ) > 0
          or max by (instance, engine_id) (guard_telemetry_protection_lost) > 0
          or max by (instance, engine_id) (guard_telemetry_reader_failing) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.engine_id }} has a rank that is not guarded"
          remedy: >-
            Run guard-telemetry doctor --url with the engine's address, and search its log for
            "bounds-guard". Check that VLLM_E2_GUARD_MODE is not off and that every node has the
            package. VLLM_E2_GUARD_REQUIRE=1 keeps an unguarded engine from starting.

      - alert: GpuHotWhileIdle
        expr: guard_telemetry_gpu_hot_idle == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} has not recovered, though its engine is idle"
          remedy: >-
            Run powerlog diagnose on that host. Check that VLLM_E2_GUARD_IDLE_TAIL is finite, that
            no health probe generates tokens, and that the clocks are not locked.

      - alert: EngineHung
        expr: guard_telemetry_engine_status{status="hung"} == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.engine_id }} began a step and has not ended it"
          remedy: >-
            Look in every rank's log for the first error, then restart the engine. If its steps
            really take that long, raise AGENTIC_ENGINE_HUNG_AFTER_S.

      - alert: EngineStateStoreDown
        expr: guard_telemetry_store_up == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "The daemon on {{ $labels.instance }} cannot read the engines' store"
          remedy: >-
            Run guard-telemetry state on that host, which prints the cause. Until the store is back,
            routers see no engine and violations show only in the engines' own logs and /metrics.
