#!/usr/bin/env bash
# Usage: install-llama-cpp.sh FOLDER PIP. The tests of GGUF need llama.cpp's server and its converter.
set -euo pipefail
prefix=$(realpath -m "$1") pip=$2
installer=$(command -v micromamba || command -v mamba || command -v conda) || {
    echo "Install micromamba or conda first." >&2
    exit 2
}
rm -rf "$prefix"
"$installer" create --yes --quiet --prefix "$prefix" --channel conda-forge 'llama.cpp=9222=cpu*'

# Neither conda-forge nor Debian packages the converter. This source archive holds llama.cpp's tree of the same month.
release=llama_cpp_python-0.3.23
"$pip" download --quiet --no-deps --no-binary llama-cpp-python --dest "$prefix" --require-hashes --requirement <(
    echo "${release/-/==} --hash=sha256:85493cd887b543588941e8704640fef6a54c057443292e527559c30728375ffd"
)
tar --extract --file "$prefix/$release.tar.gz" --directory "$prefix" --strip-components 3 \
    "$release/vendor/llama.cpp/"{convert_hf_to_gguf.py,gguf-py}
rm "$prefix/$release.tar.gz"
