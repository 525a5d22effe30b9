# kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [engine.yaml, daemon.yaml]
images:
  - { name: vllm-guarded, newName: registry.example.com/vllm-guarded, newTag: latest }
configMapGenerator:
  - name: guard-telemetry
    literals:
      - AGENTIC_ENGINE_STATE_URI=file:///run/guard-telemetry/state
      - VLLM_E2_GUARD_HISTORY_DIR=/run/guard-telemetry
