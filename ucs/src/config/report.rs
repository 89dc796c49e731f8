//! What loading found: where each value came from, and what had no effect.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::PathBuf;

use parking_lot::Mutex;

use super::Entry;

/// Where a value came from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// Nothing set it.
    Default,
    /// A line of a configuration file.
    File {
        /// The file.
        path: PathBuf,
        /// The line, counted from 1.
        line: usize,
    },
    /// An environment variable.
    Environment,
    /// The program changed it after loading.
    Program,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("default"),
            Self::File { path, line } => write!(f, "{}:{line}", path.display()),
            Self::Environment => f.write_str("environment"),
            Self::Program => f.write_str("program"),
        }
    }
}

/// Why a setting had no effect.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Problem {
    /// It is an option of UCX that rucx has no use for. This is harmless.
    OnlyInUcx,
    /// Neither rucx nor UCX has it, so it is probably misspelt.
    Unknown {
        /// The option with the most similar name, without `UCX_`.
        nearest: Option<&'static str>,
    },
    /// A later line of the same file gives it another value.
    Overridden {
        /// That line.
        line: usize,
    },
    /// Its section of the file depends on something that rucx cannot check.
    Conditional {
        /// The condition, as written.
        condition: String,
    },
    /// It is a whole file, which cannot be read or trusted.
    FileSkipped {
        /// Why not.
        why: String,
    },
}

/// A setting that had no effect. It displays as a sentence.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// The variable's whole name, or the path of a file that was skipped.
    pub variable: String,
    /// Where it was set.
    pub origin: Origin,
    /// Why it had no effect.
    pub problem: Problem,
}

impl Finding {
    /// Whether the user should hear of it.
    pub fn is_warning(&self) -> bool {
        self.problem != Problem::OnlyInUcx
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Origin::File { .. } = self.origin {
            write!(f, "{}: ", self.origin)?;
        }
        write!(f, "{} is ignored: ", self.variable)?;
        match &self.problem {
            Problem::OnlyInUcx => f.write_str("it is an option of UCX that rucx does not have"),
            Problem::Unknown { nearest: Some(name) } => write!(f, "no such option; did you mean UCX_{name}?"),
            Problem::Unknown { nearest: None } => f.write_str("no such option; `ucx_info -c` lists them"),
            Problem::Overridden { line } => write!(f, "line {line} gives it another value"),
            Problem::FileSkipped { why } => f.write_str(why),
            Problem::Conditional { condition } => {
                write!(f, "rucx cannot check {condition:?}; move it out of that section")
            }
        }
    }
}

/// The outcome of loading a table. The default is that of loading nothing.
#[derive(Clone, Debug, Default)]
pub struct Report {
    /// Each option that was set, by what, and to which value.
    pub(super) loaded: BTreeMap<&'static str, (Origin, String)>,
    pub(super) findings: Vec<Finding>,
}

impl Report {
    /// Where `entry` got its value. One that has changed since loading came from the program.
    pub fn origin(&self, entry: &Entry) -> Origin {
        match self.loaded.get(entry.name) {
            Some((origin, value)) if *value == entry.value => origin.clone(),
            None if entry.value == entry.default => Origin::Default,
            _ => Origin::Program,
        }
    }

    /// The settings that had no effect.
    pub fn findings(&self) -> &[Finding] {
        &self.findings
    }

    /// Logs the findings, each once in the life of the process: warnings as such, the rest at debug level.
    pub fn log(&self) {
        static LOGGED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
        for finding in &self.findings {
            if !LOGGED.lock().insert(finding.to_string()) {
                continue;
            }
            if finding.is_warning() {
                crate::warn!("{finding}");
            } else {
                crate::debug!("{finding}");
            }
        }
    }
}
