//! Shows results as they come, in the form that the command line asks for, and keeps them for the end.
//!
//! With `-v` or `--json`, standard output holds that form and nothing else.

mod compare;
mod plot;
mod record;
mod table;

use indicatif::{ProgressBar, ProgressStyle};
use ucs::Result;

use self::record::{Record, Results};
pub use self::table::description;
use self::table::{Form, Table};
use super::cli::Cli;
use super::measure::{Measured, Reading};
use super::plan::Step;
use crate::console::{json, remark, say};

pub struct Reporter<'a> {
    cli: &'a Cli,
    /// `None` for JSON.
    table: Option<Table<'a>>,
    /// What has to come before the first row, until that is printed.
    heading: Option<String>,
    current: Option<&'a Step>,
    bar: ProgressBar,
    baseline: Vec<Record>,
    records: Vec<Record>,
}

impl<'a> Reporter<'a> {
    /// Fails now if the files of `--compare` or `--plot` would make it fail at the end.
    pub fn new(cli: &'a Cli, steps: &'a [Step]) -> Result<Self> {
        let baseline = cli.output.compare.as_deref().map(|path| compare::load(path, steps)).transpose()?;
        cli.output.plot.as_deref().map_or(Ok(()), plot::check_path)?;
        let form = match (cli.output.csv, cli.sweep.is_some()) {
            (true, _) => Form::Csv,
            (false, true) => Form::Sweep,
            (false, false) => Form::Ucx,
        };
        let table = (!cli.output.json).then_some(Table { form, cli });
        // The bar draws itself only on a terminal.
        let bar =
            if cli.sweep.is_some() { ProgressBar::new(steps.len() as u64) } else { ProgressBar::hidden() };
        bar.set_style(ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}").expect("a valid template"));
        Ok(Self {
            cli,
            heading: table.as_ref().map(|table| table.heading(steps)),
            table,
            current: None,
            bar,
            baseline: baseline.unwrap_or_default(),
            records: Vec::new(),
        })
    }

    pub fn begin(&mut self, step: &'a Step) {
        self.current = Some(step);
        self.bar.set_message(format!("{}, {} bytes", step.name(), step.spec.size()));
        if let Some(banner) = self.table.as_ref().and_then(|table| table.banner(step)) {
            self.print(&banner);
        }
    }

    pub fn interim(&mut self, thread: usize, reading: &Reading) {
        if let Some(row) =
            self.table.as_ref().zip(self.current).and_then(|(it, step)| it.interim(step, thread, reading))
        {
            self.print(&row);
        }
    }

    pub fn end(&mut self, step: &Step, measured: &Measured) {
        if let Some(row) = self.table.as_ref().map(|table| table.row(step, measured)) {
            self.print(&row);
        }
        self.records.push(Record::new(step, measured));
        self.bar.inc(1);
    }

    fn print(&mut self, line: &str) {
        let heading = self.heading.take();
        self.bar.suspend(|| heading.as_deref().into_iter().chain([line]).for_each(|line| say!("{line}")));
    }

    /// Shows what needs all results.
    pub fn finish(self) -> Result<()> {
        self.bar.finish_and_clear();
        let (output, results) = (&self.cli.output, Results::new(self.records));
        if results.results.is_empty() {
            return Ok(());
        }
        let plotted = output.plot.as_ref().map(|path| plot::draw(path, &results.results, &self.baseline));
        if output.json {
            say!("{}", json(&results));
        }
        if let Some(path) = &output.compare {
            let changes = compare::table(path, &self.baseline, &results.results);
            if output.json || output.csv { remark(changes) } else { say!("\n{changes}") }
        }
        plotted.unwrap_or(Ok(()))
    }
}
