# Set-up steps shared by the scripts. Everything goes under .venvs/, and a step that is up to date takes seconds.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venvs=$root/.venvs
oldest_vllm=0.26.0
newest_vllm=0.36.0
sglang_versions=(0.5.17 1.0.1)

uv() {
    if [[ ! -x $venvs/uv/bin/uv ]]; then
        python3 -m venv "$venvs/uv"
        "$venvs/uv/bin/pip" install --quiet uv
    fi
    "$venvs/uv/bin/uv" "$@"
}

# install_into VENV REQUIREMENT...
install_into() {
    [[ -x $venvs/$1/bin/python ]] || uv venv --quiet --clear --python python3 "$venvs/$1"
    uv pip install --python "$venvs/$1/bin/python" "${@:2}"
}

# install_vllm VERSION [--extra NAME]...: that vLLM and the package's dependencies, in the venv vllm-VERSION.
install_vllm() {
    install_into "vllm-$1" "vllm==$1" --requirement "$root/pyproject.toml" "${@:2}"
}

# An isolated build would move the headers each time, and so recompile every kernel.
build_wheel() (
    cd "$root"
    install_into build build cmake ninja
    export PATH=$venvs/build/bin:$PATH
    python -c 'import build; print(*build.ProjectBuilder(".").build_system_requires, sep="\n")' |
        install_into build --requirement -
    rm -rf "$venvs/wheel"
    pyproject-build --wheel --no-isolation --outdir "$venvs/wheel" -Cbuild-dir="$venvs/cmake"
)

# check_wheel_size FILE
check_wheel_size() {
    local bytes
    bytes=$(stat -c %s "$1")
    if ((bytes >= 20 << 20)); then
        echo "$1 has $bytes bytes, and must stay under 20 MiB." >&2
        return 1
    fi
}

# What tests/native/blackwell runs: the compiler that built the wheel, and the model checker spin. A machine that has no
# spin gets Debian's, unpacked without root.
use_blackwell_tools() {
    local found=("$venvs"/cmake/CMakeFiles/*/CMakeCUDACompiler.cmake)
    CUDACXX=$(sed -n 's/^set(CMAKE_CUDA_COMPILER "\(.*\)")/\1/p' "${found[-1]}")
    export CUDACXX LIBRARY_PATH=${CUDACXX%/bin/*}/lib${LIBRARY_PATH:+:$LIBRARY_PATH} PATH=$PATH:$venvs/spin/usr/bin
    command -v spin >/dev/null || (
        mkdir -p "$venvs/spin/lists/partial" && cd "$venvs/spin"
        apt=(apt-get -qq -o Dir::State::Lists="$PWD/lists" -o Dir::Cache="$PWD" -o APT::Sandbox::User="$(id -un)")
        "${apt[@]}" update && "${apt[@]}" download spin && dpkg --extract spin_*.deb .
    )
}

# install_wheel VENV
install_wheel() {
    install_into "$1" --no-deps --reinstall "$venvs"/wheel/*.whl
}

# install_sglang VERSION: that SGLang for the CPU and the test tools, in the venv sglang-VERSION.
install_sglang() {
    install_into "sglang-$1" "sglang==$1" --excludes "$root/scripts/sglang-excludes.txt" \
        --requirement "$root/pyproject.toml" --extra test
}
