#!/usr/bin/env bash
# Makes the demo model again: `recipes/demo.sh WORK` leaves it in WORK/model. Run it again to resume.
# Further arguments go to `colofast train`: `--precision bf16` is faster on a CPU that has bf16, and far slower on others.
set -euo pipefail
work=${1:?name a folder to work in}
options=("${@:2}")

[ -d "$work/data" ] || colofast phantom -o "$work/data" --clips 2160 --size 64x64 --frames 16

stage() {
    colofast train colodiff "$work/data" -o "$work/$1" --resume --cache "$work/cache" --holdout 0.02 \
        --optimizer muon --weight-decay 0.02 --warmup-steps 100 --save-every 500 "${@:2}" "${options[@]}"
}
# Short clips first: for the same work they show many more colons.
stage frames-2 --preset demo --vae none --frames 2 --context-share 0 \
    --batch-size 24 --steps 3000 --learning-rate 2e-3
stage frames-1 --init "$work/frames-2" --frames 1 \
    --batch-size 48 --steps 3000 --learning-rate 1.5e-3 --seed 1
stage frames-6 --init "$work/frames-1" --frames 6 --context-share 0.5 --context-noise 150 \
    --batch-size 10 --steps 1500 --learning-rate 1e-3 --seed 2
stage frames-16 --init "$work/frames-6" --frames 16 \
    --batch-size 5 --steps 3500 --learning-rate 8e-4 --decay-steps 3000 --seed 3

python "$(dirname "$0")/stress_polyps.py" "$work/frames-16" "$work/model"
