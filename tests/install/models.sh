# shellcheck shell=bash
# Checks that run an installed program on models, in the current folder.

fewest_tokens=(--samples 1 --seq-len 32)
real_name=hf://HuggingFaceTB/SmolLM2-135M-Instruct

# Copies SmolLM2-135M-Instruct into a folder, from the Hugging Face cache if it is there.
copy_real_model() (
    snapshots=${HF_HUB_CACHE:-${HF_HOME:-$HOME/.cache/huggingface}/hub}
    snapshots+=/models--HuggingFaceTB--SmolLM2-135M-Instruct/snapshots
    if ! compgen -G "$snapshots/*/model.safetensors" >/dev/null; then
        use_python interop
        quietly hf download HuggingFaceTB/SmolLM2-135M-Instruct --include '*.json' \
            --include model.safetensors
    fi
    weights=("$snapshots"/*/model.safetensors)
    cp -rL "$(dirname "${weights[0]}")" "$1"
)

# edit FILE FILTER
edit() {
    jq "$2" "$1" >edited && mv edited "$1"
}

# The demo model with a tokenizer of letters, cut to one layer because emulation is slow.
make_demo() {
    build_target tests/make-demo
    "${build:?}/tests/make-demo" demo
    rm demo/model-0000[234]-*
    edit demo/config.json '.num_hidden_layers = 1'
    edit demo/model.safetensors.index.json \
        'del(.metadata) | .weight_map |= with_entries(select(.key | test("layers.[1-3]") | not))'
    jq -n '{model: {merges: [], vocab: [range(26) | {([97 + .] | implode): .}] | add}}' \
        >demo/tokenizer.json
}

# is_near FOLDER MAX_KL PROGRAM...: by the folder's predictions, against those of the real model.
is_near() {
    "${@:3}" eval model "$1" --samples 1 --seq-len 64 --max-kl "$2"
}

use_real_model() {
    check "converts SmolLM2" "$@" convert model fp16 --dtype fp16
    check "  and predicts as the source does" is_near fp16 0.001 "$@"
    check "calibrates and quantizes it" \
        "$@" quantize model w8a8 --method smooth --samples 2 --seq-len 64
    check "  and vLLM's rules hold" "$@" verify w8a8 --engine vllm
    check "  and predicts nearly as the source does" is_near w8a8 0.05 "$@"
}

# check_real_model PROGRAM
check_real_model() {
    copy_real_model model
    use_real_model "$1"
}

# check_by_name PROGRAM, after check_real_model
check_by_name() {
    check "quantizes it by name" "$1" quantize "$real_name" named --samples 2 --seq-len 64
    check "  to the same bytes" cmp named/model.safetensors w8a8/model.safetensors
}

x86() {
    x86_64/bin/requant "$@"
}

# A plain ARMv8.0 core with 64 KiB pages.
arm() {
    qemu-aarch64 -cpu cortex-a53 -p 65536 aarch64/bin/requant "$@"
}

# same_bytes COMMAND SRC [FLAG]...
same_bytes() {
    rm -rf by-x86 by-arm
    x86 "$1" "$2" by-x86 "${@:3}" && arm "$1" "$2" by-arm "${@:3}" && diff -r by-x86 by-arm
}

# same_loss SRC [FLAG]...: calibrated bytes differ between CPUs, so this compares KL from SRC.
same_loss() {
    rm -rf by-x86 by-arm
    x86 quantize "$1" by-x86 "${@:2}" "${fewest_tokens[@]}" &&
        arm quantize "$1" by-arm "${@:2}" "${fewest_tokens[@]}" &&
        x86 verify by-arm --engine vllm &&
        x86 eval "$1" by-x86 by-arm --samples 2 --seq-len 64 --json >loss.json &&
        jq -e '[.models[1, 2].kl] | ., .[1] < 1.25 * .[0]' loss.json
}

check_emulated_real_model() {
    copy_real_model model
    check "converts SmolLM2 to the same bytes" same_bytes convert model --dtype fp16
    check "rounds it to the same bytes" same_bytes quantize model --method rtn
    check "calibrates and quantizes it as well as x86-64" same_loss model --method smooth
    jq -r '.models[1, 2] | "          \(.path): KL \(.kl)"' loss.json || true
}

check_emulated_demo() {
    make_demo
    check "converts FP8 to the same bytes" same_bytes convert demo
    check "compresses to the same bytes" same_bytes quantize demo --method rtn --compress
    check "runs --method best as well as x86-64" same_loss demo --method best --threads 4
    check "calibrates on one thread" arm calibrate demo one.stats "${fewest_tokens[@]}" --threads 1
    check "calibrates on four" arm calibrate demo four.stats "${fewest_tokens[@]}" --threads 4
    check "  to the same bytes" cmp one.stats four.stats
}
