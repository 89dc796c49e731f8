//! Options: their values, their variables and their files.

mod files;
mod owners;
mod values;
mod variables;

use std::time::Duration;

use ucs::config::{Auto, Origin, Report, Size, Table};

ucs::options! {
    /// A nested table.
    pub struct Network {
        /// How long to wait.
        ///
        /// And a second paragraph.
        pub timeout: Duration = ("TIMEOUT", "30000ms"),
        /// Which address.
        pub gid_index: Auto<u8> = ("IB_GID_INDEX", "auto"),
    }
}

ucs::options! {
    /// The outer table.
    pub struct Config {
        /// Which transports.
        pub transports: Vec<String> = ("TLS", "all"),
        /// Where rendezvous starts.
        pub threshold: Auto<Size> = ("RNDV_THRESH", "auto"),
        /// It is there.
        #[cfg(unix)]
        pub network: Network,
        #[cfg(windows)]
        /// It is not.
        pub absent: Undeclared,
    }
}

fn origins(config: &Config, report: &Report) -> Vec<Origin> {
    config.entries().iter().map(|entry| report.origin(entry)).collect()
}

fn warnings(report: &Report) -> Vec<String> {
    report.findings().iter().filter(|finding| finding.is_warning()).map(ToString::to_string).collect()
}
