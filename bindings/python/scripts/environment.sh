# Sourced by the other scripts: enters an environment with PyTorch, an mpirun and the tools.
# SHMCOLL_TORCH picks PyTorch's version, and SHMCOLL_PYTHON_ENV the environment's directory.

package=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
checkout=$(realpath "$package/../..")
torch=${SHMCOLL_TORCH:-2.16}
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$checkout/target}
environment=${SHMCOLL_PYTHON_ENV:-$CARGO_TARGET_DIR/python-torch-$torch}

if [[ ! -x $environment/bin/mpiexec ]]; then
    if ! command -v micromamba > /dev/null; then
        echo "micromamba is needed, to install Python and MPICH" >&2
        exit 1
    fi
    micromamba create --quiet --yes --prefix "$environment" --channel conda-forge python=3.14 mpich pip
fi
export PATH=$environment/bin:$PATH PIP_ROOT_USER_ACTION=ignore
pip install --quiet --requirement "$package/scripts/requirements.txt" "torch==$torch.*" numpy

# Builds the wheel with a cargo profile, and installs it.
install_wheel() {
    local wheels=$CARGO_TARGET_DIR/wheels-$1
    rm -rf "$wheels"
    maturin build --manifest-path "$package/Cargo.toml" --profile "$1" --out "$wheels"
    pip install --quiet --force-reinstall --no-deps "$wheels"/*.whl
}
