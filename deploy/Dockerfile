# From the checkout: docker build -f deploy/Dockerfile -t vllm-guarded .
ARG VLLM_VERSION=v0.35.0
FROM vllm/vllm-openai:${VLLM_VERSION}

COPY pyproject.toml README.md LICENSE /opt/guard-telemetry/
COPY guard_telemetry /opt/guard-telemetry/guard_telemetry
RUN uv pip install --system --no-cache '/opt/guard-telemetry[redis]'

ENV VLLM_E2_GUARD_REQUIRE=1
