//! `ucx.conf`, as people save it.

use std::fs;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::Path;

use proptest::prelude::*;
use rstest::rstest;
use rustix::fs::{MemfdFlags, memfd_create};
use ucs::config::Sources;

use super::*;
use crate::support::{in_child, seeded};

/// Loads a file with these bytes. Messages call it `FILE`.
fn load(bytes: impl AsRef<[u8]>) -> Result<(Config, Vec<String>), String> {
    let mut file = fs::File::from(memfd_create("ucx.conf", MemfdFlags::CLOEXEC).unwrap());
    file.write_all(bytes.as_ref()).unwrap();
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    let mut config = Config::default();
    let report = Sources::default().with_file(&path).and_then(|sources| sources.apply(&mut config, None));
    let report = report.map_err(|error| error.to_string().replace(&path, "FILE"))?;
    Ok((config, warnings(&report).iter().map(|warning| warning.replace(&path, "FILE")).collect()))
}

fn untidy_line((name, value): (&'static str, &'static str)) -> impl Strategy<Value = String> {
    let above = "(|  |# UCX_TLS=ud|; é|\\[Any\\] # section)\n";
    let (space, quote, comment) = ("[ \t\u{a0}]{0,2}", "[\"']?", "( +[#;] it's \"so\")?");
    (above, "(export )?", space, space, quote, comment, any::<bool>()).prop_map(
        move |(above, export, a, b, quote, comment, lower)| {
            let name = if lower { name.to_lowercase() } else { name.into() };
            format!("{above}{a}{export}{name}{b}={a}{quote}{value}{quote}{b}{comment}")
        },
    )
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn an_untidy_file_reads_as_a_clean_one(
        lines in [("UCX_TLS", "sm, rc:aux"), ("UCX_RNDV_THRESH", "16 Kb"), ("UCX_TIMEOUT", "5MS")].map(untidy_line),
        newline in "\n|\r\n|\r",
        end in "\n{0,2}",
        encoding in 0..4,
    ) {
        let text = (lines.join("\n") + &end).replace('\n', &newline);
        let marked = format!("\u{feff}{text}");
        let bytes = match encoding {
            0 => text.into_bytes(),
            1 => marked.into_bytes(),
            2 => marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            _ => marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        };
        let (config, warnings) = load(bytes).unwrap();
        prop_assert_eq!(config.transports, ["sm", "rc:aux"]);
        prop_assert_eq!(config.threshold, Auto::Fixed(Size(16384)));
        prop_assert_eq!(config.network.timeout, Duration::from_millis(5));
        prop_assert!(warnings.is_empty());
    }

    #[test]
    fn each_message_about_any_file_has_its_line(text in "(UCX_|TLS|TIMEOUT|[=:#;\"'“”\\[\\] \n\r\\\\1é\0]){0,24}") {
        for message in load(&text).map_or_else(|error| vec![error], |(_, warnings)| warnings) {
            let line = message.strip_prefix("FILE:").and_then(|rest| rest.split(':').next()?.parse().ok());
            prop_assert!((1..=text.split(['\n', '\r']).count()).contains(&line.unwrap()), "{}", message);
        }
    }
}

#[rstest]
#[case("UCX_TLS tcp", "expected UCX_NAME=value")]
#[case("UCX TLS=tcp", "expected UCX_NAME=value")]
#[case("TLS=tcp", "did you mean UCX_TLS?")]
#[case("[section", "expected [section]")]
#[case("UCX_TLS=\"tcp", "lacks its closing quote")]
#[case("UCX_TLS=\"tcp\",\"sm\"", "goes on after its closing quote")]
#[case("UCX_TLS=tcp\"", "has a stray quote")]
#[case("UCX_TLS=tcp#sm", "has a # in it")]
#[case("UCX_TLS=tcp UCX_TIMEOUT=1", "runs into another setting")]
#[case("UCX_TLS=tcp,\\", "ends in a backslash")]
#[case("DEBUG_SIGNO=0", "did you mean UCX_DEBUG_SIGNO?")]
fn a_stray_line_gets_a_warning_with_its_number_and_the_rest_counts(#[case] line: &str, #[case] why: &str) {
    let (config, warnings) = load(format!("UCX_RNDV_THRESH=9\r\n\r\n{line}\r\nUCX_TIMEOUT=1")).unwrap();
    let [warning] = &warnings[..] else { panic!("{warnings:?}") };
    assert!(warning.starts_with("FILE:3: the line is ignored: ") && warning.contains(why), "{warning}");
    assert_eq!(
        Vec::from_iter(config.entries().into_iter().map(|entry| entry.value)),
        ["all", "9", "1s", "auto"]
    );
}

