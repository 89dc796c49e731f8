//! Where settings come from, and which of them wins.
//!
//! A later source wins over an earlier one. Only the winner's value is read, so a variable can mend a
//! bad line in a file that the user cannot edit.

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};

use super::file::{self, Setting};
use super::table::bad_value;
use super::{Finding, Origin, Problem, Report, Table, names, places};
use crate::{Result, text};

/// Fills `table` from the [sources of this process](Sources::of_process). Call [`Report::log`] once
/// logging is set up.
///
/// # Errors
/// A bad value, or a file that cannot be understood. The message names the variable, or the file and line.
#[doc(alias = "ucp_config_read")]
pub fn load(table: &mut dyn Table, prefix: Option<&str>) -> Result<Report> {
    Sources::of_process()?.apply(table, prefix)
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
    ///
    /// # Errors
    /// A file that cannot be understood.
    pub fn of_process() -> Result<Self> {
        let (mut sources, mut obeyed, mut skipped) = (Self::default(), Vec::new(), Vec::new());
        for place in places::all() {
            let Some(identity) = place.identity() else { continue };
            match place.read() {
                Ok(bytes) => {
                    sources.settings.extend(file::read(&place.path, &text::decode(&bytes))?);
                    obeyed.push(identity);
                }
                Err(why) => skipped.push((identity, place.path, why.to_string())),
            }
        }
        // One file can be at several places, and needs no warning if it is trusted at any.
        for (_, path, why) in skipped.into_iter().filter(|(identity, ..)| !obeyed.contains(identity)) {
            let (variable, problem) = (path.display().to_string(), Problem::FileSkipped { why });
            sources.skipped.push(Finding { variable, origin: Origin::Default, problem });
        }
        Ok(sources.with_environment())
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
    /// It cannot be read or understood.
    pub fn with_file(mut self, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        self.settings.extend(file::read(path, &text::read(path)?)?);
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
    /// A bad value. The message names the variable, its file and line, and what it takes.
    pub fn apply(&self, table: &mut dyn Table, prefix: Option<&str>) -> Result<Report> {
        let entries = table.entries();
        let mut heads = vec!["UCX_".to_owned()];
        if let Some(prefix) = prefix.filter(|prefix| !prefix.is_empty()) {
            heads.extend([format!("UCX_{prefix}_"), format!("{prefix}_UCX_")]);
        }

        let mut report = Report { findings: self.skipped.clone(), ..Report::default() };
        let mut winners = BTreeMap::new();
        for setting in &self.settings {
            let names = || {
                let stripped = heads.iter().map(|head| setting.variable.strip_prefix(head));
                stripped.enumerate().filter_map(|(rank, name)| Some((rank, name?)))
            };
            let option = names().find_map(|(rank, name)| {
                entries.iter().find(|entry| entry.name == name).map(|entry| (rank, entry.name))
            });
            let problem = match (option, &setting.void, names().next_back()) {
                (Some((rank, name)), None, _) => {
                    let rank = (setting.origin == Origin::Environment, rank);
                    if winners.get(name).is_none_or(|&(best, _)| best <= rank) {
                        winners.insert(name, (rank, setting));
                    }
                    continue;
                }
                (Some(_), Some(problem), _) => problem.clone(),
                (None, _, None | Some((_, "CONFIG_DIR"))) => continue,
                (None, _, Some((_, name))) if names::is_in_ucx(name) => Problem::OnlyInUcx,
                (None, _, Some((_, name))) => Problem::Unknown { nearest: names::nearest(name, &entries) },
            };
            let (variable, origin) = (setting.variable.clone(), setting.origin.clone());
            report.findings.push(Finding { variable, origin, problem });
        }

        for (name, (_, setting)) in &winners {
            table.assign(name, &setting.text).map_err(|syntax| {
                let error = bad_value(&setting.variable, &setting.text, &syntax);
                if setting.origin == Origin::Environment { error } else { error.context(&setting.origin) }
            })?;
        }
        for entry in table.entries() {
            if let Some((_, setting)) = winners.get(entry.name) {
                report.loaded.insert(entry.name, (setting.origin.clone(), entry.value));
            }
        }
        Ok(report)
    }
}
