#!/usr/bin/env bash
# Takes every CPU figure, then writes the tables. Nothing else should run meanwhile.
set -euo pipefail
cd "$(dirname "$0")/.."
rm -f build/architectures*.json build/awkward*.json build/[ce]p.json build/pp*.json build/tp_cp*.json build/combinations*.jsonl
rm -f build/gpu_architectures*.json build/compact_architectures*.json
while read -r script; do
    echo "== $script"
    "${PYTHON:-python3}" benchmarks/$script </dev/null
done <<'LIST'
host.py --rounds 60
tensor_parallel.py --vocab 32000 --variants --rounds 11
tensor_parallel.py --experts 8 --dtype float32 --rounds 7
tensor_parallel.py --decode --dtype float32 --rounds 7
real_data.py
zero.py --rounds 11
optimizers.py
first_step.py
first_step.py --restart
axes.py cp --length 2048 --hidden 512 --mlp 1408 --heads 8 --kv-heads 4 --rounds 11
axes.py ep --hidden 512 --rounds 11
axes.py memory --ranks 4 --length 1024 --hidden 512 --mlp 1408 --heads 8 --kv-heads 4
cluster.py scale
cluster.py kills
zenflow.py --steps 60
checkpoints.py
lone_save.py
start_up.py
post_training.py
contract.py
trainer.py curve
trainer.py soak
cost_model.py --simulated
cost_model.py --stages
cost_model.py --published
cost_model.py --float32 --hidden 512 --mlp 1408 --heads 8 --kv-heads 4
pretrained.py
architectures.py --axis cp
architectures.py --axis ep
architectures.py
architectures.py --awkward --uncompiled --tp 4
architectures.py --axis tp_cp --uncompiled
architectures.py --axis pp --uncompiled
pipeline.py steps
pipeline.py host
pipeline.py idle
compact_architectures.py
combinations.py
combinations.py --inductor --count 30
combinations.py --pp 2 --count 130
combinations.py --ranks 8 --count 10
LIST
for script in stream_waits.py gpu_architectures.py; do
    tests/simulated_gpu/run "${PYTHON:-python3}" benchmarks/$script
done
"${PYTHON:-python3}" benchmarks/report.py