#[test]
fn a_file_that_is_not_text_gets_one_warning() {
    let warning = "FILE:1: the rest is ignored: this is not text; save the file as UTF-8";
    assert_eq!(load("U\0C\0X\0\n".repeat(9)).unwrap().1, [warning]);
}

#[test]
fn a_value_that_ucx_refuses_too_is_an_error_with_its_line() {
    let error = load("\nUCX_RNDV_THRESH=8,192").unwrap_err();
    assert!(
        error.starts_with("FILE:2: UCX_RNDV_THRESH cannot be \"8,192\": it takes auto, or a size"),
        "{error}"
    );
}

#[test]
fn of_two_values_the_later_wins_with_a_warning() {
    let (config, warnings) = load("UCX_TLS=sm\nUCX_TLS=tcp\nUCX_TLS=tcp").unwrap();
    assert_eq!(config.transports, ["tcp"]);
    assert_eq!(warnings, ["FILE:1: UCX_TLS is ignored: line 2 gives it another value"]);
}

#[test]
fn a_section_counts_where_all_its_conditions_hold() {
    let text = "UCX_RNDV_THRESH=1\n[Other]\nCPU model=Abacus\nCPU vendor=*\nUCX_TLS=ud\n\
        [Any]\ncpu vendor = *\nProduct name=*\nUCX_RNDV_THRESH=2\n[Plain]\nUCX_TIMEOUT=1s\n";
    let (config, warnings) = load(text).unwrap();
    assert_eq!(
        Vec::from_iter(config.entries().into_iter().map(|entry| entry.value)),
        ["all", "2", "1s", "auto"]
    );
    assert_eq!(warnings, [""; 0]);
}

#[test]
fn home_then_the_config_directory_then_the_current_one_then_the_environment() {
    let root = Path::new(env!("CARGO_TARGET_TMPDIR")).join("config-places");
    let lines = ["UCX_IB_GID_INDEX=", "UCX_TIMEOUT=", "UCX_RNDV_THRESH=", "UCX_TLS="];
    let prepare = |command: &mut std::process::Command| {
        for (rank, place) in ["home", "directory", "current"].into_iter().enumerate() {
            fs::create_dir_all(root.join(place)).unwrap();
            let text: String = lines[rank..].iter().map(|line| format!("{line}{rank}\n")).collect();
            fs::write(root.join(place).join("ucx.conf"), text).unwrap();
        }
        lines.iter().for_each(|line| _ = command.env_remove(line.trim_end_matches('=')));
        command.env("HOME", root.join("home")).env("UCX_CONFIG_DIR", root.join("directory"));
        command.current_dir(root.join("current")).env("UCX_TLS", "3");
    };
    in_child(prepare, || {
        let mut config = Config::default();
        let report = ucs::config::load(&mut config, None).unwrap();
        let values: Vec<_> = config.entries().into_iter().map(|entry| entry.value).collect();
        assert_eq!(values, ["3", "2", "1s", "0"]);
        let first_line = |directory: &Path| Origin::File { path: directory.join("ucx.conf"), line: 1 };
        let places = [Path::new("."), &root.join("directory"), &root.join("home")].map(first_line);
        assert_eq!(origins(&config, &report)[1..], places);
        let prefix = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned();
        assert_eq!(Sources::files()[..2], ["/etc/ucx/ucx.conf".into(), prefix.join("etc/ucx/ucx.conf")]);
    });
}
