#!/usr/bin/env bash
# Teaches a model to turn café orders into strict JSON. `make demo` builds the programs and runs this.
# Usage: run.sh BUILD_FOLDER WORK_FOLDER [MODEL]
set -euo pipefail

build=$1 work=$2 model=${3:-}
graft=$build/bin/graft
run=$work/run
training=(--max-steps 100 --batch-size 16 --lr 1e-3)

heading() { printf '\n== %s\n' "$1"; }

"$build/examples/demo/demo_orders" "$work"
order="Morning! Make it three big lattes for the road, thanks!"

if [ -z "$model" ]; then
  model=HuggingFaceTB/SmolLM2-135M-Instruct
  heading "Fetching $model"
  if ! "$graft" generate --model "$model" --prompt Hello --max-tokens 1 >/dev/null; then
    echo "The Hugging Face hub can't be reached, so the demo trains a tiny model from scratch instead."
    model=$work/tiny-model
    "$build/examples/demo/demo_tiny_model" "$model"
    training=(--method full --epochs 3 --batch-size 16 --lr 3e-3)
  fi
fi

show() {
  printf 'Order:    %s\nReply:    ' "$order"
  "$graft" generate --model "$1" --prompt "$order" --max-tokens 64 --json |
    sed -E 's/^\{"text":"(.*)","tokens".*/\1/; s/\\"/"/g'
  echo "Held out: $("$graft" eval --model "$1" --data "$work/test.jsonl" --generate --no-base --worst 0 2>"$work/eval.log" || cat "$work/eval.log")"
}

heading "Before"
show "$model"

heading "Training"
rm -rf "$run"
"$graft" train --model "$model" --data "$work/train.jsonl" --output "$run" "${training[@]}"

heading "After"
show "$run"

printf '\nTry your own: %q generate --model %q --prompt "Two small teas to go"\n' "$graft" "$run"
