# shellcheck shell=bash
# What the project's scripts share: where things are, and how to get what the machine lacks.
#
# Each `need_*` function does nothing when its need is already met. System packages come from
# apt; everything else goes under $cache, which may be deleted at any time.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
cache=${RUCX_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/rucx}
# shellcheck disable=SC2034  # for the scripts that source this one
target=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}")
# Debian leaves these out of an ordinary user's path, and `ip` and `modprobe` live there.
PATH=$PATH:/usr/sbin:/sbin

say() { printf '%s: %s\n' "${0##*/}" "$*" >&2; }

die() {
    say "$@"
    exit 1
}

# Prints the calling script's opening comment, and exits with the given status.
usage() {
    sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0" >&$(($1 == 0 ? 1 : 2))
    exit "$1"
}

as_root() {
    if ((EUID == 0)); then
        "$@"
    elif command -v sudo >/dev/null; then
        sudo "$@"
    else
        die "sudo is not installed, so run this as root: $*"
    fi
}

# Runs a command while no other of these scripts holds the same lock: holding LOCK COMMAND...
holding() {
    mkdir -p "$cache"
    (
        flock 9
        "${@:2}"
    ) 9>"$cache/$1.lock"
}

# Runs a command while no other of these scripts is installing anything under $cache.
exclusively() { holding cache "$@"; }

# apt waits for dpkg's lock, but not for that of its own lists.
apt_get() {
    holding apt as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=600 "$@" >&2
}

