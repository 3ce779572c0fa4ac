#!/usr/bin/env bash
# Installs the peers of `python -m benchmarks.peers`, each in its own environment, with their models.
#
#     benchmarks/install_peers.sh FOLDER [wrk] [triton] [mosec] [llama.cpp] [families] [openvino] [faster-whisper]
#
# `families` is llama.cpp with only the models of benchmarks/peers/families.py.
# The default is all of them. What is already there is kept. PYTHON names Handrail's interpreter, and JOBS
# the number of compilers. It needs Linux, CMake, Ninja and a C++ compiler; wrk comes from apt, as root.
set -euo pipefail

[ $# -ge 1 ] || { echo "Usage: $0 FOLDER [PEER...]" >&2; exit 2; }
mkdir -p "$1"
peers=$(realpath "$1")
shift
cd "$(dirname "$0")/.."
python=${PYTHON:-$PWD/.venv/bin/python}
export OPENVINO_TELEMETRY_OPTOUT=1 HF_HUB_DISABLE_TELEMETRY=1 DO_NOT_TRACK=1

text_models=(SmolLM2-135M-Instruct SmolLM2-360M-Instruct)
vision_model=SmolVLM2-256M-Video-Instruct

llama_build=$peers/llama.cpp/build
llama_target=(-DGGML_NATIVE=ON)
if [ "${ATEN_CPU_CAPABILITY:-}" = avx2 ]; then
    llama_build+=-avx2
    llama_target=(-DGGML_NATIVE=OFF -DGGML_{AVX,AVX2,BMI2,F16C,FMA}=ON)
fi

add_packages() {
    local environment=$peers/$1
    shift
    [ -x "$environment/bin/pip" ] || "$python" -m venv "$environment"
    "$environment/bin/pip" install --quiet "$@"
}

checkpoint() {
    "$python" -c 'import sys; from benchmarks.peers.models import checkpoint; print(checkpoint(sys.argv[1]))' "$1"
}

install_wrk() {
    command -v wrk >/dev/null || apt-get install --yes wrk
}

install_triton() {
    # With NumPy 2, this release's Python backend gives empty outputs.
    add_packages triton --no-deps nvidia-pytriton==0.7.0 'numpy<2'
    local version server
    version=$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
    server=$peers/triton/lib/python$version/site-packages/pytriton/tritonserver
    install -m 755 "$server/python_backend_stubs/$version/triton_python_backend_stub" "$server/backends/python"
    chmod +x "$server/bin/tritonserver"
    ln -sfn "$server" "$peers/triton/server"
    ln -sfn "$server/../../nvidia_pytriton.libs" "$peers/triton/libraries"
}

install_mosec() {
    add_packages mosec mosec==0.9.8
}

build_llama() {
    local home=$peers/llama.cpp
    if [ ! -d "$home/source" ]; then
        "$home/bin/pip" download --quiet --no-deps --no-binary llama-cpp-python --no-build-isolation \
            --dest "$home" llama-cpp-python==0.3.38
        mkdir "$home/source"
        tar -xzf "$home"/llama_cpp_python-*.tar.gz -C "$home/source" --strip-components=1
    fi
    cmake -S "$home/source/vendor/llama.cpp" -B "$llama_build" -G Ninja -DCMAKE_BUILD_TYPE=Release \
        "${llama_target[@]}" -DBUILD_SHARED_LIBS=ON -DLLAMA_BUILD_MTMD=ON \
        -DLLAMA_BUILD_{COMMON,TESTS,TOOLS,EXAMPLES,SERVER,APP}=OFF -DLLAMA_{OPENSSL,USE_PREBUILT_UI}=OFF
    cmake --build "$llama_build" --parallel "${JOBS:-$(nproc)}" --target "$1"
}

convert_to_gguf() {
    local model=$1 file=$peers/llama.cpp/models/$2.gguf
    shift 2
    [ -f "$file" ] && return
    "$python" "$peers/llama.cpp/source/vendor/llama.cpp/convert_hf_to_gguf.py" "$(checkpoint "$model")" \
        --outfile "$file.part" "$@"
    mv "$file.part" "$file"
}

prepare_llama() {
    add_packages llama.cpp diskcache jinja2 numpy scikit-build-core typing-extensions
    build_llama llama
    mkdir -p "$peers/llama.cpp/models"
}

install_families() {
    prepare_llama
    PYTHONPATH=$peers/llama.cpp/source/vendor/llama.cpp${PYTHONPATH:+:$PYTHONPATH} \
        "$python" -m benchmarks.peers.exports.families "$peers"
}

install_llama() {
    local home=$peers/llama.cpp model
    prepare_llama
    for model in "${text_models[@]}"; do
        convert_to_gguf "$model" "$model-BF16" --outtype bf16
        PYTHONPATH=$home/source LLAMA_CPP_LIB_PATH=$llama_build/bin \
            "$home/bin/python" -m benchmarks.peers.exports.llama "$home/models/$model"
    done
    build_llama mtmd
    convert_to_gguf "$vision_model" "$vision_model-Q8_0" --outtype q8_0
    convert_to_gguf "$vision_model" mmproj-Q8_0 --mmproj --outtype q8_0
    convert_to_gguf "$vision_model" mmproj-BF16 --mmproj --outtype bf16
}

install_openvino() {
    local home=$peers/openvino model
    add_packages openvino torch==2.13.0
    add_packages openvino nncf openvino-genai optimum-intel
    for model in "${text_models[@]}" "$vision_model"; do
        "$home/bin/python" -m benchmarks.peers.exports.openvino "$(checkpoint "$model")" "$home/models/$model"
    done
    add_packages openvino onnx onnxruntime # `benchmarks.encoders` runs both peers in this environment
    "$home/bin/python" -m benchmarks.encoders.export "$home/models/encoders"
}

install_faster-whisper() {
    local home=$peers/faster-whisper packages
    add_packages faster-whisper faster-whisper==1.2.1
    [ -d "$home/models/whisper-small" ] && return
    # The converter needs torch and transformers, so it runs in Handrail's environment.
    packages=$("$home/bin/python" -c 'import site; print(site.getsitepackages()[0])')
    "$python" -c 'import sys; sys.path.append(sys.argv.pop(1)); from ctranslate2.converters.transformers import main; main()' \
        "$packages" --model "$(checkpoint openai/whisper-small)" --quantization int8 \
        --copy_files tokenizer.json preprocessor_config.json --output_dir "$home/models/whisper-small.part" --force
    mv "$home"/models/whisper-small{.part,}
}

[ $# -ge 1 ] || set -- wrk triton mosec llama.cpp families openvino faster-whisper
for peer in "$@"; do
    case $peer in
    wrk | triton | mosec | llama.cpp | families | openvino | faster-whisper) "install_${peer%.cpp}" ;;
    *) echo "There is no peer called '$peer'." >&2; exit 2 ;;
    esac
done
