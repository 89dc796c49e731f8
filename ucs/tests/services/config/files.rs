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
    fn any_file_loads_or_gets_a_message_with_its_line(text in "(UCX_|TLS|TIMEOUT|[=:#;\"'“”\\[\\] \n\r\\\\1é\0]){0,24}") {
        if let Err(message) = load(&text) {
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
#[case("UCX_RNDV_THRESH=8,192", "UCX_RNDV_THRESH cannot be \"8,192\": it takes auto, or a size")]
#[case("U\0C\0X\0", "save the file as UTF-8")]
fn an_ambiguous_line_is_refused_by_file_and_line(#[case] line: &str, #[case] why: &str) {
    let message = load(format!("# first\r\n\r\n{line}\r\n")).unwrap_err();
    assert!(message.starts_with("FILE:3: ") && message.contains(why), "{message}");
}

#[test]
fn of_two_values_the_later_wins_with_a_warning() {
    let (config, warnings) = load("UCX_TLS=sm\nUCX_TLS=tcp\nUCX_TLS=tcp").unwrap();
    assert_eq!(config.transports, ["tcp"]);
    assert_eq!(warnings, ["FILE:1: UCX_TLS is ignored: line 2 gives it another value"]);
}

#[test]
fn a_section_for_some_processor_does_not_apply() {
    let text = "[Tuned]\nCPU model=Some\nUCX_BCOPY_BW=1MBs\nUCX_TLS=ud\n[Plain]\nUCX_TIMEOUT=1s\n";
    let (config, warnings) = load(text).unwrap();
    assert_eq!((config.transports, config.network.timeout), (vec!["all".into()], Duration::from_secs(1)));
    assert_eq!(
        warnings,
        ["FILE:4: UCX_TLS is ignored: rucx cannot check \"CPU model=Some\"; move it out of that section"]
    );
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