# Installs those of the named Debian packages that are missing.
need_packages() {
    if ! command -v dpkg-query >/dev/null; then
        say "this is not Debian: assuming that its counterparts of these are installed: $*"
        return
    fi
    local package missing=()
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null) =~ ^installed ]] ||
            missing+=("$package")
    done
    ((${#missing[@]} > 0)) || return 0
    say "installing ${missing[*]}"
    # One unreachable source fails the update, though the others may hold all that we want.
    apt_get update || say "some package lists could not be updated"
    apt_get install -y --no-install-recommends "${missing[@]}" || die "cannot install ${missing[*]}"
}

# Gets what a build needs: cargo, and the linker that it calls.
need_compilers() {
    command -v cargo >/dev/null || die "cargo is not installed: install Rust 1.95 or later with rustup"
    need_packages gcc libc6-dev
}

# Makes the conda-forge environment $cache/NAME from the packages that follow the name.
need_conda() {
    local prefix=$cache/$1
    shift
    [[ $(cat "$prefix/.complete" 2>/dev/null) != "$*" ]] || return 0
    command -v micromamba >/dev/null ||
        die "micromamba is needed to install $* from conda-forge. It is one static program:" \
            "follow \"Micromamba Installation\" in the Mamba manual, and put it on PATH."
    say "installing $* into $prefix"
    rm -rf "$prefix"
    micromamba create --quiet --yes --root-prefix "$cache/mamba" --prefix "$prefix" \
        --override-channels --channel conda-forge "$@" >&2 || die "cannot install $* from conda-forge"
    echo "$*" >"$prefix/.complete"
}

# Exports RUCX_UCX_PREFIX, where the UCX 1.22 that tests compare against is installed.
need_ucx() {
    if [[ -z ${RUCX_UCX_PREFIX-} ]]; then
        exclusively need_conda ucx-1.22 ucx=1.22
        RUCX_UCX_PREFIX=$cache/ucx-1.22
    fi
    [[ -f $RUCX_UCX_PREFIX/include/ucp/api/ucp.h ]] ||
        die "RUCX_UCX_PREFIX=$RUCX_UCX_PREFIX has no include/ucp/api/ucp.h: unset it, or point it at UCX 1.22"
    export RUCX_UCX_PREFIX
}

# Lets cargo find the standard library's source. If the toolchain lacks it, this exports a RUSTC whose
# sysroot has the toolchain's libraries, and conda-forge's source of the same version.
need_rust_src() {
    local sysroot version host merged
    sysroot=$(rustc --print sysroot)
    [[ ! -d $sysroot/lib/rustlib/src/rust/library ]] || return 0
    version=$(rustc --version | cut -d' ' -f2) host=$(rustc --print host-tuple)
    merged=$cache/rust-src-$version
    exclusively need_conda "rust-src-$version" "rust-src=$version"
    ln -sfn "$sysroot/lib/rustlib/$host" "$merged/lib/rustlib/$host"
    printf '#!/usr/bin/env bash\nexec rustc --sysroot %q "$@"\n' "$merged" >"$merged/rustc"
    chmod +x "$merged/rustc"
    export RUSTC=$merged/rustc
}

# Makes the Python environment $cache/NAME; what follows the name goes to `pip install`.
need_venv() {
    local prefix=$cache/$1
    shift
    [[ $(cat "$prefix/.complete" 2>/dev/null) != "$*" ]] || return 0
    need_packages python3-venv
    say "installing $* into $prefix"
    # The system's own Python: one from a version manager may vanish, or bring its own libraries.
    { /usr/bin/python3 -m venv --clear "$prefix" && "$prefix/bin/pip" install --quiet "$@" >&2; } ||
        die "cannot install $* with pip"
    echo "$*" >"$prefix/.complete"
}

# Exports RUCX_CUDA_INCLUDE, the folder of NVIDIA's cuda.h, which tests hold our declarations and the double to.
need_cuda_header() {
    exclusively need_venv cuda-header nvidia-cuda-runtime-cu12==12.9.79
    RUCX_CUDA_INCLUDE=$(echo "$cache"/cuda-header/lib/python*/site-packages/nvidia/cuda_runtime/include)
    export RUCX_CUDA_INCLUDE
}

mpi4py_version=4.1.2 mypy_version=2.5.0 numpy_version=2.4.6 pytest_version=9.2.0

# Sets $python, which has the Python linters and test tools. Pinned, so that a run is repeatable.
need_python() {
    exclusively need_venv python ruff==0.17.8 "mypy==$mypy_version" "pytest==$pytest_version" "mpi4py==$mpi4py_version"
    # shellcheck disable=SC2034  # for the scripts that source this one
    python=$cache/python/bin/python
}

# Makes the environment $cache/numpy, where mypy finds NumPy's types. In $python, it would lengthen mpi4py's tests.
need_numpy() {
    exclusively need_venv numpy "numpy==$numpy_version"
}

# Makes the environments $cache/nixl and $cache/ucxx.
need_nixl() {
    # Its declared dependencies are the GPU stack.
    exclusively need_venv nixl --no-deps 'numpy>=2,<3' nixl-cu12==1.5.1
}

need_ucxx() {
    exclusively need_venv ucxx {,distributed-}ucxx-cu12==0.52.0 "pytest==$pytest_version" pytest-asyncio pytest-rerunfailures
}

# Only mpi4py's source package has its tests.
need_mpi4py_tests() {
    [[ ! -d $RUCX_MPI4PY_TESTS ]] || return 0
    say "fetching the tests of mpi4py $mpi4py_version"
    local work=$RUCX_MPI4PY_TESTS.part
    rm -rf "$work"
    "$python" -m pip download --quiet --no-deps --no-binary mpi4py --dest "$work" "mpi4py==$mpi4py_version"
    tar --extract --no-same-owner --strip-components 1 --directory "$work" --file "$work"/*.tar.gz
    mv "$work/test" "$RUCX_MPI4PY_TESTS"
    rm -rf "$work"
}

# Gets what the tests in test/mpi run, and exports RUCX_MPI4PY_TESTS.
need_mpi() {
    need_packages openmpi-bin libopenmpi-dev mpich libmpich-dev netpipe-openmpi netpipe-mpich2 iproute2
    need_ucx
    need_python
    export RUCX_MPI4PY_TESTS=$cache/mpi4py-$mpi4py_version-tests
    exclusively need_mpi4py_tests
}

# Builds the libraries and tools into $target/checked. With the examples, cargo picks the features
# that it does for `cargo test --workspace`, so nothing is compiled twice.
build_checked() {
    need_compilers
    (cd "$root" && cargo build --locked --profile checked --workspace --lib --bins --examples)
}

# Builds what is installed into $target/release. $1 is `ib`, or `no-ib` to leave InfiniBand out.
build_release() {
    need_compilers
    local options=(-p rucx-tools -p rucx-ps -p rucx-capi -p rucx-libucs -p rucx-libucm -p rucx-libuct -p rucx-libucc)
    [[ $1 == ib ]] || options+=(--no-default-features)
    (cd "$root" && cargo build --locked --release "${options[@]}")
}

# Builds the Python package for release, and makes $1 an environment with it and NumPy.
build_python() {
    need_compilers
    need_python
    /usr/bin/python3 -m venv --clear --without-pip "$1"
    CARGO_TARGET_DIR=$target "$python" -m pip --python "$1/bin/python" install --quiet \
        "$root/ucp/python" "numpy==$numpy_version" >&2
}

# Commits the checkout as it is now to the bare repository $1, and sets $commit. The same files give the
# same commit, which cargo then need not build again.
snapshot() {
    git init --quiet --bare "$1"
    local -x GIT_DIR=$1 GIT_WORK_TREE=$root GIT_INDEX_FILE=$1/snapshot
    local -x GIT_{AUTHOR,COMMITTER}_{NAME=rucx,EMAIL=rucx@localhost,DATE=2000-01-01T00:00:00Z}
    rm -f "$GIT_INDEX_FILE"
    git -C "$root" add --all
    commit=$(git commit-tree --no-gpg-sign -m snapshot "$(git write-tree)")
    git update-ref HEAD "$commit"
}

# Lays out bin/, lib/ and include/ from the build folder $1 under the prefix $2.
lay_out() {
    "$root/ucp/capi/stage" "$1" "$2"
    install -D -m 755 -t "$2/bin" "$1"/ucx_{info,perftest,ps} "$root/contrib/rucx-run"
}
