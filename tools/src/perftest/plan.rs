//! Every measurement that a command line asks for: its batch files' combinations, each at each size of a sweep.
//!
//! All of them are checked before the first one runs.

use std::ffi::OsString;

use clap::Parser;
use ucs::Result;

use super::batch::{self, Line};
use super::cli::Cli;
use super::spec::Spec;
use crate::console::{invalid, one_line};

pub struct Step {
    /// Its name in each batch file.
    pub names: Vec<String>,
    pub spec: Spec,
}

impl Step {
    /// What to call it: its names, or without batch files its test's.
    pub fn name(&self) -> String {
        if self.names.is_empty() { self.spec.test.name.to_owned() } else { self.names.join("/") }
    }
}

pub fn steps(cli: &Cli) -> Result<Vec<Step>> {
    let mut combinations: Vec<Vec<Line>> = vec![Vec::new()];
    for path in &cli.batches {
        let lines = batch::read(path)?;
        let extended = |earlier: &Vec<Line>| {
            Vec::from_iter(lines.iter().map(|line| earlier.iter().chain([line]).cloned().collect()))
        };
        combinations = combinations.iter().flat_map(extended).collect();
    }
    let mut steps = Vec::new();
    for lines in combinations {
        let places: Vec<_> = lines.iter().map(|line| line.place.as_str()).collect();
        let specs = specs(&lines)
            .map_err(|error| if places.is_empty() { error } else { error.context(places.join(" with ")) })?;
        let names: Vec<_> = lines.into_iter().map(|line| line.name).collect();
        steps.extend(specs.into_iter().map(|spec| Step { names: names.clone(), spec }));
    }
    Ok(steps)
}

/// The command line with the options of `lines` added, of which later ones win.
fn specs(lines: &[Line]) -> Result<Vec<Spec>> {
    let added = lines.iter().flat_map(|line| &line.options).map(OsString::from);
    let cli =
        Cli::try_parse_from(std::env::args_os().chain(added)).map_err(|error| invalid(one_line(&error)))?;
    match &cli.sweep {
        Some(sizes) => sizes.0.iter().map(|&size| Spec::new(&cli.test, Some(size))).collect(),
        None => Ok(vec![Spec::new(&cli.test, None)?]),
    }
}
