#!/usr/bin/env bash
# Makes the shipped `x86` model. Usage: make_x86.sh CPU_DATA_SET
# measurements.json.xz is the logs of `costmodel collect operators.txt --count 32 --packing ahead`, joined.
set -euo pipefail
here=$(dirname "$0")
costmodel train "$here/measurements.json.xz" --list "$1/splits/epyc-zen3-train.txt" \
  --tasks "$1/network_info/all_tasks.pkl" --hardware epyc-zen3 --seed 0 \
  -o "$here/../../costmodel/assets/models/x86.safetensors"
