//! Every measurement that a command line asks for: its batch files' combinations, each at each size of a sweep.
//!
//! All of them are checked before the first one runs. A combination that cannot run is left out, since UCX's own batch
//! files cross every test with every size, transport and kind of memory.

use std::ffi::OsString;

use clap::Parser;
use ucs::Result;

use super::batch::{self, Line};
use super::cli::Cli;
use super::spec::Spec;
use crate::console::{invalid, one_line};

#[derive(Default)]
pub struct Plan {
    pub steps: Vec<Step>,
    /// The name of each combination that is left out, with its place and why.
    pub skipped: Vec<(String, ucs::Error)>,
}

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

pub fn of(cli: &Cli) -> Result<Plan> {
    let mut combinations: Vec<Vec<Line>> = vec![Vec::new()];
    for path in &cli.batches {
        let lines = batch::read(path)?;
        let extended = |earlier: &Vec<Line>| {
            Vec::from_iter(lines.iter().map(|line| earlier.iter().chain([line]).cloned().collect()))
        };
        combinations = combinations.iter().flat_map(extended).collect();
    }
    let mut plan = Plan::default();
    for lines in combinations {
        let places = Vec::from_iter(lines.iter().map(|line| line.place.as_str())).join(" with ");
        let names = Vec::from_iter(lines.iter().map(|line| line.name.clone()));
        let cli = with_options(&lines);
        let lacks_test = cli.as_ref().is_ok_and(|cli| cli.test.test.is_none());
        match cli.and_then(|cli| specs(&cli)) {
            Ok(specs) => plan.steps.extend(specs.into_iter().map(|spec| Step { names: names.clone(), spec })),
            Err(error) if lines.is_empty() => return Err(error),
            Err(error) if lacks_test => return Err(error.context(places)),
            Err(error) => plan.skipped.push((names.join("/"), error.context(places))),
        }
    }
    Ok(plan)
}

/// The command line with the options of `lines` added, of which later ones win.
fn with_options(lines: &[Line]) -> Result<Cli> {
    let added = lines.iter().flat_map(|line| &line.options).map(OsString::from);
    Cli::try_parse_from(std::env::args_os().chain(added)).map_err(|error| invalid(one_line(&error)))
}

fn specs(cli: &Cli) -> Result<Vec<Spec>> {
    match &cli.sweep {
        Some(sizes) => sizes.0.iter().map(|&size| Spec::new(&cli.test, Some(size))).collect(),
        None => Ok(vec![Spec::new(&cli.test, None)?]),
    }
}
