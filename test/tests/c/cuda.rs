//! The tests in `test/c/cuda`, on the double of the CUDA driver.

use std::env;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use rstest::rstest;
use rucx_test::cuda;

use crate::build::{compiler, output, prefix, scratch, sources};

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let header = env::var_os("RUCX_CUDA_INCLUDE")
        .expect("set RUCX_CUDA_INCLUDE to where cuda.h is, as contrib/test does");
    let (program, files) =
        (scratch("c-cuda-tests"), ["cuda/tests.c", "harness.c", "main.c"].map(|it| sources().join(it)));
    output(
        compiler("cc", &program)
            .arg("-isystem")
            .arg(header)
            .args(files)
            .arg(cuda::double())
            .args(["-lucp", "-lucs", "-ldl"]),
    );
    program
});

#[rstest]
fn the_c_tests_of_cuda_memory_pass(#[values("sm,cuda", "sm,cuda_copy", "tcp,cuda")] tls: &str) {
    let file = sources().join("cuda/tests.c");
    let path =
        env::join_paths([prefix().join("lib"), cuda::install_double(env!("CARGO_TARGET_TMPDIR"))]).unwrap();
    let mut command = Command::new(&*PROGRAM);
    command.args(["rucx", "tests.c"]).env("LD_LIBRARY_PATH", path);
    let printed = output(command.env("UCX_TLS", tls).env("UCX_NET_DEVICES", "lo"));
    let tests = std::fs::read_to_string(file).unwrap().matches("TEST(").count();
    assert_eq!(printed.lines().filter(|line| line.starts_with("ok ")).count(), tests);
}
