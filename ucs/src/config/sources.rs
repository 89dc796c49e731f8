//! Where settings come from, and which of them wins.
//!
//! A later source wins over an earlier one. Only the winner's value is read, so a variable can mend a
//! bad line in a file that the user cannot edit.

use std::env;
use std::path::{Path, PathBuf};

use super::file::{self, Setting};
use super::{Finding, Origin, Problem, Report, Table, assign, places};
use crate::{Result, text};

/// Fills `table` from the [sources of this process](Sources::of_process). Call [`Report::log`] once
/// logging is set up.
///
/// # Errors
/// As for [`Sources::apply`].
#[doc(alias = "ucp_config_read")]
pub fn load(table: &mut dyn Table, prefix: Option<&str>) -> Result<Report> {
    Sources::of_process().apply(table, prefix)
}

/// Settings from files and variables, in rising order of precedence.
#[derive(Clone, Debug, Default)]
pub struct Sources {
    settings: Vec<Setting>,
    skipped: Vec<Finding>,
}

impl Sources {
    /// The [`files`](Self::files), and then the environment. A file that cannot be read, or that another user owns or
    /// can write, is left out and becomes a [`Finding`].
    pub fn of_process() -> Self {
        let (mut sources, mut obeyed, mut skipped) = (Self::default(), Vec::<(_, _, _)>::new(), Vec::new());
        for place in places::all() {
            let Some(identity) = place.identity() else { continue };
            match place.read() {
                Ok(bytes) => {
                    obeyed.retain(|(other, ..)| *other != identity);
                    obeyed.push((identity, place.path, bytes));
                }
                Err(why) => skipped.push((identity, place.path, why.to_string())),
            }
        }
        // One file can be at several places, and needs no warning if it is trusted at any.
        skipped.retain(|(identity, ..)| obeyed.iter().all(|(other, ..)| other != identity));
        for (_, path, why) in skipped {
            let (variable, problem) = (path.display().to_string(), Problem::FileSkipped { why });
            sources.skipped.push(Finding { variable, origin: Origin::Default, problem });
        }
        obeyed.iter().for_each(|(_, path, bytes)| sources.add_file(path, &text::decode(bytes)));
        sources.with_environment()
    }

    fn add_file(&mut self, path: &Path, contents: &str) {
        let (settings, strays) = file::read(path, contents);
        self.settings.extend(settings);
        self.skipped.extend(strays);
    }

    /// Where `ucx.conf` is looked for, in rising order of precedence: `/etc/ucx`, `../etc/ucx` from the
    /// directory of the library or program, the home directory, `UCX_CONFIG_DIR`, and the current
    /// directory. A set-user-id program reads only the first.
    pub fn files() -> Vec<PathBuf> {
        places::all().into_iter().map(|place| place.path).collect()
    }

    /// Adds the file at `path`, over what is there.
    ///
    /// # Errors
    /// It cannot be read.
    pub fn with_file(mut self, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        self.add_file(path, &text::read(path)?);
        Ok(self)
    }

    /// Adds this process's environment, over what is there.
    pub fn with_environment(self) -> Self {
        let lossy = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        self.with_variables(env::vars_os().map(|(name, text)| (lossy(name), lossy(text))))
    }

    /// Adds environment variables, over what is there.
    pub fn with_variables(
        mut self,
        variables: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Self {
        for (variable, text) in variables {
            let (variable, origin) = (variable.into(), Origin::Environment);
            if variable.contains("UCX_") {
                self.settings.push(Setting { variable, text: text.into(), origin, void: None });
            }
        }
        self
    }

    /// Sets the options of `table`. With the `prefix` `MPI`, both `MPI_UCX_NAME` and `UCX_MPI_NAME` set
    /// `NAME`, and win over a `UCX_NAME` of the same kind of source. Any variable wins over any file.
    ///
    /// # Errors
    /// A bad value that UCX refuses too, or one for an option that only rucx has. The message names the variable, its
    /// file and line, and what it takes. Any other bad value becomes a [`Finding`].
    pub fn apply(&self, table: &mut dyn Table, prefix: Option<&str>) -> Result<Report> {
        let mut heads = vec!["UCX_".to_owned()];
        if let Some(prefix) = prefix.filter(|prefix| !prefix.is_empty()) {
            heads.extend([format!("UCX_{prefix}_"), format!("{prefix}_UCX_")]);
        }
        let mut report = assign::all(table, &self.settings, &heads)?;
        report.findings.splice(..0, self.skipped.iter().cloned());
        Ok(report)
    }
}
