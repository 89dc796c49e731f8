//! The libraries export what clients need, and load in each way that clients load them.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use rstest::rstest;

use crate::build::{compiler, output, prefix, scratch, sources, ucx_prefix};

const LIBRARIES: [&str; 4] = ["ucp", "ucs", "ucm", "uct"];

fn exports(root: &Path, library: &str) -> BTreeSet<String> {
    let path = root.join(format!("lib/lib{library}.so.0"));
    let listing =
        output(Command::new("nm").args(["-D", "--defined-only", "--format=just-symbols"]).arg(path));
    listing.lines().map(str::to_owned).collect()
}

#[test]
fn each_symbol_that_known_clients_import_is_in_its_own_library() {
    let wanted: Vec<_> =
        include_str!("client-symbols.txt").lines().filter(|line| !line.starts_with('#')).collect();
    let exported = LIBRARIES.map(|library| (library, exports(prefix(), library)));
    let is_there = |symbol: &str| {
        exported.iter().any(|(library, set)| symbol.starts_with(library) && set.contains(symbol))
    };
    assert_eq!(wanted.len(), 147);
    assert_eq!(wanted.into_iter().filter(|symbol| !is_there(symbol)).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn libucp_exports_each_function_of_ucxs_ucp_headers_and_little_else() {
    let header = ucx_prefix().join("include/ucp/api/ucp.h");
    let text =
        output(Command::new("cc").args(["-E", "-P", "-I"]).arg(ucx_prefix().join("include")).arg(header));
    let words: BTreeSet<_> =
        text.split(|c: char| !c.is_alphanumeric() && c != '_').map(str::to_owned).collect();
    let declared = &exports(&ucx_prefix(), "ucp") & &words;
    assert!(declared.len() > 100, "{declared:?}");

    let ours = exports(prefix(), "ucp");
    assert_eq!(&declared - &ours, BTreeSet::new());
    // Any other name of libucs's would take the place of the real one, when that is loaded for UCC.
    let is_expected = |name: &&String| name.starts_with("ucp_device_") || name.starts_with("rucx_");
    let extra: Vec<_> = ours.difference(&declared).filter(|name| !is_expected(name)).collect();
    assert_eq!(extra, ["ucs_log_dispatch", "ucs_status_string"]);
}

#[test]
fn each_library_has_its_soname_and_none_needs_libibverbs() {
    for library in LIBRARIES {
        let dynamic =
            output(Command::new("readelf").arg("-d").arg(prefix().join(format!("lib/lib{library}.so"))));
        assert!(
            dynamic
                .lines()
                .any(|line| line.contains("SONAME") && line.contains(&format!("[lib{library}.so.0]")))
        );
        assert_eq!(dynamic.contains("NODELETE"), library == "ucp");
        assert!(!dynamic.contains("libibverbs"), "{dynamic}");
    }
}

#[test]
fn a_cpp_program_builds_with_pkg_config_and_runs_linked_or_preloaded() {
    let (lib, program) = (prefix().join("lib"), scratch("c-client"));
    let flags = output(
        Command::new("pkg-config")
            .args(["--cflags", "--libs", "ucx"])
            .env("PKG_CONFIG_LIBDIR", lib.join("pkgconfig")),
    );
    let source = sources().join("clients/linked.cpp");
    output(
        Command::new("c++")
            .args(["-Wall", "-Werror", "-o"])
            .arg(&program)
            .arg(source)
            .args(flags.split_whitespace()),
    );

    let run = |variable: &str, value: String| {
        let mut command = Command::new(&program);
        output(
            command
                .env("LD_LIBRARY_PATH", ucx_prefix().join("lib"))
                .env(variable, value)
                .env("UCX_TLS", "self")
                .env("UCX_NET_DEVICES", "lo"),
        )
    };
    let preloads = LIBRARIES.map(|library| format!("{}/lib{library}.so.0", lib.display())).join(":");
    assert_eq!(run("LD_LIBRARY_PATH", lib.display().to_string()), "Rejected by the peer\n");
    assert_eq!(run("LD_PRELOAD", preloads), "Rejected by the peer\n");
}

#[test]
fn each_library_works_when_opened_alone_and_locally() {
    let program = scratch("c-opener");
    output(compiler("cc", &program).arg(sources().join("clients/opener.c")).arg("-ldl"));
    for library in LIBRARIES {
        let mut command = Command::new(&program);
        command
            .arg(library)
            .arg(prefix().join(format!("lib/lib{library}.so.0")))
            .env_remove("LD_LIBRARY_PATH");
        let ran = command.output().unwrap();
        let logged = String::from_utf8(ran.stderr).unwrap();
        assert!(ran.status.success(), "{library}: {logged}");
        assert_eq!(
            logged,
            if library == "ucs" { "client.c:7 WARN 1 2.5 three\nclient.c:8 FATAL 4\n" } else { "" }
        );
    }
}

#[test]
fn the_calls_of_libucs_answer_as_ucxs_do() {
    let program = scratch("c-services");
    let mut compiler = Command::new("cc");
    compiler.arg("-I").arg(ucx_prefix().join("include")).arg("-L").arg(ucx_prefix().join("lib"));
    output(compiler.arg(sources().join("clients/services.c")).arg("-lucs").arg("-o").arg(&program));
    let [ours, theirs] = [prefix(), &ucx_prefix()].map(|root| {
        let settings = [("UCX_LOG_LEVEL", "info"), ("UCX_MEMTYPE_CACHE", "n")];
        let printed = output(Command::new(&program).env("LD_LIBRARY_PATH", root.join("lib")).envs(settings));
        // UCX logs to standard output, each line after its time.
        printed.lines().filter(|line| !line.starts_with('[')).map(str::to_owned).collect::<Vec<_>>()
    });
    assert!(ours.iter().any(|line| line.ends_with("logging INFO UCX 50% of both")), "{ours:#?}");
    assert_eq!(ours, theirs);
}

#[rstest]
fn an_rpc_library_lists_the_transports_gets_the_log_and_ends_without_a_warning(
    #[values("tcp", "sm,self,tcp")] transports: &str,
) {
    let program = scratch(&format!("c-rpc-{}", transports.len()));
    output(compiler("cc", &program).arg(sources().join("clients/rpc.c")).args(["-lucp", "-luct", "-lucs"]));
    let mut command = Command::new("timeout");
    command.arg("60").arg(program).env("LD_LIBRARY_PATH", prefix().join("lib"));
    let ran = command.env("UCX_TLS", transports).env("UCX_NET_DEVICES", "lo").output().unwrap();
    assert!(ran.status.success() && ran.stderr.is_empty(), "{ran:?}");
    let printed = String::from_utf8(ran.stdout).unwrap();
    let [listed, own, failure] = printed.lines().collect::<Vec<_>>()[..] else { panic!("{printed}") };
    assert_eq!([listed, own], ["tcp/lo", "UCX WARN answered in mode multi"]);
    assert!(failure.starts_with("UCX ERROR ") && failure.contains("plenty"), "{failure}");
}
