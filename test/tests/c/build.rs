//! Builds the libraries and C programs that the tests run, each once.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fs};

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// The folder of the C tests.
pub fn sources() -> PathBuf {
    root().join("test/c")
}

/// The C files directly in it.
pub fn c_files() -> &'static [PathBuf] {
    static FILES: OnceLock<Vec<PathBuf>> = OnceLock::new();
    FILES.get_or_init(|| {
        let paths = fs::read_dir(sources()).unwrap().map(|entry| entry.unwrap().path());
        let mut files: Vec<_> = paths.filter(|path| path.extension().is_some_and(|it| it == "c")).collect();
        files.sort();
        files
    })
}

/// A path for something that a test builds.
pub fn scratch(name: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(name)
}

/// What `command` prints. It must succeed.
pub fn output(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?}: {}\n{stdout}{stderr}", output.status);
    stdout.into_owned()
}

/// Where UCX 1.22 is installed.
pub fn ucx_prefix() -> PathBuf {
    env::var_os("RUCX_UCX_PREFIX")
        .expect("set RUCX_UCX_PREFIX to where UCX 1.22 is installed, as contrib/test does")
        .into()
}

/// Where our libraries and headers are installed.
pub fn prefix() -> &'static Path {
    static PREFIX: OnceLock<PathBuf> = OnceLock::new();
    PREFIX.get_or_init(|| env::var_os("RUCX_PREFIX").map_or_else(stage, PathBuf::from))
}

/// Builds the libraries with this test's own profile.
fn stage() -> PathBuf {
    let test = env::current_exe().unwrap();
    let built = test.ancestors().nth(2).expect("a test runs from PROFILE/deps");
    let profile = built.file_name().unwrap().to_str().unwrap().replace("debug", "dev");
    let packages =
        ["rucx-capi", "rucx-libucs", "rucx-libucm", "rucx-libuct", "rucx-libucc"].map(|name| ["-p", name]);
    output(
        Command::new(env!("CARGO"))
            .args(["build", "--profile", &profile])
            .args(packages.concat())
            .current_dir(root()),
    );
    let prefix = built.join("c-prefix");
    output(Command::new(root().join("ucp/capi/stage")).arg(built).arg(&prefix));
    prefix
}

/// A compiler that finds our headers and libraries, and takes no warning.
pub fn compiler(name: &str, product: &Path) -> Command {
    let mut command = Command::new(name);
    command.args(["-g", "-Wall", "-Werror", "-o"]).arg(product);
    command.arg("-I").arg(prefix().join("include")).arg("-L").arg(prefix().join("lib"));
    command
}

/// The program that holds all the C tests. It is kept between runs, because an emulated guest compiles slowly.
pub fn test_program() -> &'static Path {
    static PROGRAM: OnceLock<PathBuf> = OnceLock::new();
    PROGRAM.get_or_init(|| {
        let program = scratch("c-tests");
        let modified = |path: &Path| fs::metadata(path).and_then(|metadata| metadata.modified()).ok();
        let headers = [
            "test/c",
            "test/c/harness.h",
            "ucp/capi/include/ucp/api/ucp_def.h",
            "ucp/capi/include/ucp/api/ucp.h",
        ];
        let mut inputs = headers.map(|path| root().join(path)).into_iter().chain(c_files().iter().cloned());
        if inputs.any(|input| modified(&input) >= modified(&program)) {
            output(
                compiler("cc", &program)
                    .args(["-O1", "-pthread"])
                    .args(c_files())
                    .args(["-lucp", "-lucs", "-lucm", "-ldl"]),
            );
        }
        program
    })
}
