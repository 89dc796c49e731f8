//! What loading found: where each value came from, and what had no effect.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use super::Entry;
use crate::log::{escape, is_new};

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

/// Why a setting had no effect, or another one than in UCX.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Problem {
    /// It is an option of UCX that is at its default, or tunes something that rucx does without. This is harmless.
    OnlyInUcx,
    /// It changes what UCX does, and rucx has nothing like it.
    Unsupported,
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
    /// It is for a transport of UCX that shares the option with another here.
    Outranked {
        /// The variable that counts.
        by: String,
    },
    /// Its section of the file is for other hosts. This is harmless.
    Conditional {
        /// The condition, as written.
        condition: String,
    },
    /// Its value cannot be read, which does not stop UCX either.
    BadValue {
        /// The value.
        text: String,
        /// What the option takes.
        syntax: String,
    },
    /// The option cannot have its value, and has the nearest one.
    NearestValue {
        /// The value that was given.
        text: String,
        /// The one that was taken.
        value: String,
        /// What the option takes.
        syntax: String,
    },
    /// It is for one of UCX's transports, and has set an option that is for other or more transports.
    NearestOption {
        /// That option, without `UCX_`.
        option: &'static str,
    },
    /// It is a line of a file that cannot be read.
    Malformed {
        /// Why not.
        why: String,
    },
    /// It is a whole file, which cannot be read or trusted.
    FileSkipped {
        /// Why not.
        why: String,
    },
}

/// A setting that had no effect, or another one than in UCX. It displays as a sentence.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// The variable's whole name, or else what was skipped, such as the path of a file.
    pub variable: String,
    /// Where it was set.
    pub origin: Origin,
    /// What is the matter with it.
    pub problem: Problem,
}

impl Finding {
    /// Whether the user should hear of it.
    pub fn is_warning(&self) -> bool {
        !matches!(self.problem, Problem::OnlyInUcx | Problem::Conditional { .. })
    }

    /// Whether the setting had no effect at all.
    pub fn is_ignored(&self) -> bool {
        !matches!(self.problem, Problem::NearestValue { .. } | Problem::NearestOption { .. })
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Origin::File { .. } = self.origin {
            write!(f, "{}: ", escape(self.origin.to_string()))?;
        }
        write!(f, "{} {}", escape(&self.variable), if self.is_ignored() { "is ignored: " } else { "" })?;
        match &self.problem {
            Problem::OnlyInUcx => f.write_str("it is an option of UCX that rucx has no need of"),
            Problem::Unsupported => f.write_str("it is an option of UCX that rucx does not have"),
            Problem::Unknown { nearest: Some(name) } => write!(f, "no such option; did you mean UCX_{name}?"),
            Problem::Unknown { nearest: None } => f.write_str("no such option; `ucx_info -c` lists them"),
            Problem::Overridden { line } => write!(f, "line {line} gives it another value"),
            Problem::Outranked { by } => write!(f, "{by} sets the same option in rucx"),
            Problem::FileSkipped { why } | Problem::Malformed { why } => f.write_str(why),
            Problem::Conditional { condition } => write!(f, "its section is for hosts with {condition:?}"),
            Problem::BadValue { text, syntax } => write!(f, "it cannot be {text:?}, since it takes {syntax}"),
            Problem::NearestValue { text, value, syntax } => {
                write!(f, "is taken as {value:?} instead of {text:?}: it takes {syntax}")
            }
            Problem::NearestOption { option } => {
                write!(f, "is taken as UCX_{option}, the nearest option in rucx")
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
    /// Whether the user has turned off the warnings of options that rucx lacks.
    pub(super) hides_unused: bool,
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

    /// The settings that had no effect, or another one than in UCX.
    pub fn findings(&self) -> &[Finding] {
        &self.findings
    }

    /// Logs the findings, each once in the life of the process: warnings as such, the rest at debug level.
    pub fn log(&self) {
        for finding in self.findings.iter().filter(|finding| is_new(&finding.to_string())) {
            let is_unused = matches!(finding.problem, Problem::Unsupported | Problem::Unknown { .. });
            if finding.is_warning() && !(is_unused && self.hides_unused) {
                crate::warn!("{finding}");
            } else {
                crate::debug!("{finding}");
            }
        }
    }
}
