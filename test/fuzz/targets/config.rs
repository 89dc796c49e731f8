//! Settings: the input as a `ucx.conf`, as a variable, and as the value of one option.
//!
//! A value that is accepted prints as one that reads back the same, and one that is refused changes nothing.
#![no_main]

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;

use rustix::fs::{MemfdFlags, memfd_create};
use ucp::Config;
use ucs::config::{Sources, Table};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&choice, input)) = input.split_first() else { return };
    let (mut config, text) = (Config::default(), String::from_utf8_lossy(input));
    let sources = match choice {
        0..32 => {
            let mut file = File::from(memfd_create("ucx.conf", MemfdFlags::CLOEXEC).unwrap());
            file.write_all(input).unwrap();
            Sources::default().with_file(format!("/proc/self/fd/{}", file.as_raw_fd()))
        }
        32..48 => Ok(Sources::default().with_variables(text.lines().filter_map(|line| line.split_once('=')))),
        _ => {
            let before = config.entries();
            let name = before[usize::from(choice) % before.len()].name;
            if config.set(name, &text).is_err() {
                return assert_eq!(config.entries(), before);
            }
            let after = config.entries();
            config.set(name, &after[usize::from(choice) % after.len()].value).unwrap();
            return assert_eq!(config.entries(), after);
        }
    };
    if let Ok(report) = sources.and_then(|sources| sources.apply(&mut config, Some("MPI"))) {
        assert!(report.findings().iter().all(|finding| !finding.to_string().is_empty()));
    }
});
